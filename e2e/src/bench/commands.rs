//! Each command of a move, through each way of calling it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use super::usage::{MB, percent, processor_time};
use super::{Samples, Table, filler};
use crate::capi::{CLUSTER, Management};
use crate::cluster::{Layout, Legacy, Settings};
use crate::machine::Machine;
use crate::network::Lab;
use crate::process::{Daemon, Ran};
use crate::scenario::Leases;
use crate::scratch;
use crate::workstation::Workstation;

const ROUND_TRIP: Duration = Duration::from_millis(100);
const OVER_SSH: &str = "--legacy root@legacy-1";
/// For `open-gate` to protect the Machines and to begin its wait.
const SETTLING: Duration = Duration::from_secs(8);
const IDLE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Node,
    Cluster,
    Ssh,
}

const WAYS: [Way; 3] = [Way::Node, Way::Cluster, Way::Ssh];

struct Move {
    legacy: Legacy,
    management: Management,
    desk: Workstation,
    hosts: Vec<Machine>,
    /// Each command with its runs, in the order in which they first ran.
    timed: Vec<(&'static str, Vec<(Way, Duration)>)>,
}

/// `runs` is for the commands that change nothing. The others run once in each way.
pub async fn measure(nodes: usize, bytes: u64, runs: usize) -> Result<String> {
    // The lab's pod network has ranges for only 256 Nodes.
    let settings =
        Settings { cluster_patch: json!({"networking": {"podSubnet": "10.128.0.0/9"}}), ..filler::roomy() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(3), settings).await?;
    let size = filler::grow_to(&legacy.etcd_at(&legacy.etcd[0]).await?, bytes).await? / MB;
    let _nodes = Leases::of_fake_nodes(&legacy, "fake", nodes).await?;
    let management = Management::with_schemas_in(&legacy.lab).await?;
    let mut desk = Workstation::reaching(&legacy.control_planes).await?;
    desk.kubeconfig = Some(management.kubeconfig.clone());
    let (hosts, to) = desk.prepared_hosts(&legacy, "root").await?;
    for host in &hosts {
        legacy.balancer.add(host).await?;
    }
    let far_away = desk.move_away(&legacy.lab, ROUND_TRIP).await?;
    let mut it = Move { legacy, management, desk, hosts, timed: Vec::new() };

    it.prepare(runs).await?;
    let migrate = format!("migrate {CLUSTER} {to} --yes");
    it.time("`migrate --to`", Way::Ssh, &migrate).await?;
    for host in &it.hosts[..2] {
        it.management.create_machine(host.name(), &host.address().to_string()).await?;
    }
    let idle = it.idle_gate(&far_away).await?;
    for way in WAYS {
        it.in_a_hold(way, runs).await?;
    }
    it.with_etcd_behind_a_firewall(&far_away, runs).await?;
    it.time("`abort`", Way::Ssh, "abort").await?;
    it.time("`migrate --to`", Way::Ssh, &migrate).await?;
    it.time("`finish`, with its switch and the last host's boot", Way::Ssh, "finish").await?;
    it.time("`decommission`", Way::Ssh, "decommission --yes").await?;
    Ok(format!(
        "Three stacked control planes, {nodes} more Nodes and {size} MB, on bare machines. The workstation is \
         {ROUND_TRIP:?} away.\n\n{}\n{idle}",
        it.table()
    ))
}

impl Move {
    async fn time(&mut self, label: &'static str, way: Way, line: &str) -> Result<Ran> {
        let node = self.hosts.first().filter(|host| host.exists("/var/lib/etcd-handoff/state.json"));
        let node = node.unwrap_or(&self.legacy.control_planes[0]);
        let ran = match way {
            Way::Node => {
                node.run(&Vec::from_iter(["etcd-handoff"].into_iter().chain(line.split(' ')))).await?
            }
            Way::Cluster => self.desk.run(&format!("{line} --cluster {CLUSTER}")).await?,
            Way::Ssh => self.desk.run(&format!("{line} {OVER_SSH}")).await?,
        };
        eprintln!("lab: {} took {:.2?}", ran.command, ran.took);
        match self.timed.iter_mut().find(|(known, _)| *known == label) {
            Some((_, runs)) => runs.push((way, ran.took)),
            None => self.timed.push((label, vec![(way, ran.took)])),
        }
        ran.ok()
    }

