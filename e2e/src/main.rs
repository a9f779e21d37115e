//! The lab's commands. `e2e/run` builds and calls them.

use anyhow::{Result, ensure};
use clap::Parser;
use lab::network::isolated;
use lab::tools::{self, cache};

#[derive(Parser)]
#[command(name = "e2e/run", bin_name = "e2e/run")]
enum Command {
    /// Hand a cluster to three new machines, under writes
    Demo(lab::demo::Options),
    /// Measure, and save the tables and plots in target/bench
    Bench(lab::bench::Options),
    /// Run a handoff for each pair of versions
    Versions {
        /// Only the pairs whose name contains this, such as to-1.34.3
        filter: Option<String>,
    },
    /// Remove what killed runs left behind
    Clean {
        /// Remove the tools and images too
        #[arg(long)]
        all: bool,
    },
    /// Install the tools of a bare lab, for a run that cannot download
    #[command(hide = true)]
    Install,
    /// The first process of a bare machine
    #[command(hide = true)]
    MachineInit,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Demo(options) => isolated("demo", async || lab::demo::run(&options).await),
        Command::Bench(options) => lab::bench::run(&options),
        Command::Versions { filter } => lab::versions::run(&filter.unwrap_or_default()),
        Command::Clean { all } => clean(all),
        Command::Install => {
            tools::kubernetes(tools::KUBERNETES).and(tools::etcd(tools::ETCD)).and(tools::etcdctl()).map(drop)
        }
        Command::MachineInit => {
            ensure!(std::process::id() == 1, "this runs only as a machine's first process");
            lab::kubelet::run()
        }
    }
}

fn clean(all: bool) -> Result<()> {
    lab::scratch::sweep();
    isolated("clean", lab::kind::Engine::clean_up_after_a_kill)?;
    for part in ["tools", "apt", "engine"].map(|part| cache::root().join(part)) {
        if all && part.exists() {
            std::fs::remove_dir_all(part)?;
        }
    }
    Ok(())
}
