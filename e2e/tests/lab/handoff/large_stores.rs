//! The comparison of stores that are too large for HashKV, which would stall their clients.

use anyhow::{Context, Result};
use etcd_client::GetOptions;
use lab::cluster::{FirstMachine, Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::repair::keys;

use super::equality::{AS_WRITTEN, ROTTEN, replace_on_disk};
use super::*;

async fn large(layout: Layout, settings: Settings) -> Result<(Legacy, FirstMachine)> {
    let legacy =
        Legacy::start(&Lab::bare_running(lab::product::with_crash_points()?)?, layout, settings).await?;
    let etcd = legacy.etcd_at(&legacy.etcd[0]).await?;
    keys::fill(&etcd, "/large", 36, 1_000_000).await?;
    keys::fill(&etcd, "/many", 3000, 10).await?;
    let first = legacy.first_machine().await?;
    Ok((legacy, first))
}

/// How often the members have read all their data for a hash.
async fn hashes_computed(members: &[Machine]) -> Result<u32> {
    let mut sum = 0;
    for machine in members {
        let metrics = machine.sh("curl -sf --noproxy '*' http://127.0.0.1:2381/metrics").await?;
        let count =
            metrics.lines().find_map(|line| line.strip_prefix("etcd_mvcc_hash_rev_duration_seconds_count "));
        sum += count.context("etcd does not count its hashes")?.parse::<u32>()?;
    }
    Ok(sum)
}

async fn dry_run(first: &FirstMachine) -> Result<Ran> {
    first.prekubeadm(&[NO_KUBERNETES, &["--dry-run"]].concat()).await
}

#[tokio::test]
async fn one_flipped_bit_is_found_on_any_member_and_in_any_key() -> Result<()> {
    let (legacy, first) = large(Layout::EtcdOnly(3), Settings::default()).await?;
    let etcd = legacy.etcd_at(&legacy.etcd[0]).await?;
    // The very first key, one among many, and one after all text.
    let places: [&[u8]; 3] = [b"\0", b"/many/kind-3/middle", b"\xff\xff"];
    for (number, key) in places.into_iter().enumerate() {
        keys::put(&etcd, key, format!("{number}{AS_WRITTEN}")).await?;
    }
    let revision = etcd.current_revision().await?;
    assert_eq!(dry_run(&first).await?.ok()?.json()["verifiedRevision"], revision);
    assert_eq!(hashes_computed(&legacy.etcd).await?, 0);

    for (number, victim) in legacy.etcd.iter().enumerate() {
        let [good, bad] = [AS_WRITTEN, ROTTEN].map(|value| format!("{number}{value}"));
        replace_on_disk(&legacy, victim, &good, &bad).await?;
        let ran = dry_run(&first).await?;
        assert!(ran.json()["verifiedRevision"].is_null(), "{ran}");
        let said = refused(ran, &["data-equality"])?;
        let id = legacy.etcd_at(victim).await?.status().await?.member;
        let (_, rest) = said.split_once(&format!("{id} has ")).context("the member is not named")?;
        assert_eq!(said.matches(&rest[..8]).count(), 1, "it does not stand out: {said}");
        replace_on_disk(&legacy, victim, &bad, &good).await?;
    }
    dry_run(&first).await?.ok().map(drop)
}

#[tokio::test]
async fn kept_hashes_spare_the_reading_unless_they_leave_a_doubt() -> Result<()> {
    let (legacy, first) = large(Layout::EtcdOnly(3), Settings::default()).await?;
    let victim = &legacy.etcd[2];
    keys::put(&legacy.etcd_at(victim).await?, "key", AS_WRITTEN).await?;
    let compact_twice = async || legacy.compact().await.and(legacy.compact().await);
    compact_twice().await?;
    assert_says(&dry_run(&first).await?.ok()?.stderr, &["equal at a recent compaction"]);

    // A restart costs the member its kept hashes, and the next compactions give it ones that differ.
    replace_on_disk(&legacy, victim, AS_WRITTEN, AS_WRITTEN).await?;
    let before = hashes_computed(&legacy.etcd).await?;
    assert!(!dry_run(&first).await?.ok()?.stderr.contains("recent compaction"));
    assert_eq!(hashes_computed(&legacy.etcd).await?, before);
    replace_on_disk(&legacy, victim, AS_WRITTEN, ROTTEN).await?;
    compact_twice().await?;
    refused(dry_run(&first).await?, &["data-equality"]).map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_switch_saves_its_snapshots_during_the_proof_and_the_next_one_saves_new_ones() -> Result<()> {
    let (legacy, first) = large(Layout::Stacked(1), Settings::default()).await?;
    let old = &legacy.control_planes[0];
    lab::scenario::arm_retirement(&legacy).await?;
    lab::scenario::Bootstrap::run(&first, &[], &["--hold"]).await?;
    let snapshots = async || {
        anyhow::Ok(old.sh("find /var/lib/etcd-handoff -name 'snapshot-*.db'").await?.lines().count())
    };
    assert_eq!(snapshots().await?, 0, "a hold needs none");

    // The legacy node has its snapshot before anything tells it to retire.
    let saved_ahead = async || wait::until_true("the snapshot", async || Ok(snapshots().await? == 1)).await;
    let (switch, ()) =
        crate::several::stage::interrupt(&first, "switch", "save-and-compare", saved_ahead).await?;
    assert!(switch.ok()?.json()["verifiedRevision"].is_i64());
    assert_eq!(snapshots().await?, 1);

    first.handoff(&["switch", "--undo"]).await?.ok()?;
    first.handoff(&["finish"]).await?.ok()?;
    assert_eq!(snapshots().await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_handoff_proves_its_data_between_the_api_servers_compactions() -> Result<()> {
    let api_server_flags = flags([("etcd-compaction-interval", "1s")]);
    let (legacy, first) =
        large(Layout::External(2), Settings { api_server_flags, ..Settings::default() }).await?;
    let (etcd, writer) = (legacy.etcd_at(&legacy.etcd[0]).await?, legacy.api_writer()?);
    wait::until("check to find the API server's compactions", async || {
        let check = legacy.control_planes[0].handoff(&["check"]).await?.ok()?;
        anyhow::ensure!(check.stderr.contains("equal at a recent compaction"), "{check}");
        Ok(())
    })
    .await?;

    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    let before = etcd.current_revision().await?;
    let post = first.postkubeadm(&["--hold"]).await?.ok()?;
    let proven = post.json()["verifiedRevision"].as_i64().context("no revision is named")?;
    assert!((before..=etcd.current_revision().await?).contains(&proven), "{post}");
    assert_eq!(first.handoff(&["status"]).await?.json()["verifiedRevision"], proven);
    // A compaction is to the revision of one interval earlier, and a quick proof ends before that is `before`.
    let is_compacted =
        async || Ok(etcd.range("key", GetOptions::new().with_revision(before - 1)).await.is_err());
    wait::until_true("a compaction", is_compacted).await?;
    assert_eq!(hashes_computed(&[legacy.etcd.clone(), vec![first.machine.clone()]].concat()).await?, 0);
    writer.stop().map(drop)
}
