//! The check that the legacy members hold the same data.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};

use super::*;

pub(super) const AS_WRITTEN: &str = "value-as-written-0";
/// One bit differs.
pub(super) const ROTTEN: &str = "value-as-written-1";

/// Restarts the member, with its database edited meanwhile.
pub(super) async fn replace_on_disk(legacy: &Legacy, victim: &Machine, old: &str, new: &str) -> Result<()> {
    victim.withhold("etcd")?;
    victim.signal(&["etcd"], Signal::SIGTERM).await?;
    wait::until_true("etcd to exit", async || Ok(victim.processes(&["etcd"])?.is_empty())).await?;
    victim.sh(&format!("sed -i s/{old}/{new}/g /var/lib/etcd/member/snap/db")).await?;
    victim.release("etcd")?;
    legacy.members(victim).await.map(drop)
}

#[tokio::test]
async fn members_that_differ_at_equal_revisions_are_refused() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(3)).await?;
    let victim = &legacy.etcd[2];
    legacy.etcd_at(victim).await?.client().put("key", AS_WRITTEN, None).await?;
    replace_on_disk(&legacy, victim, AS_WRITTEN, ROTTEN).await?;

    let said = refused(legacy.first_machine().await?.prekubeadm(NO_KUBERNETES).await?, &["data-equality"])?;
    assert_says(&said, &["Hashes at revision", "member replace"]);
    Ok(())
}
