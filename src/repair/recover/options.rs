//! The flags of `recover`.

use std::path::PathBuf;
use std::time::Duration;

use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser;
use clients::etcd::CredentialFlags;
use planner::recover::RecoverReason;

const OTHER_HOSTS: &str = "On the other hosts";

#[derive(Debug, clap::Args)]
#[command(group = ArgGroup::new("other_host").conflicts_with_all(["lost", "from_snapshot", "confirm_powered_off"]))]
pub struct Options {
    /// Every other voter, by its name or its ID in hexadecimal
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    pub lost: Vec<String>,
    /// Found the cluster from this snapshot, and not from this member's data
    #[arg(long, value_name = "FILE")]
    pub from_snapshot: Option<PathBuf>,
    /// Each lost member is powered off, or stopped by --stop. Needed if they could form a quorum
    #[arg(long)]
    pub confirm_powered_off: bool,
    /// The systemd unit that runs etcd [default: the static pod, or else etcd.service]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub unit: Option<String>,
    /// The longest wait for any one step, such as for etcd to start
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Show each member's last index, what would be lost and the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go on in spite of this refusal; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub skip_check: Vec<RecoverReason>,
    /// Before a recovery elsewhere: stop this host's etcd and API server, also through a reboot
    #[arg(long, group = "other_host", help_heading = OTHER_HOSTS)]
    pub stop: bool,
    /// Start them again on their old data, unless another host has been recovered
    #[arg(long, group = "other_host", help_heading = OTHER_HOSTS)]
    pub undo: bool,
    /// After a recovery elsewhere: join that cluster, and put this control plane back into service
    #[arg(long, group = "other_host", help_heading = OTHER_HOSTS)]
    pub rejoin: bool,
    /// Members of that cluster, separated by commas [default: those that this host knew]
    #[arg(long, value_name = "LIST", requires = "rejoin", help_heading = OTHER_HOSTS)]
    pub endpoints: Vec<String>,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}
