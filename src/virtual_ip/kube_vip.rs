//! kube-vip's pod, which takes each setting as a variable or as a flag.

use std::fmt;

use anyhow::Result;
use clients::kube::items;
use clients::kubeadm::{Component, PodFields, flags, this_node};
use planner::version::Version;
use serde_json::{Value, json};

use super::{Holder, Program};

pub const DEFAULT_LEASE: &str = "plndr-cp-lock";
const DEFAULT_SERVICES_LEASE: &str = "plndr-svcs-lock";
/// The first release that reads `vip_leasename`.
pub const NAMES_ITS_LEASE: Version = Version::new(0, 6, 1);
/// The variables whose value is specific to a node, each with its flag and the pod field that can replace it.
const PER_NODE_SETTINGS: [(&str, &str, &str); 3] = [
    ("vip_nodename", "nodeName", "spec.nodeName"),
    ("bgp_routerid", "bgpRouterID", "status.hostIP"),
    ("bgp_sourceip", "sourceIP", "status.hostIP"),
];

#[derive(Debug, Clone)]
pub struct KubeVip {
    pub holder: Holder,
    /// `cp_enable`. Without it, kube-vip holds no address for the API.
    pub is_for_the_api: bool,
    /// `None` unless it also holds the addresses of Services of type LoadBalancer.
    pub services: Option<ServiceElection>,
    /// It leaves alone the Services that do not name its `loadBalancerClass`.
    pub needs_its_class: bool,
    pub can_name_its_lease: bool,
}

/// How kube-vip decides which node holds a Service's address. Two that differ in this would both hold it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ServiceElection {
    ForEach,
    ForAll { lease: String },
}

impl fmt::Display for ServiceElection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ForEach => f.write_str("a lease for each Service"),
            Self::ForAll { lease } => write!(f, "the lease {lease}"),
        }
    }
}

pub fn on_this_node() -> Result<Option<Holder>> {
    Ok(KubeVip::on_this_node()?.map(|it| it.holder))
}

pub fn holder(pod: &PodFields) -> Option<Holder> {
    KubeVip::of(pod).map(|it| it.holder)
}

impl KubeVip {
    pub fn on_this_node() -> Result<Option<Self>> {
        Ok(this_node::manifest(Component::KubeVip)?.and_then(|pod| Self::of(&pod.fields)))
    }

    pub fn in_manifest(pod: &Value) -> Option<Self> {
        Self::of(&PodFields::read(pod).ok()?)
    }

    pub fn of(pod: &PodFields) -> Option<Self> {
        if pod.name() != "kube-vip" && !pod.image().contains("/kube-vip") {
            return None;
        }
        let given = pod.flags();
        let setting = |variable: &str, flag: &str| {
            let entry = pod.variables().iter().find(|entry| entry.name == variable);
            let value = entry.map_or(flags::last(&given, flag), |entry| entry.value.as_deref());
            value.filter(|value| !value.is_empty()).map(String::from)
        };
        let is_on = |variable, flag| setting(variable, flag).is_some_and(|it| flags::is_on(&it));
        let addresses = setting("address", "address").or(setting("vip_address", "vip")).unwrap_or_default();
        let identities = PER_NODE_SETTINGS
            .iter()
            .filter_map(|(variable, flag, _)| Some((variable.to_string(), setting(variable, flag)?)));

        let tag = planner::text::image_tag(pod.image());
        let can_name_its_lease =
            tag.and_then(|it| it.parse::<Version>().ok()).is_none_or(|it| it >= NAMES_ITS_LEASE);
        let name = setting("vip_leasename", "leaseName").filter(|_| can_name_its_lease);
        let name = name.as_deref().unwrap_or(DEFAULT_LEASE);
        let namespace = setting("cp_namespace", "namespace").unwrap_or("kube-system".into());
        let lease = if name.contains('/') { name.into() } else { format!("{namespace}/{name}") };
        let election = match is_on("svc_election", "servicesElection") {
            true => ServiceElection::ForEach,
            false => ServiceElection::ForAll {
                lease: setting("svc_leasename", "servicesLeaseName").unwrap_or(DEFAULT_SERVICES_LEASE.into()),
            },
        };
        Some(Self {
            holder: Holder {
                program: Program::KubeVip,
                addresses: addresses
                    .split(',')
                    .filter(|it| !it.is_empty())
                    .map(|it| it.trim().to_lowercase())
                    .collect(),
                interface: setting("vip_interface", "interface"),
                election: format!("the lease {}", lease.trim_start_matches("kube-system/")),
                // A placeholder gets its value on each machine.
                identities: identities.filter(|(_, value)| !planner::text::has_placeholder(value)).collect(),
            },
            is_for_the_api: is_on("cp_enable", "controlplane"),
            services: is_on("svc_enable", "services").then_some(election),
            needs_its_class: is_on("lb_class_only", "lbClassOnly"),
            can_name_its_lease,
        })
    }
}

/// Replaces a node's own name and address with references to the pod's fields. Returns the changed variables.
pub fn refer_to_pod_fields(pod: &mut Value) -> Vec<&'static str> {
    let literal = KubeVip::in_manifest(pod).map(|it| it.holder.identities).unwrap_or_default();
    let mut changed = Vec::new();
    for (variable, _, field) in
        PER_NODE_SETTINGS.iter().filter(|(name, ..)| literal.iter().any(|it| it.0 == *name))
    {
        let Some(container) = pod.pointer_mut("/spec/containers/0") else { break };
        // A variable overrides its flag.
        let others = items(&container["env"]).iter().filter(|entry| entry["name"] != *variable).cloned();
        let own = json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field}}});
        container["env"] = others.chain([own]).collect();
        changed.push(*variable);
    }
    changed
}

pub fn set_lease(pod: &mut Value, name: &str) {
    set(pod, "vip_leasename", name);
}

pub fn set_services(pod: &mut Value, election: Option<&ServiceElection>) {
    set(pod, "svc_enable", &election.is_some().to_string());
    if let Some(election) = election {
        set(pod, "svc_election", &(*election == ServiceElection::ForEach).to_string());
    }
    if let Some(ServiceElection::ForAll { lease }) = election {
        set(pod, "svc_leasename", lease);
    }
}

/// The other variables keep their places, and so their spelling, which matters for one that clusterctl fills in.
fn set(pod: &mut Value, variable: &str, value: &str) {
    let Some(container) = pod.pointer_mut("/spec/containers/0") else { return };
    let (mut all, entry) = (items(&container["env"]).to_vec(), json!({"name": variable, "value": value}));
    match all.iter_mut().find(|it| it["name"] == variable) {
        Some(present) => *present = entry,
        None => all.push(entry),
    }
    container["env"] = all.into();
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

    #[test]
    fn the_lease_is_the_one_that_this_release_would_take() {
        for (tag, flags, expected) in [
            ("v0.6.4", json!([]), "plndr-cp-lock"),
            ("v0.6.4", json!(["--leaseName=own"]), "own"),
            ("v0.6.0", json!(["--leaseName=own"]), "plndr-cp-lock"),
            ("main", json!(["--leaseName=kube-system/own"]), "own"),
            ("v1.0.0@sha256:00", json!(["--namespace=vip"]), "vip/plndr-cp-lock"),
        ] {
            let container = json!({"image": format!("registry.example:5000/kube-vip:{tag}"), "args": flags});
            let found = KubeVip::in_manifest(&json!({"spec": {"containers": [container]}})).unwrap();
            assert_eq!(found.holder.election, format!("the lease {expected}"));
        }
    }
}
