//! A whole handoff under writes, shared by the scenarios, the demo, the benchmark and the version matrix.

mod controller;
mod evidence;
mod four_commands;
mod hold;
mod leases;
mod margins;
mod several;
mod tied_worker;
mod traffic;
mod watcher;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
pub use controller::{Controller, Felt};
pub use evidence::{AsFound, Evidence, a_deployment_works, stays_ready};
pub use four_commands::FourCommands;
pub use hold::{finish_with, hold_alone, reach_the_hold};
pub use leases::{Leases, leader_of};
pub use margins::{Gauge, Margins};
pub use several::HandoffToSeveral;
pub use tied_worker::{Route, route_kubelet};
pub use traffic::{Observed, Traffic};
pub use watcher::Watched;

use crate::cluster::{FirstMachine, Legacy};
use crate::machine::Machine;
use crate::process::Ran;

/// The waits that depend on others: the balancer, etcd's five-second rule, the kubelet, the legacy API servers,
/// and the holders of Leases.
pub const OUTSIDE_WAITS: [&str; 5] = ["endpoint", "etcd-settling", "new-node", "retirement", "vital-signs"];

/// The three commands that Cluster API runs on the first machine.
pub struct Bootstrap {
    pub pre: Ran,
    pub init: Ran,
    pub post: Ran,
}

impl Bootstrap {
    /// Each of the three must succeed.
    pub async fn run(first: &FirstMachine, pre_flags: &[&str], post_flags: &[&str]) -> Result<Self> {
        let pre = first.prekubeadm(pre_flags).await?.ok()?;
        let init = first.kubeadm_init().await?.ok()?;
        let post = first.postkubeadm(post_flags).await?.ok()?;
        Ok(Self { pre, init, post })
    }

    /// The seconds that both hooks report for one kind of wait.
    pub fn waited(&self, kind: &str) -> f64 {
        [&self.pre, &self.post].iter().map(|hook| hook.json()["waits"][kind].as_f64().unwrap_or(0.0)).sum()
    }

    /// Both hooks by the lab's clock, without [`OUTSIDE_WAITS`].
    pub fn hook_seconds(&self) -> f64 {
        let waits: f64 = OUTSIDE_WAITS.iter().map(|kind| self.waited(kind)).sum();
        (self.pre.took + self.post.took).as_secs_f64() - waits
    }

    pub fn hooks_to_init(&self) -> f64 {
        self.hook_seconds() / self.init.took.as_secs_f64()
    }
}

/// Runs `retire --on-handoff` on every legacy control plane.
pub async fn arm_retirement(legacy: &Legacy) -> Result<()> {
    for machine in &legacy.control_planes {
        machine.handoff(&["retire", "--on-handoff"]).await?.ok()?;
    }
    Ok(())
}

/// Fails unless `hand_over` leaves only the members on `machines`, with every acknowledged write and all [`Evidence`].
async fn under_writes<T>(
    legacy: &Legacy,
    machines: &[&Machine],
    rest: Duration,
    hand_over: impl AsyncFnOnce() -> Result<T>,
) -> Result<(T, Observed)> {
    let evidence = Evidence::plant(legacy).await?;
    let traffic = Traffic::start(legacy, rest).await?;
    let outcome = hand_over().await?;
    // The balancer needs a moment to notice an API server that has gone.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let observed = traffic.stop(legacy).await?;

    let members = legacy.member_names(machines[0]).await?;
    ensure!(members.iter().eq(machines.iter().map(|it| it.name())), "the members are {members:?}");
    observed.ensure_nothing_lost()?;
    evidence.verify(legacy).await?;
    Ok((outcome, observed))
}

/// A handoff that went well, and what the clients saw of it.
pub struct Handoff {
    pub bootstrap: Bootstrap,
    pub observed: Observed,
}

impl Handoff {
    /// Watches the cluster at rest for `rest`, then hands it over. Fails unless only the new member
    /// remains, with every acknowledged write and everything in [`Evidence`].
    pub async fn run(
        legacy: &Legacy,
        first: &FirstMachine,
        rest: Duration,
        pre_flags: &[&str],
    ) -> Result<Self> {
        let boot = async || Bootstrap::run(first, pre_flags, &[]).await;
        arm_retirement(legacy).await?;
        let (bootstrap, observed) = under_writes(legacy, &[first], rest, boot).await?;
        ensure!(bootstrap.post.json()["phase"] == "complete", "{}", bootstrap.post);
        Ok(Self { bootstrap, observed })
    }

    /// From the start of `prekubeadm` to the end of `kubeadm init`.
    pub fn longest_stall_joining(&self) -> Duration {
        let Bootstrap { pre, init, .. } = &self.bootstrap;
        self.observed.longest_stall_between(pre.started, init.started + init.took)
    }

    pub fn longest_stall(&self) -> Duration {
        self.observed.longest_stall_between(self.bootstrap.pre.started, Instant::now())
    }
}
