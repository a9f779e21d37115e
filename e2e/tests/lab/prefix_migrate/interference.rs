//! Things that happen to the store while the command runs.

use anyhow::{Result, ensure};
use etcd_client::PutOptions;
use lab::loopback::EtcdSpec;
use lab::repair::{keys, paused};

use super::{OLD_TO_NEW, Store};

const SOME_KEY: &str = "/kind-3/namespace-3/object-3";

#[tokio::test]
async fn a_change_under_the_old_prefix_fails_the_run_and_is_never_deleted() -> Result<()> {
    let store = Store::start(&[]).await?;
    let delete_only = "--delete-only --skip-check copy-incomplete";
    let moments = [("--delete", "snapshot"), ("--delete", "verify"), (delete_only, "snapshot")];
    for (mode, point) in moments {
        for (change, key) in [("write", SOME_KEY), ("write", "/zzz-new"), ("delete", SOME_KEY)] {
            keys::fill(&store.client, "/old", 400, 10).await?;
            let key = format!("/old{key}");
            let command = store.command(&format!("{OLD_TO_NEW} --force={} {mode}", mode == "--delete"))?;
            let ran = paused::at(point, command, async || match change {
                "write" => keys::put(&store.client, &*key, "meanwhile").await,
                _ => Ok(store.client.kv().delete(&*key, None).await.map(drop)?),
            });
            let ran = ran.await?.exited(1)?;
            assert!(ran.stderr.contains("still uses the old prefix"), "{ran}");
            assert_eq!(store.client.get(&*key).await?.is_some(), change == "write", "{ran}");
            if point == "snapshot" {
                assert!(keys::count(&store.client, "/old").await? >= 399, "{ran}");
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_target_written_meanwhile_is_not_overwritten() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/old", 400, 10).await?;
    let key = format!("/new{SOME_KEY}");
    let command = store.command(&format!("{OLD_TO_NEW} --delete"))?;
    let ran = paused::at("snapshot", command, async || keys::put(&store.client, &*key, "theirs").await)
        .await?
        .exited(1)?;
    assert!(ran.stderr.contains("already uses the new prefix"), "{ran}");
    assert_eq!(keys::under(&store.client, &key).await?[&b""[..]].0, b"theirs");
    assert_eq!(keys::count(&store.client, "/old").await?, 400);
    Ok(())
}

/// The first chunks have been read back by then.
#[tokio::test]
async fn a_change_behind_the_copy_is_noticed_under_either_prefix() -> Result<()> {
    let store = Store::start(&[]).await?;
    for (prefix, complaint) in [("/new", "the copy is not whole"), ("/old", "still uses the old prefix")] {
        keys::fill(&store.client, "/old", 12_000, 10).await?;
        let (command, key) = (
            store.command(&format!("{OLD_TO_NEW} --force"))?,
            format!("{prefix}/kind-0/namespace-0/object-0"),
        );
        let ran = paused::at("copy-batch:90", command, async || {
            Ok(store.client.kv().delete(&*key, None).await.map(drop)?)
        });
        let ran = ran.await?.exited(1)?;
        assert!(ran.stderr.contains(complaint), "{ran}");
    }
    Ok(())
}

/// The copy began in a quiet store, so only the verification can notice.
#[tokio::test]
async fn a_write_ahead_of_the_copy_is_noticed_and_nothing_is_deleted() -> Result<()> {
    let store = Store::start(&[]).await?;
    keys::fill(&store.client, "/old", 12_000, 10).await?;
    keys::put(&store.client, "/old/zzz", "before").await?;
    let command = store.command(&format!("{OLD_TO_NEW} --delete"))?;
    let ran = paused::at("copy-batch", command, async || keys::put(&store.client, "/old/zzz", "after").await);
    let ran = ran.await?.exited(1)?;
    assert!(ran.stderr.contains("/old/zzz was written"), "{ran}");
    assert_eq!(keys::count(&store.client, "/old").await?, 12_001);
    Ok(())
}

#[tokio::test]
async fn an_expiring_lease_and_a_compaction_do_no_harm() -> Result<()> {
    let store = Store::start(&[]).await?;
    for compact in [false, true] {
        keys::fill(&store.client, "/old", 400, 10).await?;
        let lasting = keys::under(&store.client, "/old").await?;
        let lease = store.client.client().lease_grant(3600, None).await?.id();
        store.client.kv().put("/old/events/a", "", Some(PutOptions::new().with_lease(lease))).await?;

        let command = store.command(&format!("{OLD_TO_NEW} --delete --force"))?;
        let ran = paused::at("snapshot", command, async || {
            store.client.client().lease_revoke(lease).await?;
            if compact {
                store.client.kv().compact(store.client.current_revision().await?, None).await?;
            }
            Ok(())
        });
        ran.await?.ok()?;
        assert!(keys::under(&store.client, "/new").await? == lasting);
    }
    Ok(())
}

#[tokio::test]
async fn the_copy_outlives_the_member_that_it_writes_to() -> Result<()> {
    let mut store = Store::of(EtcdSpec { members: 3, ..EtcdSpec::default() }).await?;
    keys::fill(&store.client, "/old", 5000, 100).await?;
    let before = keys::under(&store.client, "/old").await?;
    let view = store.etcd.cluster()?.view().await?;
    let leader = view
        .members
        .iter()
        .position(|member| Some(member.member.id) == view.leader().map(|leader| leader.member));
    ensure!(leader.is_some(), "there is no leader");
    let leader = leader.unwrap_or_default();

    let command = store.command(&format!("{OLD_TO_NEW} --delete"))?;
    let ran = paused::at("copy-batch:3", command, async || {
        store.etcd.members[leader].kill();
        Ok(())
    });
    ran.await?.ok()?;
    assert!(keys::under(&store.etcd.connect((leader + 1) % 3).await?, "/new").await? == before);
    Ok(())
}
