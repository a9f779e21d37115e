//! The legacy and the new machines lose each other at 3+3, at the worst moment: the legacy API servers have retired.

use anyhow::Result;
use futures::future::try_join_all;
use lab::cluster::{FirstMachine, Layout};
use lab::machine::Machine;
use lab::scenario::{Gauge, a_deployment_works};

use super::stage::{Stage, interrupt, open_the_last_place};
use crate::handoff::assert_says;
use crate::switch::states::await_either;

fn legacy_side(stage: &Stage) -> Vec<Machine> {
    [stage.legacy.etcd.clone(), stage.legacy.control_planes.clone()].concat()
}

/// Returns once the driver has given up.
pub async fn split(
    stage: &Stage,
    just_before: impl AsyncFnOnce(&[FirstMachine; 3]) -> Result<()>,
) -> Result<[FirstMachine; 3]> {
    let (first, second) = (stage.join().await?, stage.join().await?);
    open_the_last_place(&first, &[]).await?;
    let (new, old) = ([first, second, stage.init().await?], legacy_side(stage));
    let (driver, ()) = interrupt(&new[2], "postkubeadm", "verify-place", async || {
        just_before(&new).await?;
        try_join_all(new.iter().map(|machine| machine.part_from(&old))).await.map(drop)
    })
    .await?;
    assert_says(&driver.exited(3)?.stderr, &["quorum"]);
    let sides = try_join_all([stage.old(), &new[0]].map(|machine| machine.handoff(&["status"]))).await?;
    for status in sides {
        assert_says(
            &status.exited(1)?.stderr,
            &["no quorum", "first look from the other side", "etcd-handoff recover --lost"],
        );
    }
    Ok(new)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn that_heals_costs_no_write() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let gauge = Gauge::start(&stage.legacy)?;
    let (new, old) = (split(&stage, async |_| Ok(())).await?, legacy_side(&stage));
    try_join_all(new.iter().map(|machine| machine.rejoin(&old))).await?;
    stage.serves().await?;
    assert!(gauge.stop()?.fewest_failures_tolerated < 0, "the gauge missed the split");
    await_either(&stage.legacy, &new[1]).await?;
    // The controllers have lost their Leases in the outage, and `finish` needs them to lead.
    a_deployment_works(&stage.legacy.api()?).await?;
    new[1].handoff(&["finish"]).await?.ok()?;
    stage.end_handed_to([&new[0], &new[1], &new[2]]).await.map(drop)
}
