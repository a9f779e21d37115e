//! The settings of the whole cluster, now and after the move: its versions, images, networks and members.

use anyhow::Result;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::standard::Networks;
use planner::version::Version;
use serde_json::{Value, json};

use crate::capi::legacy::Baseline;
use crate::capi::legacy::etcd::split_image;
use crate::comparison::change::{Area, Change, Settings, leaves};

const HOURS_OF_A_CERTIFICATE: u64 = 365 * 24;
const REGISTRY: &str = "registry.k8s.io";

pub fn changes(config: &InitConfig, replicas: usize, baseline: &Baseline) -> Result<Vec<Change>> {
    let (node, planned) = (baseline.node, config.cluster());
    let Networks { pods, services, dns_domain } = Networks::of(planned);
    let (version, registry) = (baseline.version()?, text(&planned["imageRepository"]));
    let layout = |count, kind: &str| Some(planner::text::count(count, &format!("{kind} member")));
    let old_layout = layout(baseline.etcd.voters, if node.etcd.is_some() { "stacked" } else { "external" });
    let members = Change::between(Area::Etcd, "etcd", old_layout, layout(replicas, "new stacked"));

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

    let etcd_version = text(&config.etcd()["imageTag"]).map_or("kubeadm's default".into(), |tag| {
        Version::exact(tag).map_or(format!("whichever the image tag {tag} stands for"), |it| it.to_string())
    });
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
    Ok(changes)
}

/// The ClusterConfiguration settings that do not show in any component's flags.
fn of_kubeadm(cluster: &Value) -> Settings {
    let validity =
        text(&cluster["certificateValidityPeriod"]).and_then(|it| humantime::parse_duration(it).ok());
    let settings = json!({
        "certificateValidityPeriod": format!("{}h", validity.map_or(HOURS_OF_A_CERTIFICATE, |it| it.as_secs() / 3600)),
        "featureGates": cluster["featureGates"],
        "dns": {"imageRepository": cluster["dns"]["imageRepository"], "imageTag": cluster["dns"]["imageTag"]},
        "encryptionAlgorithm": text(&cluster["encryptionAlgorithm"]).unwrap_or("RSA-2048"),
    });
    leaves("", &settings)
}
