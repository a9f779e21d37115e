//! A new machine is destroyed at each size, under writes.

use anyhow::Result;
use lab::cluster::Layout;

use super::stage::{Stage, interrupt, open_the_last_place, places, status};
use crate::handoff::assert_says;

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn beside_three_stacked_members() -> Result<()> {
    at_each_size(Stage::set(Layout::Stacked(3)).await?).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn beside_three_external_members() -> Result<()> {
    at_each_size(Stage::set(Layout::External(3)).await?).await
}

async fn at_each_size(stage: Stage) -> Result<()> {
    // 3+1: without its only machine, the handoff is aborted.
    let only = stage.join().await?;
    stage.lose(&only).await?;
    stage.old().handoff(&["abort", "--machine", only.name()]).await?.ok()?;
    stage.found.verify(&stage.legacy).await?;
    stage.old().handoff(&["abort", "--reopen"]).await?.ok()?;

    // 3+2: the machine that began the record is like any other.
    let (first, second) = (stage.join().await?, stage.join().await?);
    stage.lose(&first).await?;
    let taken_out = second.handoff(&["abort", "--machine", first.name()]).await?.ok()?;
    assert_eq!(places(&taken_out), ["open", "capi-3 verified", "closed"]);
    let successor = stage.join().await?;

    // 3+3, named by its address.
    let third = stage.reach_the_tie(&second).await?;
    stage.lose(&second).await?;
    stage.old().handoff(&["abort", "--machine", &second.address().to_string()]).await?.ok()?;
    assert_eq!(places(&status(&third).await?), ["capi-4 verified", "closed", "capi-5 verified"]);

    // 2+3, during the removals: it stays a member, for Cluster API to replace.
    open_the_last_place(&successor, &[]).await?;
    let last = stage.init().await?;
    let (post, (dead, alive)) = interrupt(&last, "postkubeadm", "remove-member", async || {
        let leads = stage.legacy.leader(&last).await?.name() == third.name();
        let (dead, alive) = if leads { (&third, &successor) } else { (&successor, &third) };
        dead.destroy_silently().await.map(|()| (dead, alive))
    })
    .await?;
    assert_says(&post.ok()?.stderr, &["etcd will tolerate fewer failures", dead.name()]);
    stage.serves_without(dead).await?;
    stage.end_handed_to([&last, alive, dead]).await.map(drop)
}
