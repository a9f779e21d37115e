//! The legacy and the new machines lose each other at 3+3, at the worst moment: the legacy API servers have retired.

use anyhow::{Context, Result};
use futures::future::try_join_all;
use lab::cluster::{FirstMachine, Layout};
use lab::machine::Machine;
use lab::scenario::Gauge;
use lab::wait;

use super::stage::{Stage, interrupt, open_the_last_place};
use crate::handoff::assert_says;
use crate::handoff::external_recovery::{keep_the_member, rejoin, stop_etcd};
use crate::handoff::recovery::follow_block;
use crate::switch::states::await_either;

const SECTION: &str = "A split between the two sides";

fn legacy_side(stage: &Stage) -> Vec<Machine> {
    [stage.legacy.etcd.clone(), stage.legacy.control_planes.clone()].concat()
}

/// Returns once the driver has given up.
async fn split(stage: &Stage) -> Result<[FirstMachine; 3]> {
    let (first, second) = (stage.join().await?, stage.join().await?);
    open_the_last_place(&first, &[]).await?;
    let (new, old) = ([first, second, stage.init().await?], legacy_side(stage));
    let (driver, ()) = interrupt(&new[2], "postkubeadm", "verify-place", async || {
        try_join_all(new.iter().map(|machine| machine.part_from(&old))).await.map(drop)
    })
    .await?;
    assert_says(&driver.exited(3)?.stderr, &["quorum"]);
    let sides = try_join_all([stage.old(), &new[0]].map(|machine| machine.handoff(&["status"]))).await?;
    for status in sides {
        assert_says(&status.exited(1)?.stderr, &["no quorum", "troubleshooting page"]);
    }
    Ok(new)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn that_heals_costs_no_write() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let gauge = Gauge::start(&stage.legacy)?;
    let (new, old) = (split(&stage).await?, legacy_side(&stage));
    try_join_all(new.iter().map(|machine| machine.rejoin(&old))).await?;
    stage.serves().await?;
    assert!(gauge.stop()?.fewest_failures_tolerated < 0, "the gauge missed the split");
    await_either(&stage.legacy, &new[1]).await?;
    new[1].handoff(&["finish"]).await?.ok()?;
    stage.end_handed_to([&new[0], &new[1], &new[2]]).await.map(drop)
}

/// Steps 1 to 3. Gives the legacy member with the newest data, and the others.
async fn give_the_new_side_up(stage: &Stage) -> Result<(Machine, Vec<Machine>)> {
    for machine in split(stage).await? {
        machine.destroy_silently().await?;
        stage.legacy.balancer.give_up_on(&machine).await?;
    }

    let mut by_index = Vec::new();
    for machine in &stage.legacy.etcd {
        let answer = follow_block(SECTION, 0, machine).await?;
        let index: u64 = answer.rsplit(':').next().unwrap_or_default().trim().parse()?;
        by_index.push((index, machine.clone()));
    }
    by_index.sort_by_key(|(index, _)| *index);
    let (_, kept) = by_index.pop().context("there is no legacy member")?;
    Ok((kept, by_index.into_iter().map(|(_, other)| other).collect()))
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn that_lasts_with_external_etcd_is_recovered_by_the_manuals_commands() -> Result<()> {
    let mut stage = Stage::set(Layout::External(3)).await?;
    let (kept, others) = give_the_new_side_up(&stage).await?;
    try_join_all(others.iter().map(stop_etcd)).await?;
    keep_the_member(&kept, stage.old()).await?;
    for other in &others {
        rejoin(&stage.legacy, other, &kept).await?;
    }
    assert_eq!(stage.legacy.member_names(&kept).await?, ["etcd-1", "etcd-2", "etcd-3"]);
    stage.serves().await?;
    stage.found = stage.found.with_members_of(&stage.legacy).await?;
    stage.found.verify(&stage.legacy).await?;
    stage.end().await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn that_lasts_is_recovered_by_the_manuals_commands() -> Result<()> {
    let mut stage = Stage::set(Layout::Stacked(3)).await?;
    let (kept, others) = give_the_new_side_up(&stage).await?;
    for other in &others {
        follow_block(SECTION, 1, other).await?;
    }
    let said = follow_block("Keep the legacy member", 0, &kept).await?;
    assert_says(&said, &["reset each, and join it again"]);
    assert!(!said.contains("retire --undo"), "their members are gone: {said}");

    // The last command restarts etcd without the flag.
    let restarted = async || Ok(kept.processes(&["etcd", "--force-new-cluster"])?.is_empty());
    wait::until_true("etcd to run as before", restarted).await?;
    assert_eq!(stage.legacy.member_names(&kept).await?, [kept.name()]);
    stage.serves().await?;
    stage.legacy.etcd = vec![kept];
    stage.found = stage.found.with_members_of(&stage.legacy).await?;
    stage.found.verify(&stage.legacy).await?;
    stage.end().await.map(drop)
}
