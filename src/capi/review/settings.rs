//! The other settings, now and on a new control plane: versions, networks, the kubelet's file and static pods.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::Value;

use super::change::{Area, Change};
use super::machines::Machines;
use crate::capi::Warnings;
use crate::capi::harmless::setting::{has_user_or_query, is_listed};
use crate::capi::legacy::Baseline;
use crate::capi::legacy::etcd::split_image;
use crate::capi::legacy::flags::HIDDEN;
use crate::capi::template::documents::Documents;
use crate::handoff::cluster::legacy::KUBELET_CONFIG;
use crate::kubeadm::init_config::text;
use crate::kubeadm::standard::Networks;
use crate::kubeadm::{Component, MANIFESTS, StaticPod, flags};
use crate::{files, yaml};

const KUBELET_FILE: &str = "/var/lib/kubelet/config.yaml";
/// What kubeadm fills in on each node.
const KUBELET_PER_NODE: &str = "address apiVersion containerRuntimeEndpoint kind providerID resolvConf";

pub fn changes(documents: &Documents, machines: &Machines, baseline: &Baseline) -> Result<Vec<Change>> {
    let (node, planned) = (baseline.node, machines.config.cluster());
    let change = |area, setting: &str, from: Option<&str>, to: Option<&str>| {
        Change::between(area, setting, from.map(|it| it.replace(' ', "")), to.map(|it| it.replace(' ', "")))
    };
    let Networks { pods, services, dns_domain } = Networks::of(planned);
    let registry = text(&planned["imageRepository"]).unwrap_or("registry.k8s.io");
    let mut changes: Vec<_> = [
        change(Area::Network, "the pod CIDR", node.controller_manager.flag("cluster-cidr"), pods),
        change(
            Area::Network,
            "the service CIDR",
            node.api_server.flag("service-cluster-ip-range"),
            Some(services),
        ),
        change(Area::Network, "the DNS domain", Some(baseline.dns_domain()), Some(dns_domain)),
        change(
            Area::ControlPlane,
            "Kubernetes",
            Some(&baseline.version()?),
            text(&planned["kubernetesVersion"]),
        ),
        change(
            Area::ControlPlane,
            "the image repository",
            split_image(node.api_server.image()).0,
            Some(registry),
        ),
    ]
    .into_iter()
    .flatten()
    .collect();

    let layout = |count: usize, kind: &str| Some(crate::text::count(count, &format!("{kind} member")));
    let (old_layout, replicas) = (
        if node.etcd.is_some() { "stacked" } else { "external" },
        documents.control_plane_spec()?.replicas(),
    );
    let members = Change::between(
        Area::Etcd,
        "etcd",
        layout(baseline.etcd.voters, old_layout),
        layout(replicas, "new stacked"),
    );
    changes.extend(members.map(Change::of_every_move));
    let version =
        text(&machines.config.etcd()["imageTag"]).and_then(|tag| tag.parse::<crate::version::Version>().ok());
    let version = version.map_or("kubeadm's default".into(), |version| version.to_string());
    changes.extend(Change::between(
        Area::Etcd,
        "etcd's version",
        Some(baseline.etcd.version.to_string()),
        Some(version),
    ));
    let [from, to] =
        [node.etcd.as_ref().and_then(|pod| pod.file("data-dir")), Some(machines.config.etcd_data())]
            .map(|it| it.map(|it| it.display().to_string()));
    changes
        .extend(from.and_then(|from| Change::between(Area::Etcd, "etcd's data directory", Some(from), to)));

    changes.extend(of_kubeadm(planned, baseline));
    changes.extend(kubelet_file(baseline));
    changes.extend(static_pods(machines, baseline)?);
    Ok(changes)
}

