//! The benchmark. Each section prints Markdown and saves it in `target/bench`.

mod abort;
mod commands;
mod dead_machine;
mod filler;
mod four_commands;
mod hooks;
mod large_cluster;
mod manual;
mod plot;
mod recover;
mod repair;
mod size;
mod stalls;
mod switch;
mod table;
mod usage;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
pub use table::{Samples, Table, seconds};

use crate::network::{Lab, isolated};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Section {
    /// Stalls, failed writes, watches and the hooks' time, to three machines, to one, and by hand: one stacked control plane
    Stacked1,
    /// The same with three stacked control planes
    Stacked3,
    /// The same with three external etcd members
    External3,
    /// The time and the stalls of `migrate`, `switch`, `finish` and `decommission`, over ssh
    FourCommands,
    /// Each command of a move: on a node, and with --cluster and over ssh from 100 ms away. In a small cluster
    Commands,
    /// The same with a fifth of --nodes, and the first of --megabytes
    CommandsLarge,
    /// Stalls when a new machine goes silent in a hold, by the balancer's setting
    DeadMachine,
    /// Stalls while a hold is aborted
    Abort,
    /// What clients see of `switch` and its undoing at 3+2, and what a switched handoff costs at rest
    Switch,
    /// A switch that a tied worker makes fail, at the first of --megabytes
    FailedSwitch,
    /// The time and memory of `switch`, with --nodes
    ManyNodes,
    /// `check --template` beside `kubectl get nodes,pods -A`, with --nodes and 30 pods on each
    LargeCluster,
    /// The time at 3+3, with and without a switch before it, at the first of --megabytes
    Tie,
    /// The checks and the proof, with 500,000 keys
    Keys,
    /// The default template's hooks beside `kubeadm init`
    Hooks,
    /// The hooks on a joining machine
    Joiner,
    /// prekubeadm beside `etcdctl snapshot save`, peak memory and a whole handoff, at each of --megabytes
    Size,
    /// A handoff with 90 ms each way between the old and the new member
    Distance,
    /// The time until `recover` has the API back, beside `etcdutl snapshot restore`, at each of --megabytes
    Recover,
    /// prefix migrate beside `etcdctl make-mirror`, and with ten times the keys
    Prefix,
    /// storage migrate beside `kubectl replace`
    Storage,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// What to measure; by default, everything
    sections: Vec<Section>,
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Measure the three layouts, `four-commands`, `hooks`, `abort`, `switch` and `failed-switch` on bare machines, which is quicker, instead of on kind nodes
    #[arg(long)]
    bare: bool,
    /// The sizes of the database in the sections `size` and `recover`
    #[arg(long, value_delimiter = ',', default_value = "100,1000,4000,8000")]
    megabytes: Vec<u64>,
    /// The number of fake Nodes in the sections `many-nodes` and `large-cluster`
    #[arg(long, default_value_t = 5000)]
    nodes: usize,
}

pub fn run(options: &Options) -> Result<()> {
    use crate::cluster::Layout::{External, Stacked};
    let sections = if options.sections.is_empty() { Section::value_variants() } else { &options.sections };
    let (runs, bare) = (options.runs.into(), options.bare);
    let bytes = options.megabytes[0] * usage::MB;
    let mut failed = Vec::new();
    for section in sections {
        let name = &section.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        eprintln!("lab: measuring {name}");
        let measured = match section {
            Section::Stacked1 => stalls::measure(name, Stacked(1), runs, bare),
            Section::Stacked3 => stalls::measure(name, Stacked(3), runs, bare),
            Section::External3 => stalls::measure(name, External(3), runs, bare),
            Section::FourCommands => four_commands::measure(runs, bare),
            Section::Commands => isolated(name, async || commands::measure(0, 0, runs).await),
            Section::CommandsLarge => {
                isolated(name, async || commands::measure(options.nodes / 5, bytes, runs).await)
            }
            Section::DeadMachine => isolated(name, async || dead_machine::measure(runs).await),
            Section::Abort => isolated(name, async || abort::measure(runs, bare).await),
            Section::Switch => isolated(name, async || switch::there_and_back(runs, bare).await),
            Section::FailedSwitch => isolated(name, async || switch::failed(bytes, runs, bare).await),
            Section::ManyNodes => isolated(name, async || switch::many_nodes(options.nodes, runs).await),
            Section::LargeCluster => {
                isolated(name, async || large_cluster::measure(options.nodes, runs).await)
            }
            Section::Tie => switch::tie(bytes, runs),
            Section::Keys => isolated(name, async || hooks::many_keys(runs).await),
            Section::Hooks => isolated(name, async || hooks::beside_kubeadm(bare).await),
            Section::Joiner => isolated(name, hooks::on_a_joiner),
            Section::Size => size::measure(&options.megabytes, runs),
            Section::Distance => hooks::at_a_distance(runs),
            Section::Recover => recover::measure(&options.megabytes, runs),
            Section::Prefix => isolated(name, async || repair::prefix_migrate(runs).await),
            Section::Storage => isolated(name, async || repair::storage_migrate(runs).await),
        };
        match measured {
            Ok(table) => {
                println!("## {name}\n\n{table}");
                fs::write(output(&format!("{name}.md"))?, table)?;
            }
            Err(error) => {
                eprintln!("lab: {name} failed: {error:#}");
                failed.push(name.clone());
            }
        }
    }
    ensure!(failed.is_empty(), "not measured: {}", failed.join(", "));
    Ok(())
}

/// With the words for its machines.
async fn lab(bare: bool) -> Result<(Lab, &'static str)> {
    Ok(if bare { (Lab::bare()?, "bare machines") } else { (Lab::kind().await?, "kind nodes") })
}

pub fn output(file: &str) -> Result<PathBuf> {
    let directory = crate::scratch::repository().join("target/bench");
    fs::create_dir_all(&directory)?;
    Ok(directory.join(file))
}
