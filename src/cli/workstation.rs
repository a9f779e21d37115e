//! The commands that reach a cluster's hosts from the workstation.

use anyhow::Result;
use clap::Subcommand;

use crate::output::report::{Outcome, Report};
use crate::{decommission, endpoint, migrate};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// On your workstation: plan a move, ask, and take it to the hold
    #[command(
        after_help = "Examples:\n  etcd-handoff migrate prod --legacy root@legacy-1 --from provider.yaml\n  etcd-handoff migrate prod --legacy root@legacy-1 --to root@new-1,root@new-2,root@new-3"
    )]
    Migrate(Box<migrate::Options>),
    /// On your workstation: prove that nothing needs the legacy hosts, and switch them off
    #[command(
        after_help = "Examples:\n  etcd-handoff decommission prod\n  etcd-handoff decommission --legacy root@legacy-1\n  etcd-handoff decommission prod --wipe"
    )]
    Decommission(decommission::Options),
    /// On your workstation: give a cluster a shared endpoint
    #[command(subcommand)]
    Endpoint(Endpoint),
}

#[derive(Debug, Subcommand)]
pub enum Endpoint {
    /// Point the kubelets, kube-proxy and the network plugin at a load balancer or virtual IP
    #[command(
        after_help = "Examples:\n  etcd-handoff endpoint set api.example.com:6443 --legacy root@legacy-1\n  etcd-handoff endpoint set --undo --legacy root@legacy-1"
    )]
    Set(endpoint::Options),
}

impl Command {
    pub async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Migrate(options) => migrate::run(&options, report).await,
            Self::Decommission(options) => decommission::run(&options, report).await,
            Self::Endpoint(Endpoint::Set(options)) => endpoint::run(&options, report).await,
        }
    }
}
