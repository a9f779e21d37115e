//! `--delete-only` deletes nothing of which no copy is known.

use anyhow::Result;
use etcd_client::DeleteOptions;
use lab::process;
use lab::repair::keys;
use serde_json::json;

use super::{OLD_TO_NEW, Store};

pub(super) const DELETE_ONLY: &str = "--old-registry-prefix /old --new-registry-prefix /new --delete-only";
pub(super) const RECEIPTS: &str = "etcd-handoff-copied/";

impl Store {
    pub(super) async fn killed_after(&self, point: &str, flags: &str) -> Result<()> {
        let mut doomed = self.command(flags)?;
        doomed.env("ETCD_HANDOFF_CRASH_AFTER", point);
        process::run(doomed).await?.exited(process::KILLED).map(drop)
    }

    pub(super) async fn delete_under(&self, prefix: &str) -> Result<()> {
        self.client.kv().delete(prefix, Some(DeleteOptions::new().with_prefix())).await?;
        Ok(())
    }

    /// As an API server does on the new prefix.
    async fn go_live(&self) -> Result<()> {
        keys::put(&self.client, "/new/kind-0/namespace-0/object-0", "changed since the copy").await?;
        self.delete_under("/new/kind-1/").await
    }
}

#[tokio::test]
async fn a_copy_that_was_cut_short_is_refused_until_it_is_finished() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/old", 3000, 10).await?;
    store.refused(DELETE_ONLY, &["new-prefix-empty"]).await?;
    store.killed_after("copy-batch:2", OLD_TO_NEW).await?;
    let ran = store.refused(DELETE_ONLY, &["copy-incomplete"]).await?;
    assert!(ran.stderr.contains("of the 3000 keys under /old, such as /old/"), "{ran}");

    store.migrate(OLD_TO_NEW).await?.ok()?;
    store.go_live().await?;
    let live = keys::under(&store.client, "/new").await?;
    let plan = store.migrate(&format!("{DELETE_ONLY} --dry-run")).await?.ok()?;
    assert_eq!(plan.json()["keys"]["toDelete"], 3000);
    assert_eq!(keys::count(&store.client, "/old").await?, 3000);

    // The slashes are what `sibling-prefix` advises.
    let with_slashes = "--old-registry-prefix /old/ --new-registry-prefix /new/ --delete-only";
    store.killed_after("delete-batch", with_slashes).await?;
    assert_eq!(store.migrate(with_slashes).await?.ok()?.json()["warnings"], json!([]));
    assert_eq!(keys::count(&store.client, "/old").await?, 0);
    assert!(keys::under(&store.client, "/new").await? == live);
    assert_eq!(keys::count(&store.client, RECEIPTS).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_receipt_covers_neither_later_writes_nor_a_copy_that_was_deleted() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/old", 3000, 10).await?;
    store.migrate(OLD_TO_NEW).await?.ok()?;
    keys::put(&store.client, "/old/late", "only here").await?;
    let ran = store.refused(DELETE_ONLY, &["copy-incomplete"]).await?;
    assert!(ran.stderr.contains("for 1 of the 3001 keys under /old, such as /old/late"), "{ran}");
    store.delete_under("/old/late").await?;

    store.delete_under("/new/kind-1/").await?;
    store.killed_after("copy-batch", OLD_TO_NEW).await?;
    assert_eq!(keys::count(&store.client, RECEIPTS).await?, 0);

    store.migrate(OLD_TO_NEW).await?.ok()?;
    store.delete_under("/new").await?;
    keys::put(&store.client, "/new/kind-0/namespace-0/object-0", "of a fresh API server").await?;
    store.refused(DELETE_ONLY, &["copy-incomplete"]).await?;
    store.migrate(&format!("{DELETE_ONLY} --skip-check copy-incomplete")).await?.ok()?;
    assert_eq!(keys::count(&store.client, "/old").await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_copy_without_a_receipt_is_compared_and_a_rerun_records_it() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/old", 300, 10).await?;
    store.migrate(OLD_TO_NEW).await?.ok()?;
    store.delete_under(RECEIPTS).await?;
    store.migrate(&format!("{DELETE_ONLY} --dry-run")).await?.ok()?;
    store.migrate(&format!("{OLD_TO_NEW} --dry-run")).await?.ok()?;
    assert_eq!(keys::count(&store.client, RECEIPTS).await?, 0);

    assert_eq!(store.migrate(OLD_TO_NEW).await?.ok()?.json()["outcome"], "nothing-to-do");
    store.go_live().await?;
    let ran = store.migrate(DELETE_ONLY).await?.ok()?;
    assert!(std::fs::exists(ran.json()["snapshot"]["path"].as_str().unwrap_or_default())?, "{ran}");
    assert_eq!(keys::count(&store.client, "/old").await?, 0);
    Ok(())
}
