//! The legacy cluster's settings, in the shape of Cluster API's v1beta2.

use anyhow::Result;
use clients::kube::items;
use clients::kubeadm::Component;
use clients::pki::Certificate;
use planner::version::Version;
use serde_json::{Value, json};

use crate::capi::ClusterName;
use crate::capi::api_endpoint::DEFAULT_PORT;
use crate::capi::legacy::etcd::split_image;
use crate::capi::legacy::flags::{self, Flag};
use crate::capi::legacy::{Baseline, ControlPlane, kubelet, volumes};
use crate::capi::review::KUBEADM_V1BETA4;
use crate::handoff::checks::other_stores::{OVERRIDES, is_events, kept_elsewhere};

/// A null or empty value in these fields means the default.
pub struct Settings {
    pub version: String,
    pub network: Value,
    pub config_spec: Value,
}

impl Settings {
    pub fn gather(
        name: &ClusterName,
        baseline: &Baseline,
        local_etcd: Value,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let (node, configuration) = (baseline.node, baseline.configuration());
        let (version, domain) = (baseline.version()?, baseline.dns_domain());
        let (repository, _) = split_image(node.api_server.image());
        let mut cluster = json!({
            "imageRepository": repository,
            "featureGates": configuration["featureGates"],
            "encryptionAlgorithm": configuration["encryptionAlgorithm"].as_str().filter(|it| *it != "RSA-2048"),
            "dns": {"imageRepository": configuration["dns"]["imageRepository"], "imageTag": configuration["dns"]["imageTag"]},
            "etcd": {"local": local_etcd},
        });
        let default_issuer = format!("https://kubernetes.default.svc.{domain}");
        for (component, field, pod) in node.components() {
            let mut carried = node.carried_flags(component, pod, warnings);
            carried.retain(|flag| match (component, flag.name.as_str()) {
                (Component::KubeApiserver, "service-account-issuer") => flag.value != default_issuer,
                (Component::KubeApiserver, OVERRIDES) => is_more_than_events(&flag.value, node),
                (Component::KubeControllerManager, "cluster-name") => flag.value != name.as_str(),
                _ => true,
            });
            // These defaults are made explicit. kubeadm would use the Cluster's name, and allocate node CIDRs if
            // there is a pod CIDR.
            if component == Component::KubeControllerManager {
                let has_pod_cidr = pod.flag("cluster-cidr").is_some();
                let defaults =
                    [("cluster-name", "kubernetes", true), ("allocate-node-cidrs", "false", has_pod_cidr)];
                let unset =
                    defaults.into_iter().filter(|(flag, _, matters)| *matters && pod.flag(flag).is_none());
                carried.extend(unset.map(|(name, value, _)| Flag { name: name.into(), value: value.into() }));
            }
            cluster[field] = json!({
                "extraArgs": carried,
                "extraEnvs": flags::variables(component, pod, &node.identity()),
                "extraVolumes": volumes::extra(component, pod, &carried, warnings),
            });
        }
        cluster["apiServer"]["certSANs"] = json!(alternative_names(baseline)?);
        if version.parse::<Version>()? < KUBEADM_V1BETA4 {
            drop_variables(&mut cluster, warnings);
        }

        let registration = kubelet::node_registration(&baseline.kubelet, &node.identity(), warnings);
        let local_endpoint = json!({"bindPort": Some(node.api_port()).filter(|port| *port != DEFAULT_PORT)});
        let ranges = |ranges: Option<&str>| {
            let ranges = ranges.filter(|ranges| !ranges.is_empty());
            json!({"cidrBlocks": ranges.map(|ranges| ranges.split(',').map(str::trim).collect::<Vec<_>>())})
        };
        let services = node.api_server.flag("service-cluster-ip-range");
        Ok(Self {
            version,
            network: json!({
                "pods": ranges(node.controller_manager.flag("cluster-cidr")),
                "services": ranges(services.or(configuration["networking"]["serviceSubnet"].as_str())),
                "serviceDomain": domain,
            }),
            config_spec: json!({
                "clusterConfiguration": cluster,
                "initConfiguration": {"nodeRegistration": registration, "localAPIEndpoint": local_endpoint},
                "joinConfiguration": {"nodeRegistration": registration, "controlPlane": {"localAPIEndpoint": local_endpoint}},
            }),
        })
    }
}

/// `--etcd-servers-overrides` is carried over only if the second etcd holds more than Events.
fn is_more_than_events(overrides: &str, node: &ControlPlane) -> bool {
    let elsewhere = kept_elsewhere(&[overrides], node.api_server.flag("etcd-servers").as_slice());
    elsewhere.iter().any(|(resource, _)| !is_events(resource))
}

fn drop_variables(cluster: &mut Value, warnings: &mut Vec<String>) {
    for place in ["apiServer", "controllerManager", "scheduler", "etcd/local"] {
        let dropped = super::tree::take(cluster, &format!("/{place}/extraEnvs")).unwrap_or_default();
        for variable in items(&dropped) {
            warnings.push(format!(
                "{place}'s variable {} is not carried over: that needs Kubernetes 1.31",
                variable["name"]
            ));
        }
    }
}

/// The API server's certSANs: the configured ones, the legacy endpoint, and any added to the certificate by hand.
fn alternative_names(baseline: &Baseline) -> Result<Vec<String>> {
    let (node, configuration, domain) = (baseline.node, baseline.configuration(), baseline.dns_domain());
    let mut names = Vec::new();
    if let Some(path) = node.api_server.file("tls-cert-file") {
        let certificate = Certificate::load(&path)?;
        let host = nix::unistd::gethostname()?.to_string_lossy().to_lowercase();
        let in_cluster = format!("kubernetes.default.svc.{domain}.");
        let mut dns_names = certificate.dns_names;
        dns_names.retain(|name| *name != host && !in_cluster.starts_with(&format!("{name}.")));
        // kubeadm puts the `kubernetes` Service's address first.
        let addresses =
            certificate.addresses.into_iter().skip(1).filter(|address| Some(*address) != node.address());
        names.extend(dns_names.into_iter().chain(addresses.map(|address| address.to_string())));
    }
    names.extend(
        items(&configuration["apiServer"]["certSANs"]).iter().filter_map(Value::as_str).map(String::from),
    );
    names.extend(baseline.endpoint.iter().map(|endpoint| endpoint.host.clone()));
    names.sort();
    names.dedup();
    Ok(names)
}
