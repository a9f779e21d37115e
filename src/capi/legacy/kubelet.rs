//! The kubelet's flags. Its configuration file needs no carrying: it is in the cluster, as `kubelet-config`.

use clients::kubeadm::flags::{Flags, last};
use serde_json::{Value, json};

use super::flags::{Flag, obstacle};
use crate::capi::allowlist::setting::{KUBELET_PER_NODE, Setting};
use crate::comparison::identity::Identity;
use crate::comparison::manifest::flags_by_name;
use crate::comparison::settings::NAMES_THIS_NODE;

pub const SET_BY_KUBEADM: [&str; 6] = [
    "bootstrap-kubeconfig",
    "config",
    "container-runtime-endpoint",
    "hostname-override",
    "kubeconfig",
    "pod-infra-container-image",
];

/// A `nodeRegistration` for the first machine and for the later ones.
pub fn node_registration(given: &Flags, node: &Identity, warnings: &mut Vec<String>) -> Value {
    let socket = last(given, "container-runtime-endpoint");
    let all = given.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all = flags_by_name(all.filter(|(name, _)| !SET_BY_KUBEADM.contains(name)));
    let mut carried = Vec::new();
    for (name, value) in all.into_iter().filter_map(|(name, mut values)| Some((name, values.pop()?))) {
        if name.contains("config") && value.starts_with('/') {
            warnings.push(format!(
                "kubelet --{name} needs {value}; provide it in the machine image or in `files`"
            ));
        }
        carried.extend(why_it_stays(&name, &value, node).is_none().then_some(Flag { name, value }));
    }
    json!({
        "criSocket": socket.filter(|socket| !socket.ends_with("/run/containerd/containerd.sock")),
        "kubeletExtraArgs": carried,
    })
}

/// Why a template does not carry a flag. No kubeadm patch can give the kubelet one.
pub fn why_it_stays(name: &str, value: &str, node: &Identity) -> Option<&'static str> {
    match KUBELET_PER_NODE.contains(&name) {
        true => Some("it describes this node"),
        false => obstacle(Setting::Flag, name, value).or(node.is_in(value).then_some(NAMES_THIS_NODE)),
    }
}
