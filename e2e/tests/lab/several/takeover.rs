//! The driver dies, and another machine's guardian takes over.

use anyhow::Result;
use lab::cluster::Layout;
use lab::wait;

use super::stage::{Stage, kill_after, open_the_last_place, status};
use crate::handoff::{api_serves, await_phase, start_guardian};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn back_from_retiring_and_onward_in_removing() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(3)).await?;
    let first = stage.join_with(&["ETCD_HANDOFF_CRASH_AFTER=pause-api-server"]).await?;
    let second = stage.join().await?;

    kill_after(&second, "finish", "enter-retiring").await?;
    stage.legacy_api_servers_have_stopped().await?;
    await_phase(&second, "verified").await?;
    assert_eq!(status(&second).await?.json()["setback"]["name"], "interrupted");
    for machine in &stage.legacy.control_planes {
        api_serves(&stage.legacy, machine).await?;
    }

    start_guardian(&second).await?;
    open_the_last_place(&second, &[]).await?;
    let driver = stage.init().await?;
    kill_after(&driver, "postkubeadm", "remove-member").await?;
    // The first machine's guardian died while it held its API server still, which must go on all the same.
    assert_eq!(first.processes(&["etcd-handoff", "guardian"])?, [0; 0]);
    api_serves(&stage.legacy, &first).await?;
    let published = async || Ok(stage.progress().await?["phase"] == "complete");
    wait::until_true("the second machine's guardian to complete the handoff", published).await?;
    for unguarded in [&first, &driver] {
        assert_eq!(unguarded.handoff(&["finish"]).await?.ok()?.json()["phase"], "complete");
    }
    stage.end_handed_to([&first, &second, &driver]).await?.ensure_no_relist()
}
