//! Whether an add-on would be the second of its kind in a cluster.
//!
//! Nothing in a manifest states its purpose, so that is read from the names of workloads, images and charts.

use std::fmt;

use k8s_openapi::api::core::v1::PodSpec;

use crate::gate::Workload;

const NETWORK_PLUGINS: &str =
    "antrea aws-node calico canal cilium cni flannel kindnet kindnetd kube-router ovn tigera weave-net";
/// These are named like a network plugin or a cloud controller, and work beside one.
const LOOKALIKES: &str = "istio kube-vip kuma linkerd multus sriov tetragon whereabouts";
const CLOUD_CONTROLLERS: &str = "ccm cloud-controller cloud-provider cpi";
const STORAGE_DRIVERS: &str =
    "azuredisk azurefile cephfs cinder ebs efs hcloud manila nfs nutanix proxmox rbd smb vsphere";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    NetworkPlugin,
    CloudController,
    /// Several drivers can work side by side, so this names one.
    StorageDriver(&'static str),
}

/// A workload that runs, or a part of an add-on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Component {
    /// `None` for a chart, and for manifests that are not at hand or have no workload.
    pub workload: Option<Workload>,
    pub purpose: Option<Purpose>,
}

impl Purpose {
    pub fn of<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let words = names.into_iter().flat_map(|name| name.split(|c: char| !c.is_ascii_alphanumeric()));
        let text = format!("-{}-", Vec::from_iter(words).join("-")).to_lowercase();
        let find = |phrases: &'static str| phrases.split(' ').find(|it| text.contains(&format!("-{it}-")));
        // The order matters: Calico has a CSI driver, and some drivers' images are in a cloud provider's repository.
        match () {
            () if find(LOOKALIKES).is_some() => None,
            () if find(NETWORK_PLUGINS).is_some() => Some(Self::NetworkPlugin),
            () if find("csi").is_some() => find(STORAGE_DRIVERS).map(Self::StorageDriver),
            () => find(CLOUD_CONTROLLERS).map(|_| Self::CloudController),
        }
    }
}

impl Component {
    pub fn of(workload: &Workload, pods: &PodSpec) -> Self {
        let paths = Vec::from_iter(pods.containers.iter().filter_map(|it| it.image.as_deref()).map(path_of));
        Self {
            purpose: Purpose::of(paths.into_iter().chain([&*workload.name])),
            workload: Some(workload.clone()),
        }
    }

    /// For manifests that cannot be parsed.
    pub fn of_image(image: &str) -> Self {
        Self::named(&[path_of(image)])
    }

    /// The first of `names` that tells a purpose counts.
    pub fn named(names: &[&str]) -> Self {
        Self { workload: None, purpose: names.iter().find_map(|name| Purpose::of([*name])) }
    }

    /// Completes "would install ...", if the cluster has such a component already.
    pub fn doubles(&self, running: &[Self]) -> Option<String> {
        let is_alike = |other: &&Self| self.purpose.is_some() && self.purpose == other.purpose;
        match (self.purpose, running.iter().find(is_alike).and_then(|it| it.workload.as_ref())) {
            (Some(purpose), Some(other)) => Some(format!("a second {purpose}, beside {other}")),
            // Pods run, so there is a network plugin, even if it is not known here or was installed on the hosts.
            (Some(purpose @ Purpose::NetworkPlugin), None) => Some(format!("a second {purpose}")),
            _ => {
                let same =
                    self.workload.as_ref().filter(|_| running.iter().any(|it| it.workload == self.workload));
                same.map(|workload| format!("{workload}, which runs already"))
            }
        }
    }
}

/// A mirror's host and a tag say nothing about the program.
fn path_of(image: &str) -> &str {
    let path = image.split_once('/').map_or(image, |(_, path)| path);
    path.split([':', '@']).next().unwrap_or(path)
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NetworkPlugin => f.write_str("network plugin"),
            Self::CloudController => f.write_str("cloud controller"),
            Self::StorageDriver(name) => write!(f, "{name} storage driver"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Purpose::*;
    use super::*;

    fn component(name: &str, image: &str) -> Component {
        let pods = serde_json::from_value(serde_json::json!({"containers": [{"image": image}]})).unwrap();
        Component::of(&Workload { kind: "DaemonSet".into(), namespace: "a".into(), name: name.into() }, &pods)
    }

    #[test]
    fn a_purpose_shows_in_the_name_or_the_image() {
        for (name, image, purpose) in [
            ("node", "quay.io/calico/node:v3", Some(NetworkPlugin)),
            ("csi-node-driver", "quay.io/calico/csi:v3", Some(NetworkPlugin)),
            ("kube-flannel-ds", "mirror.example/a:1", Some(NetworkPlugin)),
            ("kube-multus-ds", "ghcr.io/k8snetworkplumbingwg/multus-cni:v4", None),
            ("manager", "registry.k8s.io/provider-aws/cloud-controller-manager:v1", Some(CloudController)),
            ("addresses", "ghcr.io/kube-vip/kube-vip-cloud-provider:v0", None),
            ("vsphere-cpi", "mirror.example/a:1", Some(CloudController)),
            ("driver", "gcr.io/cloud-provider-vsphere/csi/release/driver:v3", Some(StorageDriver("vsphere"))),
            ("ebs-csi-node", "mirror.example/a:1", Some(StorageDriver("ebs"))),
            ("web", "calico.example/canalside:cni", None),
        ] {
            assert_eq!(component(name, image).purpose, purpose, "{name}");
        }
    }

    #[test]
    fn only_what_the_cluster_has_is_a_double() {
        let running = [component("ebs-csi-node", ""), component("metrics", "")];
        let doubles = |name: &str| component(name, "").doubles(&running);
        assert_eq!(doubles("cilium").unwrap(), "a second network plugin");
        assert_eq!(doubles("metrics").unwrap(), "the DaemonSet a/metrics, which runs already");
        assert_eq!([doubles("aws-ccm"), doubles("efs-csi-node"), doubles("web")], [None, None, None]);
        assert_eq!(
            Component::named(&["storage", "aws-ebs-csi-driver"]).doubles(&running).unwrap(),
            "a second ebs storage driver, beside the DaemonSet a/ebs-csi-node"
        );
        assert!(
            Component::named(&["aws-ccm"]).doubles(&[component("cloud-controller-manager", "")]).is_some()
        );
        assert_eq!(Component::named(&["other"]).doubles(&running), None);
    }
}
