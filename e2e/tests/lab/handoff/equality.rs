//! The check that the legacy members hold the same data.

use anyhow::{Context, Result};
use lab::cluster::{Layout, Legacy};

use super::*;

const AS_WRITTEN: &str = "value-as-written";
const ROTTEN: &str = "value-with-a-rot";

async fn restart_with_value(legacy: &Legacy, victim: &Machine, value: &str) -> Result<()> {
    victim.withhold("etcd")?;
    victim.signal(&["etcd"], Signal::SIGTERM).await?;
    wait::until_true("etcd to exit", async || Ok(victim.processes(&["etcd"])?.is_empty())).await?;
    victim.sh(&format!("sed -i s/{AS_WRITTEN}/{value}/ /var/lib/etcd/member/snap/db")).await?;
    victim.release("etcd")?;
    legacy.members(victim).await.map(drop)
}

/// How often the members have read all their data for a hash.
async fn hashes_computed(legacy: &Legacy) -> Result<u32> {
    let mut sum = 0;
    for machine in &legacy.etcd {
        let metrics = machine.sh("curl -sf --noproxy '*' http://127.0.0.1:2381/metrics").await?;
        let count =
            metrics.lines().find_map(|line| line.strip_prefix("etcd_mvcc_hash_rev_duration_seconds_count "));
        sum += count.context("etcd does not count its hashes")?.parse::<u32>()?;
    }
    Ok(sum)
}

#[tokio::test]
async fn members_that_differ_at_equal_revisions_are_refused() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let victim = &legacy.etcd[2];
    legacy.etcd_at(victim).await?.client().put("key", AS_WRITTEN, None).await?;
    restart_with_value(&legacy, victim, ROTTEN).await?;

    let said = refused(legacy.first_machine().await?.prekubeadm(NO_KUBERNETES).await?, &["data-equality"])?;
    assert_says(&said, &["Hashes at revision", "member replace"]);
    Ok(())
}

#[tokio::test]
async fn large_members_are_hashed_only_if_their_last_compaction_leaves_a_doubt() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let (first, victim) = (legacy.first_machine().await?, &legacy.etcd[2]);
    let put = async |key: &str, value: &str| {
        anyhow::Ok(legacy.etcd_at(victim).await?.client().put(key, value, None).await?)
    };
    let dry_run = async || first.prekubeadm(&[NO_KUBERNETES, &["--dry-run"]].concat()).await;
    for number in 0..40 {
        put(&format!("filler-{number}"), &"x".repeat(1_000_000)).await?;
    }
    put("key", AS_WRITTEN).await?;
    dry_run().await?.ok()?;
    assert_eq!(hashes_computed(&legacy).await?, 3);

    legacy.compact().await?;
    let before = hashes_computed(&legacy).await?;
    assert_says(&dry_run().await?.ok()?.stderr, &["equal at their last compaction"]);
    assert_eq!(hashes_computed(&legacy).await?, before);

    // A restart costs the member its kept hash, and the next compaction gives it one that differs.
    restart_with_value(&legacy, victim, AS_WRITTEN).await?;
    assert!(!dry_run().await?.ok()?.stderr.contains("last compaction"));
    restart_with_value(&legacy, victim, ROTTEN).await?;
    refused(dry_run().await?, &["data-equality"])?;
    put("later", "").await?;
    legacy.compact().await?;
    refused(dry_run().await?, &["data-equality"]).map(drop)
}
