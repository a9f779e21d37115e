//! The ways back from 3+3, where neither side is a quorum alone.

use anyhow::Result;
use lab::cluster::Layout;
use lab::wait;

use super::stage::{Stage, THREE, places, status};
use crate::handoff::{aborted, assert_says, refused};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn the_newest_machine_withdraws_by_itself_and_an_abort_copes_with_two_dead() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    // Only this guardian is impatient, and it dies as soon as it has recorded its decision.
    let first = stage.join_with(&["ETCD_HANDOFF_TIE=5s", "ETCD_HANDOFF_CRASH_AFTER=shrink"]).await?;
    let second = stage.join().await?;
    let newest = stage.reach_the_tie(&second).await?;
    assert_says(&aborted(&newest).await?, &["the handoff did not go on", "does not lead to capi-3"]);
    assert_eq!(first.processes(&["etcd-handoff", "guardian"])?, [0; 0]);
    let hold = status(&second).await?;
    assert_eq!(places(&hold), ["capi-1 verified", "capi-2 verified", "closed"]);
    assert_eq!(hold.json()["goal"], "hold");
    assert_eq!(stage.legacy.member_names(&second).await?, ["capi-1", "capi-2", "etcd-1", "etcd-2", "etcd-3"]);

    let third = stage.reach_the_tie(&first).await?;
    assert_says(&refused(newest.prekubeadm(THREE).await?, &["no-open-place"])?, &["all 3 places are taken"]);

    // Four of six are left, so the dead ones must go first.
    stage.lose(&second).await?;
    stage.lose(&first).await?;
    stage.abort_from(stage.old()).await?;
    aborted(&third).await?;
    wait::until_true("its etcd to stop", async || Ok(third.processes(&["etcd"])?.is_empty())).await?;
    stage.end().await.map(drop)
}
