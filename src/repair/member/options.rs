//! The flags of `member replace`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clients::etcd::{CredentialFlags, snapshot};
use clients::kube::KubeconfigFlags;
use planner::member::ReplaceReason;

use crate::node::STATE_DIRECTORY;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The member's name, or its ID in hexadecimal
    #[arg(value_name = "NAME|ID", value_parser = NonEmptyStringValueParser::new())]
    pub member: String,
    /// Replace it although it is healthy
    #[arg(long)]
    force: bool,
    /// Other members, separated by commas [default: found from this node, or by port-forward]
    #[arg(long, value_name = "LIST")]
    pub endpoints: Vec<String>,
    /// Where to save the snapshot [default: /var/lib/etcd-handoff; with --statefulset, ~/.local/state/etcd-handoff]
    #[arg(long, value_name = "DIR")]
    snapshot_dir: Option<PathBuf>,
    /// Save no snapshot
    #[arg(long, conflicts_with = "snapshot_dir")]
    no_snapshot: bool,
    /// The longest wait for any one step, such as for the new member to catch up
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Run the checks and print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go on in spite of this refusal; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip_check: Vec<ReplaceReason>,
    /// The StatefulSet in which the member runs [default: it is the static pod on this node]
    #[arg(long, value_name = "NAMESPACE/NAME", help_heading = "StatefulSet")]
    pub statefulset: Option<String>,
    /// etcd's container [default: the one called etcd, or the only one]
    #[arg(long, value_name = "NAME", requires = "statefulset", help_heading = "StatefulSet")]
    pub container: Option<String>,
    /// A volume claim template that holds etcd's data; may be repeated [default: from --data-dir]
    #[arg(long, value_name = "NAME", requires = "statefulset", help_heading = "StatefulSet")]
    pub claim: Vec<String>,
    /// Whether the pod replaces its own member when it finds no data [default: from its command]
    #[arg(long, value_name = "BOOL", requires = "statefulset", help_heading = "StatefulSet", num_args = 0..=1,
          require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new(),
          hide_possible_values = true)]
    pub launcher: Option<bool>,
    #[command(flatten)]
    pub kubeconfig: KubeconfigFlags,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}

impl Options {
    pub fn waived(&self) -> Vec<ReplaceReason> {
        self.skip_check.iter().copied().chain(self.force.then_some(ReplaceReason::MemberHealthy)).collect()
    }

    /// `None` for no snapshot.
    pub fn snapshot_dir(&self) -> Result<Option<PathBuf>> {
        Ok(match &self.snapshot_dir {
            None if self.no_snapshot => None,
            None if self.statefulset.is_some() => Some(snapshot::private_directory()?),
            None => Some(STATE_DIRECTORY.into()),
            // The journal names the snapshot to later runs, from other directories.
            Some(directory) => Some(std::path::absolute(directory)?),
        })
    }
}
