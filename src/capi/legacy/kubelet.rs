//! The kubelet's flags. Its configuration file needs no carrying: it is in the cluster, as `kubelet-config`.

use clients::kubeadm::flags::{Flags, last};
use serde_json::{Value, json};

use super::flags::{self, ThisNode};
use crate::capi::allowlist::setting::KUBELET_PER_NODE;

pub const SET_BY_KUBEADM: [&str; 6] = [
    "bootstrap-kubeconfig",
    "config",
    "container-runtime-endpoint",
    "hostname-override",
    "kubeconfig",
    "pod-infra-container-image",
];

/// A `nodeRegistration` for the first machine and for the later ones.
pub fn node_registration(given: &Flags, node: &ThisNode, warnings: &mut Vec<String>) -> Value {
    let socket = last(given, "container-runtime-endpoint");
    let mut all: Vec<_> = given.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    all.retain(|(name, _)| !KUBELET_PER_NODE.contains(name) && !SET_BY_KUBEADM.contains(name));
    for (name, path) in all.iter().filter(|(name, value)| name.contains("config") && value.starts_with('/')) {
        warnings
            .push(format!("kubelet --{name} needs {path}; provide it in the machine image or in `files`"));
    }
    json!({
        "criSocket": socket.filter(|socket| !socket.ends_with("/run/containerd/containerd.sock")),
        "kubeletExtraArgs": flags::portable("kubelet", &all, node, warnings),
    })
}
