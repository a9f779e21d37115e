//! A machine with a legacy member is destroyed at each size, under writes.

use anyhow::{Context, Result};
use lab::cluster::Layout;
use lab::machine::Machine;

use super::stage::{Stage, interrupt, open_the_last_place};
use crate::handoff::assert_says;

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn among_three_stacked_members() -> Result<()> {
    at_each_size(Stage::set(Layout::Stacked(3)).await?).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn among_three_external_members() -> Result<()> {
    at_each_size(Stage::set(Layout::External(3)).await?).await
}

async fn at_each_size(stage: Stage) -> Result<()> {
    // 3+1: the leader, with no failure to spare.
    let only = stage.join().await?;
    lose_and_abort(&stage, &stage.legacy.leader(&only).await?, &only).await?;

    // 3+3: four of six must agree on each step back.
    let hold = [stage.join().await?, stage.join().await?];
    let third = stage.reach_the_tie(&hold[0]).await?;
    lose_and_abort(&stage, &stage.legacy.etcd[1], &third).await?;
    drop((only, hold, third));

    // 3+2: the operator writes it off, and goes on.
    let (first, second) = (stage.join().await?, stage.join().await?);
    let dead = stage.legacy.etcd[2].clone();
    stage.lose(&dead).await?;
    let refusal = second.handoff(&["finish"]).await?.exited(3)?;
    assert_says(&refusal.stderr, &[dead.name(), "remove"]);
    stage.write_off(&dead, &second).await?;
    open_the_last_place(&second, &[]).await?;

    // During the removals: the legacy member that is left.
    let last = stage.init().await?;
    let (post, dead) = interrupt(&last, "postkubeadm", "remove-member", async || {
        let members = stage.legacy.member_names(&last).await?;
        let left = stage.legacy.etcd.iter().find(|it| members.iter().any(|name| name == it.name()));
        let left = left.context("no legacy member is left")?.clone();
        left.destroy_silently().await.map(|()| left)
    })
    .await?;
    post.ok()?;
    stage.serves_without(&dead).await?;
    stage.end_handed_to([&first, &second, &last]).await.map(drop)
}

async fn lose_and_abort(stage: &Stage, legacy: &Machine, new: &Machine) -> Result<()> {
    stage.lose(legacy).await?;
    new.handoff(&["abort", "--reopen"]).await?.ok()?;
    stage.serves().await?;
    stage.revive(legacy).await?;
    stage.found.verify(&stage.legacy).await
}
