//! Which Nodes and Leases count as vital signs, and how one is waived.

use anyhow::{Result, ensure};
use clients::kube::{Resource, items};
use lab::cluster::Layout;
use lab::scenario::{Leases, hold_alone};
use lab::wait;

use super::states::{await_switched, ended, fail_to_switch, finish};
use crate::handoff::{assert_says, refused};
use crate::several::stage::{Stage, interrupt, status};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn nodes_may_come_and_go_but_one_that_fails_later_stops_finish() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(1)).await?;
    let (legacy, new) = (&stage.legacy, hold_alone(&stage.legacy).await?);
    let nodes = async |prefix, count| Leases::of_fake_nodes(legacy, prefix, count).await;
    let (_steady, failing, leaving) =
        (nodes("steady", 3).await?, nodes("failing", 1).await?, nodes("leaving", 1).await?);

    // As an autoscaler does, after the baseline was noted.
    let (ran, _added) = interrupt(&new, "switch", "enter-retiring", async || {
        drop(leaving);
        ensure!(legacy.api()?.delete(&Resource::new("v1", "nodes").named("leaving-1"), None).await?);
        nodes("added", 1).await
    })
    .await?;
    ended(ran, "done", "switched")?;

    drop(failing);
    wait::until("status to name that Node alone", async || {
        let shown = &status(&new).await?.json()["switch"]["failing"];
        ensure!(
            matches!(items(shown), [only] if only["subject"].to_string().contains("failing-1")),
            "{shown}"
        );
        Ok(())
    })
    .await?;
    assert_says(&refused(new.handoff(&["finish"]).await?, &["vital-signs"])?, &["the Node failing-1"]);
    await_switched(legacy, &new).await?;
    finish(legacy, &new, &["--skip-node", "failing-1"]).await?;
    stage.end().await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn a_leader_that_knows_only_the_legacy_address_fails_the_switch_until_it_is_waived() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(1)).await?;
    let (legacy, new) = (&stage.legacy, hold_alone(&stage.legacy).await?);
    let _tied = Leases::of_a_leader(legacy.api_at(stage.old())?.access().clone(), "tied").await?;
    let _sound = Leases::of_a_leader(legacy.admin()?, "sound").await?;
    fail_to_switch(legacy, &new, &["the Lease default/tied"]).await?;

    let waiver = ["--skip-lease", "default/tied"];
    ended(new.handoff(&[&["switch"], &waiver[..]].concat()).await?, "done", "switched")?;
    finish(legacy, &new, &[]).await?;
    stage.end().await.map(drop)
}
