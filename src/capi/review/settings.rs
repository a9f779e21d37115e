//! The other settings, now and on a new control plane: versions, networks, the kubelet's file and static pods.

use std::path::Path;

use anyhow::Result;
use clients::kube::name_of;
use clients::kubeadm::init_config::text;
use clients::kubeadm::standard::{COMPONENTS, Networks};
use clients::kubeadm::{Component, MANIFESTS, StaticPod, flags};
use clients::{files, yaml};
use planner::version::Version;
use serde_json::{Value, json};

use super::change::{Area, Change, Settings};
use super::{Bootstrap, Files};
use crate::capi::allowlist::setting::{HIDDEN, has_user_or_query, is_listed};
use crate::capi::legacy::Baseline;
use crate::capi::legacy::etcd::split_image;
use crate::handoff::cluster::legacy::KUBELET_CONFIG;

const REGISTRY: &str = "registry.k8s.io";
const KUBELET_FILE: &str = "/var/lib/kubelet/config.yaml";
/// The fields of the kubelet's configuration that kubeadm fills in on each node.
const KUBELET_PER_NODE: &str = "address apiVersion containerRuntimeEndpoint kind providerID resolvConf";

pub fn changes(bootstrap: &Bootstrap, baseline: &Baseline) -> Result<Vec<Change>> {
    let (node, config, planned) = (baseline.node, &bootstrap.config, bootstrap.config.cluster());
    let Networks { pods, services, dns_domain } = Networks::of(planned);
    let (version, registry) = (baseline.version()?, text(&planned["imageRepository"]));
    let layout = |count, kind: &str| Some(planner::text::count(count, &format!("{kind} member")));
    let old_layout = layout(baseline.etcd.voters, if node.etcd.is_some() { "stacked" } else { "external" });
    let members = Change::between(
        Area::Etcd,
        "etcd",
        old_layout,
        layout(bootstrap.view.control_plane.spec.replicas(), "new stacked"),
    );

    let plain = [
        (Area::Network, "the pod CIDR", node.controller_manager.flag("cluster-cidr"), pods),
        (Area::Network, "the service CIDR", node.api_server.flag("service-cluster-ip-range"), Some(services)),
        (Area::Network, "the DNS domain", Some(baseline.dns_domain()), Some(dns_domain)),
        (Area::ControlPlane, "Kubernetes", Some(&version), text(&planned["kubernetesVersion"])),
        (
            Area::ControlPlane,
            "the image repository",
            split_image(node.api_server.image()).0,
            registry.or(Some(REGISTRY)),
        ),
    ];
    let tight = |value: Option<&str>| value.map(|it| it.replace(' ', ""));
    let plain = plain
        .into_iter()
        .filter_map(|(area, name, from, to)| Change::between(area, name, tight(from), tight(to)));
    let mut changes = Vec::from_iter(plain.chain(members.map(Change::of_every_move)));

    let etcd_version = text(&config.etcd()["imageTag"]).and_then(|tag| tag.parse::<Version>().ok());
    let etcd_version = etcd_version.map_or("kubeadm's default".into(), |version| version.to_string());
    let data = node.etcd.as_ref().and_then(|pod| pod.file("data-dir")).map(|it| it.display().to_string());
    let repository = node.etcd.as_ref().and_then(|pod| split_image(pod.image()).0).map(String::from);
    let of_etcd = [
        ("etcd's version", Some(baseline.etcd.version.to_string()), Some(etcd_version)),
        ("etcd's data directory", data, Some(config.etcd_data().display().to_string())),
        (
            "etcd's image repository",
            repository,
            text(&config.etcd()["imageRepository"]).or(registry).map(Into::into),
        ),
    ];
    changes.extend(
        of_etcd
            .into_iter()
            .filter_map(|(name, from, to)| Change::between(Area::Etcd, name, Some(from?), Some(to?))),
    );

    let [old, new] = [baseline.configuration(), planned].map(of_kubeadm);
    changes.extend(
        Change::among(Area::ControlPlane, "kubeadm's ", &old, &new).into_iter().map(|(_, change)| change),
    );
    changes.extend(kubelet_file(baseline));
    changes.extend(static_pods(&bootstrap.files, baseline)?);
    Ok(changes)
}

