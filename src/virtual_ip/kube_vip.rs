//! kube-vip's static pod, which takes each setting as a variable or as a flag.

use anyhow::Result;
use serde_json::{Value, json};

use super::holder::{Holder, Program};
use crate::kube::{items, name_of};
use crate::kubeadm::{Component, flags, parse_flags, this_node};

/// The variables that name one node, each with its flag and the pod's field that gives every node its own.
const IDENTITIES: [(&str, &str, &str); 3] = [
    ("vip_nodename", "nodeName", "spec.nodeName"),
    ("bgp_routerid", "bgpRouterID", "status.hostIP"),
    ("bgp_sourceip", "sourceIP", "status.hostIP"),
];

pub fn on_this_node() -> Result<Option<Holder>> {
    Ok(this_node::manifest(Component::KubeVip)?.and_then(|pod| holder(&pod.manifest.value)))
}

pub fn holder(pod: &Value) -> Option<Holder> {
    let container = &pod["spec"]["containers"][0];
    let is_kube_vip = name_of(pod) == "kube-vip" || container["image"].as_str()?.contains("/kube-vip");
    let words = items(&container["command"]).iter().chain(items(&container["args"]));
    let given = parse_flags(words.filter_map(Value::as_str));
    let setting = |variable: &str, flag: &str| {
        let entry = items(&container["env"]).iter().find(|entry| entry["name"] == variable);
        let value = entry.map_or(flags::last(&given, flag), |entry| entry["value"].as_str());
        value.filter(|value| !value.is_empty()).map(String::from)
    };
    let addresses = setting("address", "address").or(setting("vip_address", "vip")).unwrap_or_default();
    let identities = IDENTITIES
        .iter()
        .filter_map(|(variable, flag, _)| Some((variable.to_string(), setting(variable, flag)?)));
    is_kube_vip.then(|| Holder {
        program: Program::KubeVip,
        addresses: addresses
            .split(',')
            .filter(|it| !it.is_empty())
            .map(|it| it.trim().to_lowercase())
            .collect(),
        interface: setting("vip_interface", "interface"),
        election: format!(
            "the lease {}",
            setting("vip_leasename", "leaseName").unwrap_or("plndr-cp-lock".into())
        ),
        // A machine fills in a placeholder.
        identities: identities.filter(|(_, value)| !crate::text::has_placeholder(value)).collect(),
    })
}

/// Lets each node fill in its own name and address. Gives the variables that it has changed.
pub fn give_each_node_its_own(pod: &mut Value) -> Vec<&'static str> {
    let literal = holder(pod).map(|holder| holder.identities).unwrap_or_default();
    let mut changed = Vec::new();
    let Some(container) = pod.pointer_mut("/spec/containers/0") else { return changed };
    for (variable, _, field) in IDENTITIES.iter().filter(|(name, ..)| literal.iter().any(|it| it.0 == *name))
    {
        // A variable overrides its flag.
        let others = items(&container["env"]).iter().filter(|entry| entry["name"] != *variable).cloned();
        let own = json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field}}});
        container["env"] = others.chain([own]).collect();
        changed.push(*variable);
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_names_one_node_becomes_each_nodes_own() {
        let mut pod = json!({"metadata": {"name": "kube-vip"}, "spec": {"containers": [{
            "args": ["manager", "--bgpRouterID", "10.0.0.2", "--address=10.0.0.100"],
            "env": [{"name": "vip_nodename", "value": "cp-1"}, {"name": "vip_interface", "value": ""}],
        }]}});
        let before = holder(&pod).unwrap();
        assert_eq!(
            (before.addresses, before.interface, before.identities.len()),
            (vec!["10.0.0.100".into()], None, 2)
        );
        assert_eq!(give_each_node_its_own(&mut pod), ["vip_nodename", "bgp_routerid"]);
        assert_eq!(holder(&pod).unwrap().identities, []);
        assert_eq!(
            pod["spec"]["containers"][0]["env"][1]["valueFrom"]["fieldRef"]["fieldPath"],
            "spec.nodeName"
        );
    }
}
