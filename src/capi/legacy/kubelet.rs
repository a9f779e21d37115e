//! The kubelet's flags. Its configuration file needs no carrying: it is in the cluster, as `kubelet-config`.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::{Value, json};

use super::flags;
use crate::capi::Warnings;
use crate::kubeadm;

const SET_BY_KUBEADM: [&str; 3] =
    ["container-runtime-endpoint", "hostname-override", "pod-infra-container-image"];
const PER_NODE: [&str; 4] = ["node-ip", "node-labels", "provider-id", "register-with-taints"];

/// A `nodeRegistration` for the first machine and for the later ones.
pub fn node_registration(node: Option<IpAddr>, warnings: &mut Warnings) -> Result<Value> {
    let given = kubeadm::flags::of_kubelet()?;
    let socket = kubeadm::flags::last(&given, "container-runtime-endpoint");
    let mut all: Vec<_> = given.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    all.retain(|(name, value)| {
        if PER_NODE.contains(name) && !value.is_empty() {
            warnings.add(format!("kubelet --{name} is not carried over: it describes this node"));
        }
        if name.contains("config") && value.starts_with('/') {
            warnings.add(format!(
                "kubelet --{name} needs {value}; provide it in the machine image or in `files`"
            ));
        }
        !PER_NODE.contains(name) && !SET_BY_KUBEADM.contains(name)
    });
    Ok(json!({
        "criSocket": socket.filter(|socket| !socket.ends_with("/run/containerd/containerd.sock")),
        "kubeletExtraArgs": flags::portable("kubelet", &all, node, warnings),
    }))
}
