//! The flags and variables of each program, now and on a new control plane.

use std::collections::BTreeSet;

use serde_json::Value;

use super::change::{Area, Change};
use super::machines::Machines;
use crate::capi::harmless::setting::{is_harmless_flag, is_harmless_variable, is_listed};
use crate::capi::legacy::flags::{self, HIDDEN, KUBELET_PER_NODE, ThisNode, set_by_kubeadm};
use crate::capi::legacy::{Baseline, etcd, kubelet};
use crate::kube::items;
use crate::kubeadm::cluster_config::{arguments, extra_args};
use crate::kubeadm::flags::{Flags, owned};
use crate::kubeadm::init_config::{InitConfig, text};
use crate::kubeadm::{Component, StaticPod, standard};

/// What follows from a change, by the flag's name.
const CONSEQUENCES: [(&str, &str); 11] = [
    (
        "cloud-provider",
        "with `external`, a new Node stays tainted until a cloud controller manager initializes it, \
         and that controller may delete a legacy Node that is not Ready; no other value works from Kubernetes 1.31",
    ),
    (
        "service-account-issuer",
        "tokens of one side are rejected by the other, unless both accept both issuers",
    ),
    (
        "kubelet-preferred-address-types",
        "the API server reaches every kubelet, the legacy ones too, by that kind of address",
    ),
    ("allocate-node-cidrs", "this decides whether Nodes get a podCIDR, which cannot be taken back"),
    ("cluster-name", "cloud load balancers and volumes are found by this name"),
    ("encryption-provider-config", "both sides must read what the other writes"),
    ("etcd-servers-overrides", "what is in the second etcd stays behind"),
    ("authorization-*", "this decides who may do what"),
    ("*-admission-plugins", "this decides which objects are admitted, and how they are changed"),
    (
        "election-timeout heartbeat-interval",
        "members with different raft timings can start needless elections",
    ),
    ("quota-backend-bytes", "a member that outgrows its quota stops all writes"),
];
/// They have a line of their own.
const COMPARED_ELSEWHERE: &str = "cluster-cidr service-cluster-ip-range";
/// What a member that kubeadm did not make has, and a new one has no use for.
const OF_AN_EXTERNAL_MEMBER: &str = "config-file proxy logger log-outputs unsupported-arch version";

pub fn changes(machines: &Machines, baseline: &Baseline) -> Vec<Change> {
    let (config, node) = (&machines.config, baseline.node);
    let mut changes = Vec::new();
    for (component, _, pod) in node.components() {
        let (mut old, new) = (owned(pod.flags()), planned(component, config, &owned(pod.flags())));
        if component == Component::KubeControllerManager {
            old.splice(..0, owned([("cluster-name", "kubernetes"), ("allocate-node-cidrs", "false")]));
        }
        changes.extend(between(Area::ControlPlane, component.into(), &old, &new, &node.identity()));
        changes.extend(variables(Area::ControlPlane, component, pod, config, &node.identity()));
    }

    let (mut old, mut new) =
        (baseline.etcd.flags.clone(), planned(Component::Etcd, config, &baseline.etcd.flags));
    // kubeadm's defaults for etcd vary with its release, so they count only where the legacy etcd has another value.
    let is_told = |name: &str| config.etcd_arg(name).is_some();
    old.retain(|(name, value)| {
        is_told(name)
            || !set_by_kubeadm(Component::Etcd).split_whitespace().any(|it| it == format!("{name}={value}"))
    });
    new.retain(|(name, _)| is_told(name) || old.iter().any(|flag| flag.0 == *name));
    old.retain(|(name, _)| node.etcd.is_some() || !is_listed(OF_AN_EXTERNAL_MEMBER, name));
    if !baseline.etcd.is_known {
        new.retain(|(name, _)| name == etcd::QUOTA);
    }
    changes.extend(between(Area::Etcd, "etcd", &old, &new, &baseline.etcd.identity_of_a_member(node)));
    if let Some(pod) = &node.etcd {
        changes.extend(variables(Area::Etcd, Component::Etcd, pod, config, &node.identity()));
    }

    let [mut old, mut new] =
        [baseline.kubelet.clone(), owned(arguments(&config.init()["nodeRegistration"]["kubeletExtraArgs"]))];
    for side in [&mut old, &mut new] {
        side.retain(|(name, value)| !kubelet::SET_BY_KUBEADM.contains(&name.as_str()) && !value.is_empty());
    }
    changes.extend(between(Area::Kubelet, "kubelet", &old, &new, &node.identity()));
    changes
}

