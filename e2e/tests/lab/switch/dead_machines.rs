//! Machines and API servers die while a handoff is switched at 3+2, under writes.

use std::time::Duration;

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::machine::Machine;
use lab::scenario::{a_deployment_works, finish_with};
use nix::sys::signal::Signal;

use super::states::{await_switched, ensure_held, switch};
use crate::handoff::{api_serves, await_phase};
use crate::several::stage::{Stage, places, status};

/// Longer than the legacy control planes, or a guardian, would wait before they went back.
const PATIENCE: Duration = Duration::from_secs(25);

async fn stays_switched(legacy: &Legacy, witness: &Machine) -> Result<()> {
    tokio::time::sleep(PATIENCE).await;
    await_switched(legacy, witness).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn it_stays_switched_without_a_legacy_member_and_while_a_new_machine_is_replaced() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(3)).await?;
    let (legacy, first, second) = (&stage.legacy, stage.join().await?, stage.join().await?);
    switch(legacy, &first).await?;

    let leader = stage.legacy.leader(&first).await?;
    stage.lose(&leader).await?;
    stays_switched(legacy, &first).await?;
    stage.revive(&leader).await?;
    leader.handoff(&["retire", "--on-handoff"]).await?.ok()?;

    stage.lose(&first).await?;
    stays_switched(legacy, &second).await?;
    second.handoff(&["abort", "--machine", first.name()]).await?.ok()?;
    await_switched(legacy, &second).await?;
    let successor = stage.join().await?;
    await_switched(legacy, &successor).await?;
    assert_eq!(places(&status(&second).await?), ["capi-3 verified", "capi-2 verified", "closed"]);

    let last = stage.boot().await?;
    finish_with(&successor, &[], &last).await?;
    stage.end_handed_to([&second, &successor, &last]).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn the_legacy_api_servers_come_back_when_no_new_one_serves_and_in_an_abort() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(3)).await?;
    let (legacy, new) = (&stage.legacy, [stage.join().await?, stage.join().await?]);
    switch(legacy, &new[0]).await?;

    for machine in &new {
        machine.withhold("kube-apiserver")?;
        machine.signal(&["kube-apiserver"], Signal::SIGKILL).await?;
    }
    for machine in &legacy.control_planes {
        api_serves(legacy, machine).await?;
    }
    await_phase(stage.old(), "verified").await?;
    ensure_held(legacy, stage.old()).await?;
    assert_eq!(status(stage.old()).await?.json()["setback"]["name"], "vital-signs");
    a_deployment_works(&legacy.api()?).await?;

    for machine in &new {
        machine.release("kube-apiserver")?;
        legacy.balancer.wait_until_it_uses(machine).await?;
    }
    switch(legacy, &new[1]).await?;
    stage.abort_from(&new[0]).await?;
    a_deployment_works(&legacy.api()?).await?;
    stage.end().await.map(drop)
}
