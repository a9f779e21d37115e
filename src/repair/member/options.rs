//! What the operator asks of `member replace`.

use std::path::PathBuf;
use std::time::Duration;

use super::plan::checks::ReplaceReason;
use crate::etcd::{CredentialFlags, Endpoint};
use crate::kube::Access;

pub struct Options {
    /// A name or an ID.
    pub member: String,
    /// `None` for the static pod on this node.
    pub stateful_set: Option<SetOptions>,
    pub endpoints: Vec<Endpoint>,
    pub credentials: CredentialFlags,
    /// `None` for no snapshot.
    pub snapshot_dir: Option<PathBuf>,
    /// For any one wait.
    pub timeout: Duration,
    pub skip_checks: Vec<ReplaceReason>,
    pub dry_run: bool,
}

#[derive(Clone)]
pub struct SetOptions {
    pub access: Access,
    pub namespace: String,
    pub name: String,
    pub container: Option<String>,
    /// The claim templates that hold the data, where that cannot be seen.
    pub claims: Vec<String>,
    pub launcher: Option<bool>,
}