/// The ClusterConfiguration settings that do not show in any component's flags.
fn of_kubeadm(cluster: &Value) -> Settings {
    let settings = json!({
        "featureGates": cluster["featureGates"],
        "dns": {"imageRepository": cluster["dns"]["imageRepository"], "imageTag": cluster["dns"]["imageTag"]},
        "encryptionAlgorithm": text(&cluster["encryptionAlgorithm"]).unwrap_or("RSA-2048"),
    });
    leaves("", &settings)
}

/// A new kubelet takes the cluster's `kubelet-config`, which some installers and operators bypass.
fn kubelet_file(baseline: &Baseline) -> Vec<Change> {
    let path = flags::last(&baseline.kubelet, "config").unwrap_or(KUBELET_FILE);
    let stored = baseline.cluster.document(KUBELET_CONFIG, "kubelet");
    let Some(own) = yaml::load_mapping(path.as_ref()).ok().filter(|_| !stored.is_null()) else {
        return Vec::new();
    };
    let changes =
        Change::among(Area::Kubelet, "the kubelet's ", &leaves("", &own.value), &leaves("", &stored));
    let changes =
        changes.into_iter().filter(|(name, _)| !is_listed(KUBELET_PER_NODE, name)).map(|(name, change)| {
            let shown = |it: &str| {
                if name.contains("Header") || has_user_or_query(it) { HIDDEN } else { it }.to_owned()
            };
            change
                .showing(shown)
                .noting(format!("this node reads {path}, and a new one the ConfigMap {KUBELET_CONFIG}"))
        });
    changes.collect()
}

/// The values within `value`, by their dotted names. kubeadm writes a zero for what is unset.
fn leaves(name: &str, value: &Value) -> Settings {
    let below = |field: &String| if name.is_empty() { field.clone() } else { format!("{name}.{field}") };
    let text = match value {
        Value::Object(fields) => {
            return fields.iter().flat_map(|(field, it)| leaves(&below(field), it)).collect();
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    Settings::from_iter(
        (!["", "0", "0s", "[]", "null"].contains(&text.as_str())).then(|| (name.into(), text)),
    )
}

/// The static pods on this node that a new machine will not have.
fn static_pods(planned: &Files, baseline: &Baseline) -> Result<Vec<Change>> {
    let manifests = planned.contents.iter().filter(|(path, _)| path.starts_with(MANIFESTS));
    let names =
        manifests.filter_map(|(path, content)| match content.as_ref().map(|it| yaml::parse_mapping(it)) {
            Some(Ok(manifest)) => Some(name_of(&manifest.value).to_owned()),
            _ => Some(path.file_stem()?.display().to_string()),
        });
    let kubeadms = COMPONENTS.map(|(component, _)| component).into_iter().chain([Component::Etcd]);
    let names: Vec<_> = names.chain(kubeadms.map(|component| component.to_string())).collect();
    // The endpoint's holder is reported as a change of its own.
    let holders: Vec<_> =
        baseline.node.holder_setups(&mut Vec::new())?.into_iter().flat_map(|it| it.pods).collect();
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let paths =
        files::entries(MANIFESTS.as_ref())?.into_iter().filter(|it| !is_hidden(it) && !holders.contains(it));
    let dropped =
        paths.filter(|path| StaticPod::load(path).is_ok_and(|pod| names.iter().all(|it| it != pod.name())));
    let changes = dropped.filter_map(|path| {
        Change::between(
            Area::ControlPlane,
            &format!("the static pod {}", path.display()),
            Some("running"),
            None::<&str>,
        )
    });
    Ok(changes.map(|change| change.noting("add it to `files` if it is needed")).collect())
}