/// What kubeadm will give the component. A flag that follows from the machine counts as unchanged from `old`.
fn planned(component: Component, config: &InitConfig, old: &Flags) -> Flags {
    let entries = set_by_kubeadm(component).split_whitespace();
    let mut flags = owned(entries.clone().filter_map(|entry| entry.split_once('=')));
    flags.extend(old.iter().filter(|(name, _)| entries.clone().any(|entry| entry == name)).cloned());

    let (cluster, networking) = (config.cluster(), &config.cluster()["networking"]);
    let issuer = format!("https://kubernetes.default.svc.{}", standard::Networks::of(cluster).dns_domain);
    let (port, allocates) =
        (config.api_port().to_string(), text(&networking["podSubnet"]).is_some().to_string());
    let mut given = match component {
        Component::KubeApiserver => vec![("service-account-issuer", issuer.as_str()), ("secure-port", &port)],
        Component::KubeControllerManager => {
            vec![
                ("cluster-name", text(&cluster["clusterName"]).unwrap_or_default()),
                ("allocate-node-cidrs", &allocates),
            ]
        }
        _ => Vec::new(),
    };
    let extra = extra_args(standard::settings_of(cluster, component));
    given.retain(|(name, _)| extra.iter().all(|flag| flag.0 != *name));
    given.extend(extra);
    let is_replaced = |name: &str| {
        given
            .iter()
            .any(|flag| flag.0 == name || (flag.0, name) == ("authorization-config", "authorization-mode"))
    };
    flags.retain(|(name, _)| !is_replaced(name));
    [flags, owned(given)].concat()
}

fn between(area: Area, program: &str, old: &Flags, new: &Flags, node: &ThisNode) -> Vec<Change> {
    let names: BTreeSet<_> = old.iter().chain(new).map(|(name, _)| name.as_str()).collect();
    let changes = names.into_iter().filter(|name| !is_listed(COMPARED_ELSEWHERE, name)).filter_map(|name| {
        let [from, to] = [old, new].map(|side| flags::value_of(side, name));
        let obstacle =
            from.as_ref().filter(|_| to.is_none()).and_then(|value| match KUBELET_PER_NODE.contains(&name) {
                true => Some("it describes this node"),
                false => flags::obstacle(name, value, node, is_harmless_flag),
            });
        let consequence = CONSEQUENCES.iter().find(|(names, _)| is_listed(names, name)).map(|(_, it)| *it);
        let change = Change::between(area, format!("{program} --{name}"), from, to)?;
        Some(Change {
            note: obstacle.or(consequence).map(Into::into),
            ..change.showing(|it| flags::shown(name, it))
        })
    });
    changes.collect()
}

fn variables(
    area: Area,
    component: Component,
    pod: &StaticPod,
    config: &InitConfig,
    node: &ThisNode,
) -> Vec<Change> {
    let old: Vec<_> = flags::variables_of(component, pod).collect();
    let new: Vec<_> =
        items(&standard::settings_of(config.cluster(), component)["extraEnvs"]).iter().collect();
    let names: BTreeSet<_> =
        old.iter().chain(&new).filter_map(|variable| variable["name"].as_str()).collect();
    let changes = names.into_iter().filter_map(|name| {
        let value = |side: &Vec<&Value>| {
            side.iter()
                .rfind(|it| it["name"] == name)
                .map(|it| it["value"].as_str().unwrap_or_default().to_owned())
        };
        let change =
            Change::between(area, format!("{component}'s variable {name}"), value(&old), value(&new))?;
        let note = change
            .from
            .as_ref()
            .filter(|_| change.to.is_none())
            .and_then(|value| flags::obstacle(name, value, node, is_harmless_variable));
        let shown = |value: &str| if is_harmless_variable(name, value) { value } else { HIDDEN }.to_owned();
        Some(Change { note: note.map(Into::into), ..change.showing(shown) })
    });
    changes.collect()
}
