//! `state.json`, which marks a new machine and keeps its goal across a reboot.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{AttemptId, EndpointKind, Intent, NewNode, PlaceClaim, Waivers};
use crate::etcd::{ClusterId, CredentialFlags, Endpoint, Snapshot};

/// kubeadm applies patches in alphabetical order, and of two equal flags the last wins.
pub const PATCH_FILE: &str = "etcdzz-handoff+json.json";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalState {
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
    #[serde(flatten)]
    pub waived: Waivers,
    pub endpoint_kind: Option<EndpointKind>,
    #[serde(default)]
    pub no_drain_or_pause: bool,
    /// The complete handoff whose record this one replaces.
    pub follows: Option<AttemptId>,
    /// The aborted handoff that this machine was part of before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retries: Option<AttemptId>,
    /// Read it with [`Self::claim`].
    #[serde(rename = "seat", default, skip_serializing_if = "Option::is_none")]
    pub stored_claim: Option<PlaceClaim>,
}

impl LocalState {
    pub fn claim(&self) -> PlaceClaim {
        self.stored_claim.unwrap_or(PlaceClaim::in_format_1(self.attempt))
    }

    pub fn is_one_of_several(&self) -> bool {
        self.claim().wanted.is_several()
    }

    /// Tells this machine's part in a handoff from its next, also in the same handoff.
    pub fn part(&self) -> (AttemptId, PlaceClaim) {
        (self.attempt, self.claim())
    }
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

/// What `kubeadm-config` would say but for our edits, in the fields on which they have side effects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unedited {
    pub dns_disabled: bool,
    pub proxy_disabled: bool,
    /// v1beta3's `apiServer.timeoutForControlPlane`.
    pub timeout: Option<String>,
}

impl KubeadmSetup {
    pub fn patch_file(&self) -> PathBuf {
        Path::new(&self.patch_directory).join(PATCH_FILE)
    }
}
