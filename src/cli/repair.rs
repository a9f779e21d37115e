//! The commands that repair or reshape a cluster around a move.

mod prefix;

use anyhow::Result;
use clap::Subcommand;

use crate::prefix_migrate;
use crate::report::{Outcome, Report};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Work on a prefix of etcd's keys
    #[command(subcommand)]
    Prefix(Prefix),
}

#[derive(Debug, Subcommand)]
pub enum Prefix {
    /// Copy the keys under one prefix to another, verify them, and optionally delete the old ones
    #[command(after_help = "Example:\n  etcd-handoff prefix migrate --backup-file backup.db \\\n    \
                            --old-registry-prefix /registry/ --new-registry-prefix /cluster-a/ \\\n    \
                            --endpoints 10.0.0.2 --ca ca.crt --cert client.crt --key client.key")]
    Migrate(prefix::Flags),
}

impl Command {
    pub async fn run(self, report: &Report) -> Result<Outcome> {
        match self {
            Self::Prefix(Prefix::Migrate(flags)) => prefix_migrate::run(flags.into_options()?, report).await,
        }
    }
}