    /// Also gives the management cluster its objects.
    async fn prepare(&mut self, runs: usize) -> Result<()> {
        for run in 0..runs {
            self.time("`check`", Way::Node, "check").await?;
            for (label, what) in [("`generate secrets`", "secrets"), ("`generate template`", "template")] {
                let objects = self.time(label, Way::Node, &format!("generate {what} {CLUSTER}")).await?;
                if run == 0 {
                    self.management.kubectl(&["create", "-f", "-"], &objects.stdout).await?.ok()?;
                }
            }
        }
        Ok(())
    }

    async fn in_a_hold(&mut self, way: Way, runs: usize) -> Result<()> {
        for _ in 0..runs {
            self.time("`status`", way, "status").await?;
        }
        self.time("`abort --dry-run`", way, "abort --dry-run").await?;
        self.time("`finish --dry-run`", way, "finish --dry-run").await?;
        self.time("`switch`", way, "switch").await?;
        self.time("`status`, switched", way, "status").await?;
        self.time("`switch --undo`", way, "switch --undo").await.map(drop)
    }

    async fn with_etcd_behind_a_firewall(&mut self, far_away: &Machine, runs: usize) -> Result<()> {
        let rule = "OUTPUT -p tcp --dport 2379 -j DROP";
        far_away.sh(&format!("iptables -I {rule}")).await?;
        for _ in 0..runs {
            let status =
                self.time("`status`, with etcd behind a firewall", Way::Cluster, "status -o json").await?;
            ensure!(status.json()["askedNode"].is_string(), "{status}");
        }
        far_away.sh(&format!("iptables -D {rule}")).await.map(drop)
    }

    async fn idle_gate(&self, far_away: &Machine) -> Result<String> {
        let command = self.desk.command(&format!("open-gate {CLUSTER} --wait"))?;
        let mut gate = Daemon::start(command, &scratch::logs()?.join("open-gate.log"))?;
        sleep(SETTLING).await;
        let used = || anyhow::Ok((processor_time(gate.pid())?, traffic_of(far_away)?));
        let before = used()?;
        sleep(IDLE).await;
        let after = used()?;
        ensure!(gate.is_running(), "see {}", gate.log().display());
        Ok(format!(
            "In {IDLE:?} of a hold, `open-gate --wait` used {:.2}% of a core, opened {} connections and received {} kB.\n",
            percent(after.0 - before.0, IDLE),
            after.1[0] - before.1[0],
            (after.1[1] - before.1[1]) / 1000,
        ))
    }

    fn table(&self) -> Table {
        let mut table = Table::new(&["Command", "On a node", "With `--cluster`", "Over `ssh`"]);
        for (label, runs) in &self.timed {
            let cell = |way| match Vec::from_iter(runs.iter().filter(|run| run.0 == way)).as_slice() {
                [] => String::new(),
                runs => Samples::seconds(runs, |run| run.1).show(2, "s"),
            };
            table.row(label, WAYS.map(cell));
        }
        table
    }
}

/// The connections that a machine has opened, and the bytes that it has received.
fn traffic_of(machine: &Machine) -> Result<[u64; 2]> {
    let counter = |file: &str, name: &str| {
        let text = machine.read(&format!("/proc/1/net/{file}"))?;
        // Each line of names is followed by one of values.
        let lines = Vec::from_iter(text.lines());
        let mut pairs = lines.chunks_exact(2).flat_map(|pair| pair[0].split(' ').zip(pair[1].split(' ')));
        anyhow::Ok(pairs.find(|(known, _)| *known == name).context("no such counter")?.1.parse()?)
    };
    Ok([counter("snmp", "ActiveOpens")?, counter("netstat", "InOctets")?])
}
