//! The flags and variables of each program, now and on a new control plane.

use clients::kube::items;
use clients::kubeadm::cluster_config::{arguments, extra_args};
use clients::kubeadm::flags::{Flags, owned};
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::{Component, StaticPod, standard};
use serde_json::Value;

use super::change::{Area, Change, Settings};
use crate::capi::allowlist::setting::{KUBELET_PER_NODE, Setting, is_listed};
use crate::capi::legacy::flags::{self, ThisNode, set_by_kubeadm};
use crate::capi::legacy::{Baseline, etcd, kubelet};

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
/// `review::settings` reports these flags, as changes of the network.
const COMPARED_ELSEWHERE: &str = "cluster-cidr service-cluster-ip-range";
/// Flags of an external etcd member that do not apply to a member that kubeadm creates.
const OF_AN_EXTERNAL_MEMBER: &str = "config-file proxy logger log-outputs unsupported-arch version";

pub fn changes(config: &InitConfig, baseline: &Baseline) -> Vec<Change> {
    let (node, mut changes) = (baseline.node, Vec::new());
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
    let is_set = |name: &str| config.etcd_arg(name).is_some();
    old.retain(|(name, value)| {
        is_set(name)
            || !set_by_kubeadm(Component::Etcd).split_whitespace().any(|it| it == format!("{name}={value}"))
    });
    new.retain(|(name, _)| is_set(name) || old.iter().any(|flag| flag.0 == *name));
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

/// The flags that kubeadm will give the component. Those that depend on the machine are copied from `old`.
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
    let by_name = |side: &Flags| -> Settings {
        let names = side.iter().map(|(name, _)| name).filter(|name| !is_listed(COMPARED_ELSEWHERE, name));
        names.filter_map(|name| Some((name.clone(), flags::value_of(side, name)?))).collect()
    };
    explained(
        Setting::Flag,
        Change::among(area, &format!("{program} --"), &by_name(old), &by_name(new)),
        node,
    )
}

fn variables(
    area: Area,
    component: Component,
    pod: &StaticPod,
    config: &InitConfig,
    node: &ThisNode,
) -> Vec<Change> {
    let entry =
        |it: &Value| Some((it["name"].as_str()?.into(), it["value"].as_str().unwrap_or_default().into()));
    let old = flags::variables_of(component, pod).filter_map(entry).collect();
    let new = items(&standard::settings_of(config.cluster(), component)["extraEnvs"])
        .iter()
        .filter_map(entry)
        .collect();
    explained(Setting::Variable, Change::among(area, &format!("{component}'s variable "), &old, &new), node)
}

/// Notes why a setting is dropped, or else what follows, and hides the values that may be credentials.
fn explained(setting: Setting, changes: Vec<(String, Change)>, node: &ThisNode) -> Vec<Change> {
    let explain = |(name, change): (String, Change)| {
        let dropped = change.from.as_ref().filter(|_| change.to.is_none());
        let obstacle = dropped.and_then(|value| match KUBELET_PER_NODE.contains(&name.as_str()) {
            true => Some("it describes this node"),
            false => flags::obstacle(setting, &name, value, node),
        });
        let consequence = CONSEQUENCES.iter().find(|(names, _)| is_listed(names, &name)).map(|(_, it)| *it);
        Change {
            note: obstacle.or(consequence).map(Into::into),
            ..change.showing(|it| setting.shown(&name, it))
        }
    };
    changes.into_iter().map(explain).collect()
}
