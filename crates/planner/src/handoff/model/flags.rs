//! The flags of a command that another machine may have to act on.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Subject, Waivers};
use crate::etcd::MemberId;

/// The flags of `switch`, `finish` or `postkubeadm`, for whichever machine comes to drive.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FinishFlags {
    pub endpoint_kind: Option<EndpointKind>,
    pub endpoint_timeout_seconds: Option<u64>,
    pub snapshot_directory: Option<PathBuf>,
    #[serde(flatten)]
    pub waived: Waivers,
    pub no_drain_or_pause: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub take_as_legacy: BTreeSet<MemberId>,
    /// The Nodes and Leases that are not to count as vital signs.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub skipped: BTreeSet<Subject>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum EndpointKind {
    /// A load balancer, which can lead to old and new API servers at once
    Balancer,
    /// A virtual IP, which moves here only after the legacy nodes let go of it
    Vip,
}
