//! Into a hold and out of it, with the hooks as the default template has them.

use std::time::Duration;

use anyhow::{Result, ensure};
use clients::kube::items;
use planner::handoff::model::Size;

use super::Bootstrap;
use crate::cluster::{FirstMachine, Legacy};
use crate::machine::Machine;
use crate::process::Ran;
use crate::wait;

/// Before it opens a place, `finish` may compare and save gigabytes.
const PROOFS: Duration = Duration::from_secs(1800);

pub(super) fn size_of_a_hold(legacy: &Legacy, members: usize) -> usize {
    Size(members.try_into().unwrap_or(u8::MAX)).at_a_hold(legacy.etcd.len())
}

/// Begins a handoff to all of `machines`, and boots as many as a hold takes.
pub async fn reach_the_hold(legacy: &Legacy, machines: &[FirstMachine]) -> Result<Vec<Bootstrap>> {
    let (members, mut bootstraps) = (machines.len().to_string(), Vec::new());
    for machine in &machines[..size_of_a_hold(legacy, machines.len())] {
        let bootstrap = Bootstrap::run(machine, &["--members", &members], &["--hold"]).await?;
        ensure!(bootstrap.post.json()["outcome"] == "holding", "{}", bootstrap.post);
        legacy.balancer.wait_until_it_uses(machine).await?;
        bootstraps.push(bootstrap);
    }
    Ok(bootstraps)
}

/// The hold of a handoff to one machine.
pub async fn hold_alone(legacy: &Legacy) -> Result<FirstMachine> {
    let only = legacy.first_machine().await?;
    reach_the_hold(legacy, std::slice::from_ref(&only)).await.map(|_| only)
}

/// Runs `finish`, and boots `last` once its place is open, as `open-gate` would.
pub async fn finish_with(driver: &Machine, flags: &[&str], last: &FirstMachine) -> Result<(Ran, Bootstrap)> {
    let finish = async { driver.handoff(&[&["finish"], flags].concat()).await?.ok() };
    let fill = async {
        let members = wait::within(PROOFS, "an open place", async || {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let status = driver.handoff(&["status"]).await?.ok()?.json();
            let places = items(&status["places"]);
            ensure!(places.iter().any(|place| place["state"] == "open"), "{places:?}");
            Ok(places.len().to_string())
        })
        .await?;
        Bootstrap::run(last, &["--members", &members], &["--hold"]).await
    };
    tokio::try_join!(finish, fill)
}
