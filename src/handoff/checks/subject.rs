//! What the checks judge.

use std::path::Path;

use crate::etcd::{Endpoint, View};
use crate::handoff::model::group::Group;
use crate::handoff::model::record::{AttemptId, NewNode, Record};
use crate::handoff::model::size::Size;
use crate::kubeadm::init_config::InitConfig;
use crate::version::Version;

/// `check` knows less than `prekubeadm`, and runs fewer checks.
pub struct Subject<'a> {
    pub endpoints: &'a [Endpoint],
    pub view: &'a View,
    pub record: Option<&'a Record>,
    pub group: Option<&'a Group>,
    pub size: Size,
    pub etcd_prefix: &'a str,
    pub pki: &'a Path,
    pub planned: Option<Planned<'a>>,
    pub machine: Option<Machine<'a>>,
}

/// The new cluster's kubeadm config.
pub struct Planned<'a> {
    pub config: &'a InitConfig,
    pub etcd_version: Result<Version, String>,
}

/// The new machine, on which the checks run.
pub struct Machine<'a> {
    pub node: &'a NewNode,
    /// The attempt under way, if this machine has or takes a part in it.
    pub attempt: Option<AttemptId>,
    /// Where a snapshot is still to be saved.
    pub snapshot_directory: Option<&'a Path>,
}