/// What kubeadm acts on without a component's flag.
fn of_kubeadm(planned: &Value, baseline: &Baseline) -> Vec<Change> {
    let settings = |cluster: &Value| {
        let mut all = leaves("featureGates", &cluster["featureGates"]);
        all.extend(
            ["imageRepository", "imageTag"]
                .into_iter()
                .flat_map(|it| leaves(&format!("dns.{it}"), &cluster["dns"][it])),
        );
        all.insert(
            "encryptionAlgorithm".into(),
            text(&cluster["encryptionAlgorithm"]).unwrap_or("RSA-2048").into(),
        );
        all
    };
    let (old, new) = (settings(baseline.configuration()), settings(planned));
    let running = baseline.node.etcd.as_ref().and_then(|pod| split_image(pod.image()).0);
    let repository = text(&planned["etcd"]["local"]["imageRepository"]).or(text(&planned["imageRepository"]));
    let of_etcd = running.zip(repository).and_then(|(from, to)| {
        Change::between(Area::Etcd, "etcd's image repository", Some(from.into()), Some(to.into()))
    });
    differences(Area::ControlPlane, "kubeadm", &old, &new).map(|(_, change)| change).chain(of_etcd).collect()
}

/// A new kubelet takes the cluster's `kubelet-config`, which some installers and operators bypass.
fn kubelet_file(baseline: &Baseline) -> Vec<Change> {
    let path = flags::last(&baseline.kubelet, "config").unwrap_or(KUBELET_FILE);
    let stored = baseline.cluster.document(KUBELET_CONFIG, "kubelet");
    let Some(own) = yaml::load_mapping(path.as_ref()).ok().filter(|_| !stored.is_null()) else {
        return Vec::new();
    };
    let (old, new) = (leaves("", &own.value), leaves("", &stored));
    let changes = differences(Area::Kubelet, "the kubelet", &old, &new);
    let changes = changes.filter(|(name, _)| !is_listed(KUBELET_PER_NODE, name)).map(|(name, change)| {
        let shown = |value: &str| {
            if name.contains("Header") || has_user_or_query(value) { HIDDEN } else { value }.to_owned()
        };
        change
            .showing(shown)
            .noting(format!("this node reads {path}, and a new one the ConfigMap {KUBELET_CONFIG}"))
    });
    changes.collect()
}

/// Each with its setting's name.
fn differences<'a>(
    area: Area,
    owner: &str,
    old: &'a BTreeMap<String, String>,
    new: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = (&'a str, Change)> {
    BTreeSet::from_iter(old.keys().chain(new.keys())).into_iter().filter_map(move |name| {
        let [from, to] = [old, new].map(|side| side.get(name).cloned());
        Some((name.as_str(), Change::between(area, format!("{owner}'s {name}"), from, to)?))
    })
}

/// By their dotted names. kubeadm writes a zero for what is unset.
fn leaves(name: &str, value: &Value) -> BTreeMap<String, String> {
    let Some(fields) = value.as_object() else {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        return Some((name.into(), text))
            .filter(|(_, text)| !["", "0", "0s", "[]", "null"].contains(&text.as_str()))
            .into_iter()
            .collect();
    };
    let below = |field: &String| if name.is_empty() { field.clone() } else { format!("{name}.{field}") };
    fields.iter().flat_map(|(field, value)| leaves(&below(field), value)).collect()
}

fn static_pods(machines: &Machines, baseline: &Baseline) -> Result<Vec<Change>> {
    let is_planned = |name: &str| {
        machines.files.contents.iter().filter(|(path, _)| path.starts_with(MANIFESTS)).any(
            |(path, content)| {
                let manifest = content.as_ref().and_then(|content| yaml::parse_mapping(content).ok());
                manifest.map_or(path.file_stem().is_some_and(|stem| stem == name), |it| {
                    crate::kube::name_of(&it.value) == name
                })
            },
        )
    };
    // The endpoint's holder has a line of its own.
    let holders: Vec<_> =
        baseline.node.takeovers(&mut Warnings::default())?.into_iter().flat_map(|it| it.pods).collect();
    let kubeadms = [
        Component::Etcd,
        Component::KubeApiserver,
        Component::KubeControllerManager,
        Component::KubeScheduler,
    ];
    let mut changes = Vec::new();
    for path in files::entries(MANIFESTS.as_ref())? {
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let Some(pod) = StaticPod::load(&path).ok().filter(|_| !is_hidden && !holders.contains(&path)) else {
            continue;
        };
        if !is_planned(pod.name()) && kubeadms.iter().all(|component| component.to_string() != pod.name()) {
            let change = Change::between(
                Area::ControlPlane,
                format!("the static pod {}", path.display()),
                Some("running".into()),
                None,
            );
            changes.extend(change.map(|change| change.noting("add it to `files` if it is needed")));
        }
    }
    Ok(changes)
}
