//! kube-vip's static pod, which takes each setting as a variable or as a flag.

use anyhow::Result;
use clients::kube::items;
use clients::kubeadm::{Component, PodFields, flags, this_node};
use serde_json::{Value, json};

use super::{Holder, Program};

/// The variables whose value is specific to a node, each with its flag and the pod field that can replace it.
const PER_NODE_SETTINGS: [(&str, &str, &str); 3] = [
    ("vip_nodename", "nodeName", "spec.nodeName"),
    ("bgp_routerid", "bgpRouterID", "status.hostIP"),
    ("bgp_sourceip", "sourceIP", "status.hostIP"),
];

pub fn on_this_node() -> Result<Option<Holder>> {
    Ok(this_node::manifest(Component::KubeVip)?.and_then(|pod| holder(&pod.fields)))
}

pub fn holder(pod: &PodFields) -> Option<Holder> {
    let is_kube_vip = pod.name() == "kube-vip" || pod.image().contains("/kube-vip");
    let given = pod.flags();
    let setting = |variable: &str, flag: &str| {
        let entry = pod.variables().iter().find(|entry| entry.name == variable);
        let value = entry.map_or(flags::last(&given, flag), |entry| entry.value.as_deref());
        value.filter(|value| !value.is_empty()).map(String::from)
    };
    let addresses = setting("address", "address").or(setting("vip_address", "vip")).unwrap_or_default();
    let identities = PER_NODE_SETTINGS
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
        // A placeholder gets its value on each machine.
        identities: identities.filter(|(_, value)| !planner::text::has_placeholder(value)).collect(),
    })
}

/// Replaces a node's own name and address with references to the pod's fields. Returns the changed variables.
pub fn refer_to_pod_fields(pod: &mut Value) -> Vec<&'static str> {
    let holder = PodFields::read(pod).ok().as_ref().and_then(holder);
    let literal = holder.map(|holder| holder.identities).unwrap_or_default();
    let mut changed = Vec::new();
    let Some(container) = pod.pointer_mut("/spec/containers/0") else { return changed };
    for (variable, _, field) in
        PER_NODE_SETTINGS.iter().filter(|(name, ..)| literal.iter().any(|it| it.0 == *name))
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
        let before = holder(&PodFields::read(&pod).unwrap()).unwrap();
        assert_eq!(
            (before.addresses, before.interface, before.identities.len()),
            (vec!["10.0.0.100".into()], None, 2)
        );
        assert_eq!(refer_to_pod_fields(&mut pod), ["vip_nodename", "bgp_routerid"]);
        assert_eq!(holder(&PodFields::read(&pod).unwrap()).unwrap().identities, []);
        assert_eq!(
            pod["spec"]["containers"][0]["env"][1]["valueFrom"]["fieldRef"]["fieldPath"],
            "spec.nodeName"
        );
    }
}
