//! A whole handoff to several machines, under writes.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Bootstrap, Gauge, Margins, Observed, arm_retirement, under_writes};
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
            Ok(bootstraps)
        };
        arm_retirement(legacy).await?;
        let (gauge, hosts) = (Gauge::start(legacy)?, Vec::from_iter(machines.iter().map(|it| &**it)));
        let (bootstraps, observed) = under_writes(legacy, &hosts, rest, boot_all).await?;
        Ok(Self { bootstraps, observed, margins: gauge.stop()? })
    }

    pub fn ensure_never_weaker(&self, legacy: &Legacy) -> Result<()> {
        self.margins.ensure_never_weaker(legacy, self.bootstraps.len())
    }
}
