//! A whole handoff to several machines, under writes.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Bootstrap, Gauge, Margins, Observed, under_writes};
use crate::cluster::{FirstMachine, Legacy};

/// One that went well, what the clients saw of it, and how much could have failed meanwhile.
pub struct HandoffToSeveral {
    /// In the order of the machines.
    pub bootstraps: Vec<Bootstrap>,
    pub observed: Observed,
    pub margins: Margins,
}

impl HandoffToSeveral {
    /// As [`super::Handoff::run`], with the same hooks on one machine after another.
    pub async fn run(legacy: &Legacy, machines: &[FirstMachine], rest: Duration) -> Result<Self> {
        let (members, gauge) = (machines.len().to_string(), Gauge::start(legacy)?);
        let boot_all = async || {
            let mut bootstraps = Vec::new();
            for (number, machine) in (1..).zip(machines) {
                let bootstrap = Bootstrap::run(machine, &["--members", &members], &[]).await?;
                let (field, due) =
                    if number < machines.len() { ("outcome", "holding") } else { ("phase", "complete") };
                ensure!(bootstrap.post.json()[field] == due, "{}", bootstrap.post);
                bootstraps.push(bootstrap);
            }
            Ok(bootstraps)
        };
        let (bootstraps, observed) = under_writes(legacy, machines, rest, boot_all).await?;
        Ok(Self { bootstraps, observed, margins: gauge.stop()? })
    }

    /// The fifth invariant, for a move in which nothing failed.
    pub fn ensure_never_weaker(&self, legacy: &Legacy) -> Result<()> {
        let (margins, at_the_start) = (&self.margins, (legacy.etcd.len() - 1) / 2);
        ensure!(
            margins.fewest_failures_tolerated >= at_the_start.cast_signed(),
            "etcd was weakened: {margins}"
        );
        let due = legacy.control_planes.len().min(self.bootstraps.len());
        ensure!(margins.fewest_api_servers >= due, "fewer than {due} API servers were ready: {margins}");
        Ok(())
    }
}
