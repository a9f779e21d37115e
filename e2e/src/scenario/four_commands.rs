//! A whole move from a workstation to three prepared hosts, under writes.

use std::time::Duration;

use anyhow::Result;

use super::{Gauge, Margins, Observed, under_writes};
use crate::cluster::Legacy;
use crate::machine::Machine;
use crate::process::Ran;
use crate::workstation::Workstation;

pub struct FourCommands {
    pub hosts: Vec<Machine>,
    pub commands: Vec<Ran>,
    pub observed: Observed,
    pub margins: Margins,
}

impl FourCommands {
    /// Watches the cluster at rest for `rest` first. `show` gets each command once it has ended.
    pub async fn run(legacy: &Legacy, rest: Duration, show: fn(&Ran)) -> Result<Self> {
        let external = legacy
            .etcd
            .iter()
            .filter(|it| legacy.control_planes.iter().all(|other| other.name() != it.name()));
        let desk = Workstation::reaching(legacy.control_planes.iter().chain(external)).await?;
        let (hosts, to) = desk.prepared_hosts(legacy, "root").await?;
        for host in &hosts {
            legacy.balancer.add(host).await?;
        }
        let at = format!("--legacy root@{}", legacy.control_planes[0].name());
        let run_all = async || {
            let mut commands = Vec::new();
            for line in [
                format!("migrate prod {at} {to} --yes"),
                format!("switch {at}"),
                format!("finish {at}"),
                format!("decommission {at} --yes"),
            ] {
                let ran = desk.transcribe(&line).await?.ok()?;
                show(&ran);
                commands.push(ran);
            }
            Ok(commands)
        };
        let gauge = Gauge::start(legacy)?;
        let (commands, observed) = under_writes(legacy, &Vec::from_iter(&hosts), rest, run_all).await?;
        Ok(Self { margins: gauge.stop()?, hosts, commands, observed })
    }
}
