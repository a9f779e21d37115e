//! Turns etcd's manifest, process and data on this node into what the planner needs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Node, manifest};
use crate::etcd::Cluster;
use crate::kubeadm::{Component, MANIFESTS, StaticPod, data_directory, flags};
use crate::process::Process;
use crate::repair::member::plan::observation::NodeState;

impl Node {
    pub async fn observe(&self, cluster: &mut Cluster) -> Result<NodeState> {
        let in_service = StaticPod::find(Path::new(MANIFESTS), Component::Etcd)?;
        let written_for = in_service.as_ref().and_then(manifest::written_for);
        let answers = if written_for.is_some() { cluster.ask(&self.local).await } else { Vec::new() };
        let mut has_data = false;
        for directory in &self.data_directories {
            has_data |= !data_directory::contents(directory)?.is_empty();
        }
        Ok(NodeState {
            in_service: in_service.is_some(),
            written_for,
            initial_cluster: in_service
                .as_ref()
                .and_then(|pod| pod.flag("initial-cluster"))
                .unwrap_or_default()
                .into(),
            is_running: self.is_running(),
            answers_as: answers.into_iter().flatten().next().map(|status| status.member),
            has_data,
        })
    }

    /// By its process, since the data may have been deleted under it, and by the lock on its
    /// database, since a container may hide the process from us.
    fn is_running(&self) -> bool {
        let is_locked = |directory: &PathBuf| {
            let database = File::open(directory.join("member/snap/db"));
            database.is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
        };
        Process::all_named("etcd").any(|process| self.is_named_by(&process))
            || self.data_directories.iter().any(is_locked)
    }

    fn is_named_by(&self, process: &Process) -> bool {
        let given = flags::parse_flags(process.words.iter().map(String::as_str));
        flags::last(&given, "name") == Some(&self.seat.name)
    }
}
