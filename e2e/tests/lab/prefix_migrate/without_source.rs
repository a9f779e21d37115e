//! Keys under the new prefix that have no source.

use anyhow::Result;
use lab::repair::{keys, paused};
use serde_json::json;

use super::delete_only::{DELETE_ONLY, RECEIPTS};
use super::{OLD_TO_NEW, Store};

const REFUSAL: &[&str] = &["target-without-source"];

impl Store {
    async fn with_copy_of(names: &[&str]) -> Result<Self> {
        let store = Self::start(&[]).await?;
        for name in names {
            keys::put(&store.client, format!("/old/{name}"), "value").await?;
        }
        store.migrate(OLD_TO_NEW).await?.ok()?;
        Ok(store)
    }
}

#[tokio::test]
async fn a_deleted_source_does_not_live_on_at_its_target() -> Result<()> {
    let store = Store::with_copy_of(&["a", "b", "c", "d", "e"]).await?;
    keys::put(&store.client, "/newer/a", "a neighbour's").await?;
    for name in ["a", "c", "e"] {
        store.delete_under(&format!("/old/{name}")).await?;
    }
    for flags in
        [OLD_TO_NEW, &format!("{OLD_TO_NEW} --dry-run"), &format!("{OLD_TO_NEW} --delete"), DELETE_ONLY]
    {
        let ran = store.refused(flags, REFUSAL).await?;
        assert_eq!(ran.json()["targetsWithoutSource"], json!(["/new/a", "/new/c", "/new/e"]));
    }
    store.migrate(&format!("{OLD_TO_NEW} --force --dry-run")).await?.ok()?;
    store.migrate(&format!("{OLD_TO_NEW} --force --skip-check target-without-source")).await?.ok()?;
    assert_eq!(keys::count(&store.client, "/new/").await?, 5);

    store.killed_after("delete-target", &format!("{OLD_TO_NEW} --force")).await?;
    store.migrate(&format!("{OLD_TO_NEW} --force")).await?.ok()?;
    assert!(keys::under(&store.client, "/new/").await? == keys::under(&store.client, "/old/").await?);
    assert_eq!(keys::count(&store.client, "/newer/").await?, 1);

    // What the API server creates after the copy has no source either.
    keys::put(&store.client, "/new/z", "live").await?;
    store.migrate(DELETE_ONLY).await?.ok()?;
    assert_eq!(keys::count(&store.client, "/new/").await?, 3);
    Ok(())
}

#[tokio::test]
async fn force_spares_the_copies_of_what_an_interrupted_run_deleted() -> Result<()> {
    let flags = format!("{OLD_TO_NEW} --delete --force");
    // An earlier release leaves no mark of its deletion.
    for is_marked in [true, false] {
        let store = Store::start(&[]).await?;
        keys::fill(&store.client, "/old", 1000, 10).await?;
        let before = keys::under(&store.client, "/old").await?;
        store.killed_after("delete-batch", &flags).await?;
        assert!((1..1000).contains(&keys::count(&store.client, "/old").await?));
        if is_marked {
            store.migrate(&format!("{OLD_TO_NEW} --force")).await?.ok()?;
            store.migrate(&flags).await?.ok()?;
        } else {
            store.delete_under(RECEIPTS).await?;
            store.refused(&flags, REFUSAL).await?;
            store.migrate(&format!("{flags} --skip-check target-without-source")).await?.ok()?;
        }
        assert!(keys::under(&store.client, "/new").await? == before);
        assert_eq!(
            keys::count(&store.client, "/old").await? + keys::count(&store.client, RECEIPTS).await?,
            0
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_target_that_is_written_meanwhile_stays_and_fails_the_run() -> Result<()> {
    for key in ["/new/b", "/new/z"] {
        let store = Store::with_copy_of(&["a", "b"]).await?;
        store.delete_under("/old/b").await?;
        let command = store.command(&format!("{OLD_TO_NEW} --force --delete"))?;
        let ran = paused::at("snapshot", command, async || keys::put(&store.client, key, "theirs").await);
        let ran = ran.await?.exited(1)?;
        assert!(ran.stderr.contains(&format!("{key} was written during the run")), "{ran}");
        assert_eq!(keys::count(&store.client, key).await? + keys::count(&store.client, "/old/a").await?, 2);
    }
    Ok(())
}

#[tokio::test]
async fn force_deletes_nothing_under_a_running_api_server() -> Result<()> {
    let store = Store::with_copy_of(&["a"]).await?;
    let client = store.client.clone();
    let renew = async move || keys::put(&client, "/new/leases/kube-system/apiserver-a", "").await;
    renew().await?;
    let renewing = async {
        while renew().await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let flags = format!("{OLD_TO_NEW} --force");
    let ran = tokio::select! {
        ran = store.migrate(&flags) => ran?.exited(3)?,
        () = renewing => anyhow::bail!("the lease was not renewed"),
    };
    assert!(ran.stderr.contains("an API server is running on the new prefix"), "{ran}");
    Ok(())
}
