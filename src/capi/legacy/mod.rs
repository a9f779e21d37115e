//! What a legacy control plane has that a default kubeadm node lacks. The manifests count, not
//! `kubeadm-config`, since they are what runs and are often edited by hand.

pub mod etcd;
pub mod flags;
pub mod kubelet;
pub mod volumes;

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde_json::Value;

use super::harmless::file::is_harmless_kube_vip;
use super::node_file::{NodeFile, Privacy};
use super::{Reason, Warnings};
use crate::kube::Resource;
use crate::kubeadm::{Component, MANIFESTS, StaticPod, this_node};
use crate::refusal::Refusal;
use crate::yaml;

pub const KUBE_VIP_PATH: &str = "/etc/kubernetes/manifests/kube-vip.yaml";

pub struct ControlPlane {
    pub api_server: StaticPod,
    pub controller_manager: StaticPod,
    pub scheduler: StaticPod,
    /// `None` with external etcd.
    pub etcd: Option<StaticPod>,
    kube_vip: Option<StaticPod>,
}

impl ControlPlane {
    pub fn on_this_node() -> Result<Self> {
        let required = |component| -> Result<StaticPod> {
            this_node::manifest(component)?.ok_or_else(|| {
                let observed = format!("{MANIFESTS} has no manifest for {component}");
                Refusal::new(Reason::NotAControlPlane, observed, "run this as root on a legacy control plane")
                    .into()
            })
        };
        Ok(Self {
            api_server: required(Component::KubeApiserver)?,
            controller_manager: required(Component::KubeControllerManager)?,
            scheduler: required(Component::KubeScheduler)?,
            etcd: this_node::manifest(Component::Etcd)?,
            kube_vip: this_node::manifest(Component::KubeVip)?,
        })
    }

    /// The three Kubernetes components, each with its field in a ClusterConfiguration.
    pub fn components(&self) -> [(Component, &'static str, &StaticPod); 3] {
        [
            (Component::KubeApiserver, "apiServer", &self.api_server),
            (Component::KubeControllerManager, "controllerManager", &self.controller_manager),
            (Component::KubeScheduler, "scheduler", &self.scheduler),
        ]
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.api_server.flag("advertise-address")?.parse().ok()
    }

    /// The ClusterConfiguration in `kubeadm-config`, from this node's own API server.
    pub async fn cluster_configuration(&self) -> Result<Value> {
        let client = this_node::admin_client(this_node::api_server_url(&self.api_server)?)?;
        let address = Resource::new("v1", "configmaps").within("kube-system").named("kubeadm-config");
        let config_map =
            client.get(&address).await.context("cannot read kubeadm-config from this node's API server")?;
        let text =
            config_map.as_ref().and_then(|config_map| config_map["data"]["ClusterConfiguration"].as_str());
        let text = text.context(
            "kube-system/kubeadm-config is missing; run `kubeadm init phase upload-config kubeadm`",
        )?;
        Ok(yaml::parse_mapping(text.as_bytes()).context("cannot parse kube-system/kubeadm-config")?.value)
    }

    /// The files that the carried flags and volumes need, and kube-vip's manifest.
    pub fn files(&self, warnings: &mut Warnings) -> Result<Vec<NodeFile>> {
        let mut files: Vec<NodeFile> = Vec::new();
        for (component, _, pod) in self.components() {
            let carried = flags::carried(component, pod, self.address(), &mut Warnings::default());
            files.extend(volumes::files(component, pod, &carried, warnings)?);
        }
        files.extend(self.kube_vip.as_ref().map(kube_vip_file));
        files.sort_by(|one, other| one.path.cmp(&other.path));
        files.dedup_by(|one, other| one.path == other.path);
        Ok(files)
    }

    /// Names the static pods that no new machine will have.
    pub fn warn_of_other_pods(&self, warnings: &mut Warnings) -> Result<()> {
        let known = [Some(&self.api_server), Some(&self.controller_manager), Some(&self.scheduler)];
        let known: Vec<_> =
            known.into_iter().chain([self.etcd.as_ref(), self.kube_vip.as_ref()]).flatten().collect();
        for path in crate::files::entries(MANIFESTS.as_ref())? {
            let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            if !hidden && known.iter().all(|pod| pod.path != path) {
                let path = path.display();
                warnings.add(format!(
                    "the static pod {path} is not carried over; add it to `files` if it is needed"
                ));
            }
        }
        Ok(())
    }
}

fn kube_vip_file(pod: &StaticPod) -> NodeFile {
    // Only the node that ran `kubeadm init` has super-admin.conf.
    let manifest = pod.manifest.text().replace("/super-admin.conf", "/admin.conf");
    let privacy = Privacy::private_unless(is_harmless_kube_vip(&pod.manifest));
    NodeFile { privacy, mode: 0o600, ..NodeFile::public(KUBE_VIP_PATH, manifest) }
}
