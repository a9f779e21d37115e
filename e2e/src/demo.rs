//! One real move, from three stacked control planes to three new hosts: migrate, switch, finish and decommission.

use std::time::Duration;

use anyhow::Result;
use planner::text;

use crate::bench::seconds;
use crate::cluster::{Layout, Legacy, Settings};
use crate::network::Lab;
use crate::process::Ran;
use crate::scenario::FourCommands;
use crate::tools;

const REST: Duration = Duration::from_secs(5);
/// Debian has it, so nothing has to be built with Go.
const ETCD: &str = tools::ETCD_3_5_EARLY;

/// By default, kind nodes where they can start and the host has more than two cores.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Use bare machines: real kubeadm, etcd and API servers, with a stand-in for the kubelet
    #[arg(long, conflicts_with = "kind")]
    bare: bool,
    /// Try kind nodes, also on two cores
    #[arg(long)]
    kind: bool,
}

async fn legacy_on_kind_nodes() -> Result<Legacy> {
    println!("Starting a private Docker engine...");
    create_legacy(&Lab::kind_with(ETCD).await?).await
}

async fn create_legacy(lab: &Lab) -> Result<Legacy> {
    println!("Creating the legacy cluster: three stacked control planes behind haproxy...");
    Legacy::start(lab, Layout::Stacked(3), Settings { etcd: ETCD, ..Settings::default() }).await
}

/// Six control planes on kind nodes overload so few cores, and a first run then takes nine minutes.
fn has_too_few_cores_for_kind() -> bool {
    std::thread::available_parallelism().is_ok_and(|cores| cores.get() <= 2)
}

async fn legacy_on_what_suits(options: &Options) -> Result<Legacy> {
    let explain = |why: &str| println!("The demo uses bare machines, because kind nodes {why}");
    match options {
        Options { bare: true, .. } => {}
        Options { kind: false, .. } if has_too_few_cores_for_kind() => {
            explain("are slow on two cores. To use them all the same, add --kind.");
        }
        _ => match legacy_on_kind_nodes().await {
            Ok(legacy) => return Ok(legacy),
            Err(cause) => explain(&format!("cannot start here: {cause:#}")),
        },
    }
    create_legacy(&Lab::bare()?).await
}

pub async fn run(options: &Options) -> Result<()> {
    let legacy = legacy_on_what_suits(options).await?;
    let before = legacy.member_names(&legacy.etcd[0]).await?;
    println!("Writing through haproxy, while four commands move it to three new hosts over ssh...");
    let show = |ran: &Ran| print!("\n$ {}\n{}", ran.command, ran.stdout);
    let FourCommands { hosts, commands, observed, margins } = FourCommands::run(&legacy, REST, show).await?;

    let failed = [&observed.fresh, &observed.kept].map(|writes| writes.failures().len());
    println!();
    for (label, value) in [
        ("Members before", before.join(", ")),
        ("Members after", legacy.member_names(&hosts[0]).await?.join(", ")),
        ("Voters, as sampled", text::joined(&margins.voters, " ")),
        ("Fewest failures tolerated", margins.fewest_failures_tolerated.to_string()),
        ("Fewest ready API servers", margins.fewest_api_servers.to_string()),
        ("The four commands", text::joined(commands.iter().map(|ran| seconds(ran.took)), ", ")),
        ("Writes acknowledged", observed.acknowledged().to_string()),
        ("Writes lost", observed.lost.len().to_string()),
        ("Writes refused", format!("{} on new connections, {} on a kept one", failed[0], failed[1])),
        ("Relists by the watch", observed.watched.relists.to_string()),
        ("Longest stall at rest", seconds(observed.longest_stall_at_rest())),
        ("Longest stall in the move", seconds(observed.longest_stall_after_rest())),
    ] {
        println!("{label:<30}{value}");
    }
    margins.ensure_never_weaker(&legacy, hosts.len())?;
    observed.ensure_no_outage()
}
