//! A whole handoff to several machines, under writes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::hold::size_of_a_hold;
use super::{Bootstrap, Gauge, Margins, Observed, finish_with, reach_the_hold, under_writes};
use crate::cluster::{FirstMachine, Legacy};
use crate::process::Ran;

/// One that went well, what the clients saw of it, and how much could have failed meanwhile.
pub struct HandoffToSeveral {
    /// In the order of the machines.
    pub bootstraps: Vec<Bootstrap>,
    /// What the operator ran besides.
    pub commands: Vec<Ran>,
    pub observed: Observed,
    pub margins: Margins,
}

impl HandoffToSeveral {
    /// As [`super::Handoff::run`], with the same hooks on one machine after another.
    pub async fn run(legacy: &Legacy, machines: &[FirstMachine], rest: Duration) -> Result<Self> {
        let members = machines.len().to_string();
        let boot_all = async || {
            let mut bootstraps = Vec::new();
            for (number, machine) in (1..).zip(machines) {
                let bootstrap = Bootstrap::run(machine, &["--members", &members], &[]).await?;
                let (field, due) =
                    if number < machines.len() { ("outcome", "holding") } else { ("phase", "complete") };
                ensure!(bootstrap.post.json()[field] == due, "{}", bootstrap.post);
                bootstraps.push(bootstrap);
            }
            Ok((bootstraps, Vec::new()))
        };
        Self::watch(legacy, machines, rest, boot_all).await
    }

    /// The same by way of a hold, a switch, its undoing and another switch. The hold must lack one machine.
    pub async fn rehearse(legacy: &Legacy, machines: &[FirstMachine], rest: Duration) -> Result<Self> {
        let hand_over = async || {
            let (mut bootstraps, mut commands) = (reach_the_hold(legacy, machines).await?, Vec::new());
            for command in [&["switch"][..], &["switch", "--undo"], &["switch"]] {
                commands.push(machines[0].handoff(command).await?.ok()?);
            }
            let last = machines.get(bootstraps.len()).context("the hold has every machine")?;
            let (finish, bootstrap) = finish_with(&machines[0], &[], last).await?;
            bootstraps.push(bootstrap);
            commands.push(finish);
            Ok((bootstraps, commands))
        };
        Self::watch(legacy, machines, rest, hand_over).await
    }

    async fn watch(
        legacy: &Legacy,
        machines: &[FirstMachine],
        rest: Duration,
        hand_over: impl AsyncFnOnce() -> Result<(Vec<Bootstrap>, Vec<Ran>)>,
    ) -> Result<Self> {
        let gauge = Gauge::start(legacy)?;
        let ((bootstraps, commands), observed) = under_writes(legacy, machines, rest, hand_over).await?;
        Ok(Self { bootstraps, commands, observed, margins: gauge.stop()? })
    }

    /// The fifth invariant, for a move in which nothing failed.
    pub fn ensure_never_weaker(&self, legacy: &Legacy) -> Result<()> {
        let (margins, at_the_start) = (&self.margins, (legacy.etcd.len() - 1) / 2);
        ensure!(
            margins.fewest_failures_tolerated >= at_the_start.cast_signed(),
            "etcd was weakened: {margins}"
        );
        // While switched, only the machines of the hold serve.
        let due = legacy.control_planes.len().min(size_of_a_hold(legacy, self.bootstraps.len()));
        ensure!(margins.fewest_api_servers >= due, "fewer than {due} API servers were ready: {margins}");
        Ok(())
    }
}
