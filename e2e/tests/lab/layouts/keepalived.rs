//! From control planes that hold their own endpoint to three machines. Nobody adds a backend anywhere.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use lab::capi::{LabProvider, Management};
use lab::cluster::{Legacy, keepalived};
use lab::network::Lab;
use lab::scenario::Evidence;
use lab::{loopback, wait};

use super::{adopted, provider_template, users_of};
use crate::capi::mishaps::Move;
use crate::capi::operator::{Operator, step};

/// Waits until exactly one machine has the address, and it is one of `names`.
async fn held_by(lab: &Lab, address: Ipv4Addr, names: &[&str]) -> Result<()> {
    wait::until(&format!("one of {names:?} to hold {address}"), async || {
        let holder = keepalived::holder(lab, address).await?;
        ensure!(names.contains(&holder.as_str()), "{holder} does");
        Ok(())
    })
    .await
}

/// During the hold. Outside a handoff, `retire` leaves keepalived alone.
async fn retiring_gives_the_address_up_and_undoing_takes_it_back(
    legacy: &Legacy,
    address: Ipv4Addr,
) -> Result<()> {
    step("retire, and retire --undo, where the address is");
    legacy.control_planes[0].handoff(&["retire"]).await?.ok()?;
    held_by(&legacy.lab, address, &["legacy-2", "legacy-3"]).await?;
    legacy.control_planes[0].handoff(&["retire", "--undo"]).await?.ok()?;
    held_by(&legacy.lab, address, &["legacy-1"]).await?;
    legacy.control_planes[0].handoff(&["retire", "--on-handoff"]).await?.ok().map(drop)
}

/// All new machines have one config, and so one priority.
async fn another_takes_over_from_a_dead_holder(
    legacy: &Legacy,
    address: Ipv4Addr,
    new: &[&str],
) -> Result<()> {
    step("destroying the new machine that has the address");
    let holder = keepalived::holder(&legacy.lab, address).await?;
    for machine in legacy.lab.machines().iter().filter(|machine| machine.name() == holder) {
        machine.destroy().await?;
    }
    held_by(&legacy.lab, address, new).await?;
    wait::until("the endpoint", async || loopback::is_ready(&legacy.api()?).await).await
}

async fn moves(lab: Lab) -> Result<()> {
    let (legacy, address) = keepalived::start(&lab, 3).await?;
    let _worker = legacy.join_worker("legacy-worker").await?;
    held_by(&lab, address, &["legacy-1"]).await?;
    let management = Management::with_controllers(&lab).await?;
    let provider = LabProvider::new(&lab, &management, &legacy.balancer);
    // The provider needs a balancer to report to, but the Cluster keeps the legacy endpoint.
    let operator = Operator { legacy: &legacy, management: &management };
    let scenario = async {
        let evidence = Evidence::plant(&legacy).await?;
        let until_the_hold_ends = users_of(&legacy).await?;
        let mut moving = Move::smooth(&operator, &provider_template(&operator).await?).await?;
        assert_eq!(keepalived::holder(&lab, address).await?, "legacy-1", "it moved during the hold");
        retiring_gives_the_address_up_and_undoing_takes_it_back(&legacy, address).await?;
        // New writers, so that the handoff's own figures stand apart.
        let from_finish_on = users_of(&legacy).await?;
        until_the_hold_ends.await?;

        let uids = moving.finish().await?;
        let new = Vec::from_iter(uids.keys().map(String::as_str));
        held_by(&lab, address, &new).await?;
        adopted(&operator, &mut moving.open_gate).await?;

        step("destroying the legacy control planes");
        for machine in &legacy.control_planes {
            machine.destroy().await?;
        }
        held_by(&lab, address, &new).await?;
        evidence.verify(&legacy).await?;
        from_finish_on.await?;
        another_takes_over_from_a_dead_holder(&legacy, address, &new).await
    };
    provider.serve(operator.keeping_evidence(scenario)).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn as_static_pods_on_bare_machines() -> Result<()> {
    moves(Lab::bare()?).await
}

#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn as_host_services_on_kind_nodes() -> Result<()> {
    moves(Lab::kind().await?).await
}
