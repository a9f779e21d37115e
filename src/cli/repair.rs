//! The commands that repair or reshape a cluster around a move.

use anyhow::Result;
use clap::Subcommand;

use crate::node::isolated;
use crate::output::report::{Outcome, Report};
use crate::repair::{member, prefix, recover, storage};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Get a lost quorum back: found a cluster of one member from this host's data, or from a snapshot
    #[command(after_help = "Examples:\n  etcd-handoff recover --dry-run\n  \
                            etcd-handoff recover --lost cp-2 cp-3 --confirm-powered-off\n  \
                            etcd-handoff recover --rejoin")]
    Recover(Box<recover::Options>),
    /// Work on a member of an etcd cluster
    #[command(subcommand)]
    Member(Member),
    /// Work on a prefix of etcd's keys
    #[command(subcommand)]
    Prefix(Prefix),
    /// Work on how Kubernetes objects are stored
    #[command(subcommand)]
    Storage(Storage),
    /// What runs etcd's own programs for `recover`
    #[command(hide = true)]
    Isolated(isolated::Options),
}

#[derive(Debug, Subcommand)]
pub enum Member {
    /// Replace a failed member: the static pod on this node, or a pod of a StatefulSet
    #[command(after_help = "Example:\n  etcd-handoff member replace cp-2\n  \
                            etcd-handoff member replace etcd-1 --statefulset cluster-xyz/etcd")]
    Replace(Box<member::Options>),
}

#[derive(Debug, Subcommand)]
pub enum Prefix {
    /// Copy the keys under one prefix to another, verify them, and optionally delete the old ones
    #[command(after_help = "Example:\n  etcd-handoff prefix migrate --backup-file backup.db \\\n    \
                            --old-registry-prefix /registry/ --new-registry-prefix /cluster-a/ \\\n    \
                            --endpoints 10.0.0.2 --ca ca.crt --cert client.crt --key client.key")]
    Migrate(Box<prefix::Options>),
}

#[derive(Debug, Subcommand)]
pub enum Storage {
    /// Rewrite objects in the current storage version and under the current encryption key
    #[command(after_help = "Example:\n  etcd-handoff storage migrate secrets widgets.example.com")]
    Migrate(Box<storage::Options>),
}

impl Command {
    pub async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Recover(options) => recover::run(&options, report).await,
            Self::Isolated(options) => options.run().map(|()| Outcome::Done),
            Self::Member(Member::Replace(options)) => member::run(&options, report).await,
            Self::Prefix(Prefix::Migrate(options)) => prefix::run(&options, report).await,
            Self::Storage(Storage::Migrate(options)) => storage::run(*options, report).await,
        }
    }
}
