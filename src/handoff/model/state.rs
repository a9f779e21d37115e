//! `state.json`, which marks a new machine and keeps its goal across a reboot.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::group::Seat;
use super::observation::{EndpointKind, Intent};
use super::reason::{Check, ClusterCheck};
use super::record::{AttemptId, NewNode};
use super::unedited::Unedited;
use crate::etcd::snapshot::Snapshot;
use crate::etcd::{ClusterId, CredentialFlags, Endpoint};

pub const FORMAT: u32 = 1;
/// kubeadm applies patches in alphabetical order, and of two equal flags the last wins.
pub const PATCH_FILE: &str = "etcdzz-handoff+json.json";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub format: u32,
    pub attempt: AttemptId,
    pub intent: Intent,
    pub was_recorded: bool,
    pub abort_reason: Option<String>,
    pub cluster_id: ClusterId,
    pub node: NewNode,
    pub endpoints: Vec<Endpoint>,
    pub credentials: CredentialFlags,
    pub kubeadm: KubeadmSetup,
    /// `None` with `--no-snapshot`.
    pub snapshot_directory: Option<PathBuf>,
    pub snapshot: Option<Snapshot>,
    pub learner_timeout_seconds: u64,
    pub database_bytes: u64,
    pub waived: BTreeSet<Check>,
    pub endpoint_kind: Option<EndpointKind>,
}

/// What the kubeadm config said, for runs that come after it is gone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeadmSetup {
    pub config: PathBuf,
    pub pki: PathBuf,
    pub etcd_data: PathBuf,
    pub patch_directory: String,
    pub marks_control_plane: bool,
    pub unedited: Unedited,
}

/// All of `state.json`. An older release ignores what stands beside [`State`], and may drop it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Memory {
    #[serde(flatten)]
    pub state: State,
    #[serde(default)]
    pub also_waived: BTreeSet<ClusterCheck>,
    #[serde(default)]
    pub no_drain_or_pause: bool,
    /// The complete handoff whose record this one replaces.
    pub follows: Option<AttemptId>,
    /// The aborted handoff that this machine was part of before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retries: Option<AttemptId>,
    /// `None` in a handoff to one machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seat: Option<Seat>,
}

impl Memory {
    /// Tells this machine's part in a handoff from its next, also in the same handoff.
    pub fn part(&self) -> (AttemptId, Option<Seat>) {
        (self.state.attempt, self.seat)
    }
}

impl KubeadmSetup {
    pub fn patch_file(&self) -> PathBuf {
        Path::new(&self.patch_directory).join(PATCH_FILE)
    }
}
