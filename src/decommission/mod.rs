//! `decommission`: proves that nothing needs the legacy hosts, and switches them off. `--wipe` comes later.
//!
//! `planner::decommission` decides. `nodes` is the cluster's part, and `host` each host's. `remote` runs both from the
//! workstation, and `here` runs a host's part alone.

mod here;
pub mod host;
pub mod nodes;
mod remote;
mod wipe;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clients::kube::KubeconfigFlags;

use crate::capi::{ClusterName, parse_namespace};
use crate::output::consent::ConsentFlags;
use crate::output::report::{Outcome, Report};
use crate::ssh::SshFlags;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("named").args(["name", "cluster"]))]
#[command(group = clap::ArgGroup::new("remote").args(["name", "cluster", "legacy"]).multiple(true))]
pub struct Options {
    /// The Cluster's name. Without it or --legacy, this does the part of the legacy host on which it runs
    name: Option<ClusterName>,
    /// The same as NAME
    #[arg(long, value_name = "NAME")]
    cluster: Option<ClusterName>,
    /// The Cluster's namespace [default: the context's]
    #[arg(short, long, value_parser = parse_namespace, requires = "named")]
    namespace: Option<String>,
    /// On hosts that an earlier run has switched off: delete the keys, etcd's data and the snapshots
    #[arg(long)]
    wipe: bool,
    /// Leave out this legacy host and its Node, since it is gone or stays on; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "remote")]
    skip_host: Vec<String>,
    /// Go on despite this refusal; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip_check: Vec<Waiver>,
    /// Where to put the snapshot, which holds every Secret [default: ~/.local/state/etcd-handoff]
    #[arg(long, value_name = "DIR", requires = "remote")]
    snapshot_dir: Option<PathBuf>,
    /// How long each Node's drain may take
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    consent: ConsentFlags,
    #[command(flatten)]
    ssh: SshFlags,
    #[command(flatten)]
    kubeconfig: KubeconfigFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Waiver {
    /// Switch a host off although it has the endpoint's address, or clients
    HostNeeded,
    /// Drain a Node although a pod can run nowhere else, or loses its data
    StrandedPod,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    match options.name.as_ref().or(options.cluster.as_ref()) {
        Some(name) => remote::under_cluster_api(name, options, report).await,
        None if options.ssh.legacy.is_empty() => here::run(options, report).await,
        None => remote::on_own_hosts(options, report).await,
    }
}
