//! The input of the checks.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use clients::etcd::{Endpoint, View};
use clients::kubeadm::cluster_config::extra_args;
use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::standard::{self, Networks};
use clients::kubeadm::{Component, StaticPod};
use clients::network;
use planner::handoff::model::group::UNSHARE;
use planner::handoff::model::{AttemptId, NewNode, Phase, Record, Size};
use planner::version::Version;

use super::config::joiner_etcd_version;
use super::disk::NewDisk;
use crate::capi::legacy::ControlPlane;
use crate::comparison::NewPods;

/// What the checks examine. `check` can fill in less than `prekubeadm`, and so runs fewer checks.
pub struct Subject<'a> {
    pub endpoints: &'a [Endpoint],
    pub view: &'a View,
    pub record: Option<&'a Record>,
    /// `None` for a hook without `--members`.
    pub members: Option<Size>,
    pub etcd_prefix: &'a str,
    pub pki: &'a Path,
    pub planned: Option<&'a Planned<'a>>,
    /// The legacy control plane, if the checks run on one.
    pub node: Option<&'a ControlPlane>,
    pub machine: Option<Machine<'a>>,
}

/// The new cluster's kubeadm config.
pub struct Planned<'a> {
    pub config: &'a InitConfig,
    pub etcd_version: Result<Version, String>,
    pub disk: NewDisk,
    /// Its static pods, or why kubeadm did not write them.
    pub pods: Result<NewPods, String>,
}

impl<'a> Planned<'a> {
    pub async fn of(config: &'a InitConfig, disk: NewDisk) -> Self {
        let here = matches!(disk, NewDisk::Here).then(network::default_route_address).flatten();
        let is_ipv6 =
            Networks::of(config.cluster()).services.split(',').next().is_some_and(|it| it.contains(':'));
        let unused = NewPods::unused_address(is_ipv6.then_some(Ipv6Addr::UNSPECIFIED.into()));
        let pods = NewPods::render(config, &disk, config.advertise_address().or(here).unwrap_or(unused));
        let (pods, etcd_version) = futures::join!(pods, joiner_etcd_version(config));
        Self { config, etcd_version, disk, pods: pods.map_err(|error| format!("{error:#}")) }
    }

    fn api_server(&self) -> Option<&StaticPod> {
        self.pods.as_ref().ok()?.of(Component::KubeApiserver)
    }

    /// Each value of a flag of the new API server, with those that a patch gives if kubeadm has written the pod.
    pub fn api_server_values(&self, flag: &str) -> Vec<&str> {
        let all = self
            .api_server()
            .map_or_else(|| extra_args(&self.config.cluster()["apiServer"]), StaticPod::flags);
        all.into_iter().filter(|(name, _)| *name == flag).map(|(_, value)| value).collect()
    }

    /// The value that counts.
    pub fn api_server_flag(&self, flag: &str) -> Option<&str> {
        self.api_server_values(flag).pop()
    }

    /// Where on the machine the file lies that a flag names. `None` if no volume holds it.
    pub fn api_server_path(&self, flag: &str) -> Option<PathBuf> {
        let path = self.api_server_flag(flag)?;
        let by_the_config = || standard::host_path(self.config.cluster(), Component::KubeApiserver, path);
        self.api_server().and_then(|pod| pod.mounted(path.as_ref())).or_else(by_the_config)
    }

    pub fn api_server_file(&self, flag: &str) -> Option<(PathBuf, Vec<u8>)> {
        let path = self.api_server_path(flag)?;
        self.disk.read(&path).map(|content| (path, content))
    }
}

/// The new machine, on which the checks run.
pub struct Machine<'a> {
    pub node: &'a NewNode,
    /// The attempt under way, if this machine is part of it or is joining it.
    pub attempt: Option<AttemptId>,
    /// Where the snapshot will be saved. `None` if none is needed.
    pub snapshot_directory: Option<&'a Path>,
}

impl Subject<'_> {
    pub fn is_under_way(&self) -> bool {
        self.record.is_some_and(|record| record.phase != Phase::Complete)
    }

    /// How many machines the cluster must still find room for. Within a handoff, each asks for itself.
    pub fn machines_to_come(&self) -> usize {
        self.members.filter(|_| !self.is_under_way()).map_or(1, Size::count)
    }

    /// The fix for a clash with the member or Node of this name. If that belongs to the same handoff,
    /// the `usual` advice to remove it would be wrong.
    pub fn fix_for_a_clash(&self, name: &str, usual: &'static str) -> &'static str {
        let is_joining = self.machine.as_ref().is_some_and(|machine| machine.attempt.is_some());
        let mut places = self.record.iter().flat_map(|record| &record.group.places);
        if is_joining && places.any(|place| place.node.name == name) { UNSHARE } else { usual }
    }
}
