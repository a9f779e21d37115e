//! The control plane on this node.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::kubeadm::standard::COMPONENTS;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, flags, this_node};
use planner::refusal::Refusal;
use planner::version::Version;

use super::address::{self, HolderSetup};
use super::etcd::split_image;
use super::running;
use crate::capi::Reason;
use crate::capi::api_endpoint::DEFAULT_PORT;
use crate::comparison::identity::Identity;
use crate::comparison::manifest::certificates_of;
use crate::virtual_ip::keepalived;

/// A file that Cluster API puts on every control plane, from the Secrets.
#[derive(Debug, Clone, Copy, strum::Display)]
pub enum SharedFile {
    #[strum(to_string = "ca.crt")]
    Ca,
    #[strum(to_string = "front-proxy-ca.crt")]
    FrontProxyCa,
    #[strum(to_string = "sa.key")]
    SigningKey,
}

pub struct ControlPlane {
    pub api_server: StaticPod,
    pub controller_manager: StaticPod,
    pub scheduler: StaticPod,
    /// `None` with external etcd.
    pub etcd: Option<StaticPod>,
    /// The Node's name.
    name: Option<String>,
    /// Warnings about processes whose flags differ from their manifests, and about copies of manifests.
    pub drift: Vec<String>,
}

impl ControlPlane {
    pub fn on_this_node() -> Result<Self> {
        let mut drift = running::copies()?;
        let name = flags::last(&flags::of_kubelet()?, "hostname-override").map(str::to_lowercase);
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
            name: name.or_else(|| clients::network::host_name().ok()),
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

    /// Those three, and a stacked etcd.
    pub fn pods(&self) -> impl Iterator<Item = (Component, &StaticPod)> {
        let etcd = self.etcd.iter().map(|pod| (Component::Etcd, pod));
        self.components().map(|(component, _, pod)| (component, pod)).chain(etcd)
    }

    pub fn identity(&self) -> Identity {
        Identity { address: self.address(), name: self.name.clone() }
    }

    /// The API server's, if its image's tag tells.
    pub fn version(&self) -> Option<Version> {
        Version::exact(split_image(self.api_server.image()).1?)
    }

    /// The file that becomes `name` in a new machine's `pki` directory. That is this node's file of that name, if a
    /// pod uses it, so that kubeadm's flags keep their meaning. Otherwise it is the file of the main flag for it.
    pub fn shared_file(&self, name: SharedFile) -> PathBuf {
        let (pod, flag) = match name {
            SharedFile::Ca => (&self.controller_manager, "root-ca-file"),
            SharedFile::FrontProxyCa => (&self.api_server, "requestheader-client-ca-file"),
            SharedFile::SigningKey => (&self.api_server, "service-account-signing-key-file"),
        };
        let usual = certificates_of(pod).join(name.to_string());
        let users = self.pods().map(|(_, pod)| pod);
        let mut users = users.filter(|pod| pod.flags().iter().any(|(_, value)| usual == Path::new(value)));
        let of_a_user = users.next().map(|pod| pod.host_path(&usual.to_string_lossy()));
        of_a_user.or(pod.file(flag)).unwrap_or(usual)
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
