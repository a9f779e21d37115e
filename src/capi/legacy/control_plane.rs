//! The control plane on this node.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clients::kubeadm::standard::{self, COMPONENTS};
use clients::kubeadm::{Component, MANIFESTS, PKI, StaticPod, this_node};
use clients::pki::Certificate;
use planner::refusal::Refusal;

use super::address::{self, HolderSetup};
use super::flags::{self, Flag, ThisNode};
use super::{running, volumes};
use crate::capi::Reason;
use crate::capi::api_endpoint::DEFAULT_PORT;
use crate::capi::node_file::NodeFile;
use crate::virtual_ip::keepalived;

const CLIENT_CA: &str = "client-ca-file";

pub struct ControlPlane {
    pub api_server: StaticPod,
    pub controller_manager: StaticPod,
    pub scheduler: StaticPod,
    /// `None` with external etcd.
    pub etcd: Option<StaticPod>,
    /// Warnings about processes whose flags differ from their manifests.
    pub drift: Vec<String>,
}

impl ControlPlane {
    pub fn on_this_node() -> Result<Self> {
        let mut drift = Vec::new();
        let mut required = |component| -> Result<StaticPod> {
            running::manifest(component, &mut drift)?.ok_or_else(|| {
                let observed = format!("{MANIFESTS} has no manifest for {component}");
                Refusal::new(Reason::NotAControlPlane, observed, "run this as root on a legacy control plane")
                    .into()
            })
        };
        Ok(Self {
            api_server: required(Component::KubeApiserver)?,
            controller_manager: required(Component::KubeControllerManager)?,
            scheduler: required(Component::KubeScheduler)?,
            etcd: running::manifest(Component::Etcd, &mut drift)?,
            drift,
        })
    }

    /// The three Kubernetes components, each with its field in a ClusterConfiguration.
    pub fn components(&self) -> impl Iterator<Item = (Component, &'static str, &StaticPod)> {
        let pods = [&self.api_server, &self.controller_manager, &self.scheduler];
        COMPONENTS.into_iter().zip(pods).map(|((component, field), pod)| (component, field, pod))
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.api_server.flag("advertise-address")?.parse().ok()
    }

    pub fn api_port(&self) -> u16 {
        self.api_server.flag("secure-port").and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_PORT)
    }

    pub fn identity(&self) -> ThisNode {
        ThisNode { address: self.address(), name: clients::network::host_name().ok() }
    }

    /// The flags that kubeadm would not set by itself, and that the template must therefore carry.
    pub fn carried_flags(
        &self,
        component: Component,
        pod: &StaticPod,
        warnings: &mut Vec<String>,
    ) -> Vec<Flag> {
        let mut carried = flags::carried(component, &pod.flags(), &self.identity(), warnings);
        if let Some(path) = pod.flag(CLIENT_CA).filter(|_| self.trusts_further_authorities(pod)) {
            carried.push(Flag { name: CLIENT_CA.into(), value: path.into() });
        }
        carried
    }

    /// Whether the client CAs hold more than the cluster's own bundle, which the Secret `NAME-ca` carries.
    fn trusts_further_authorities(&self, pod: &StaticPod) -> bool {
        let bundle = |path: Option<PathBuf>| Certificate::load_bundle(&path?).ok();
        let path = pod.file(CLIENT_CA).filter(|path| !standard::is_made_by_kubeadm(path, PKI.as_ref()));
        let both = bundle(path).zip(bundle(self.controller_manager.file("root-ca-file")));
        both.is_some_and(|(trusted, own)| trusted.iter().any(|authority| !own.contains(authority)))
    }

    /// The files that the carried flags and volumes need.
    pub fn files(&self, warnings: &mut Vec<String>) -> Result<Vec<NodeFile>> {
        let mut files: Vec<NodeFile> = Vec::new();
        for (component, _, pod) in self.components() {
            let carried = self.carried_flags(component, pod, &mut Vec::new());
            files.extend(volumes::files(component, pod, &carried, warnings)?);
        }
        files.sort_by(|one, other| one.path.cmp(&other.path));
        files.dedup_by(|one, other| one.path == other.path);
        Ok(files)
    }

    /// [`Self::files`] and the files of the endpoint's holder, whether or not a template uses them.
    pub fn all_files(&self, warnings: &mut Vec<String>) -> Result<Vec<NodeFile>> {
        let of_holders = self.holder_setups(&mut Vec::new())?.into_iter().flat_map(|it| it.files);
        Ok(self.files(warnings)?.into_iter().chain(of_holders).collect())
    }

    /// What makes a new machine hold the legacy endpoint's address: for kube-vip, and for keepalived.
    pub fn holder_setups(&self, warnings: &mut Vec<String>) -> Result<[HolderSetup; 2]> {
        let endpoint =
            endpoint_of_this_node().filter(|_| keepalived::config_path().is_ok_and(|it| it.exists()));
        let of_keepalived = match &endpoint {
            Some((host, port)) => address::of_keepalived((host, *port), self.api_port(), warnings)?,
            None => HolderSetup::default(),
        };
        Ok([address::of_kube_vip(warnings)?, of_keepalived])
    }
}

/// The name, addresses and port of the server in `admin.conf`, which can be read while the cluster is down.
fn endpoint_of_this_node() -> Option<(Vec<String>, u16)> {
    let (host, port) = this_node::admin_endpoint()?;
    let resolved = std::net::ToSocketAddrs::to_socket_addrs(&(host.as_str(), port)).into_iter().flatten();
    Some((resolved.map(|it| it.ip().to_string()).chain([host.clone()]).collect(), port))
}
