//! The legacy cluster's settings, in the shape of Cluster API's v1beta2.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::endpoint;
use crate::capi::legacy::etcd::split_image;
use crate::capi::legacy::{ControlPlane, flags, kubelet, volumes};
use crate::capi::{ClusterName, Warnings};
use crate::kube::items;
use crate::kubeadm::Component;
use crate::pki::Certificate;
use crate::version::Version;

/// The first Kubernetes whose kubeadm has `extraEnvs` and `encryptionAlgorithm`.
const KUBEADM_V1BETA4: Version = Version::new(1, 31, 0);

/// Null and empty values in these mean "the default".
pub struct Settings {
    pub version: String,
    pub network: Value,
    pub config_spec: Value,
}

impl Settings {
    pub fn gather(
        name: &ClusterName,
        node: &ControlPlane,
        configuration: &Value,
        local_etcd: Value,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let (repository, tag) = split_image(node.api_server.image());
        // An image tag has "_" where the version has "+".
        let version =
            tag.filter(|tag| tag.parse::<Version>().is_ok()).or(configuration["kubernetesVersion"].as_str());
        let version = version
            .context("neither the API server's image nor kubeadm-config has a version")?
            .replace('_', "+");
        let domain = configuration["networking"]["dnsDomain"].as_str().unwrap_or("cluster.local");

        let mut cluster = json!({
            "imageRepository": repository,
            "featureGates": configuration["featureGates"],
            "encryptionAlgorithm": configuration["encryptionAlgorithm"].as_str().filter(|it| *it != "RSA-2048"),
            "dns": {"imageRepository": configuration["dns"]["imageRepository"], "imageTag": configuration["dns"]["imageTag"]},
            "etcd": {"local": local_etcd},
        });
        let default_issuer = format!("https://kubernetes.default.svc.{domain}");
        for (component, field, pod) in node.components() {
            let mut carried = flags::carried(component, pod, node.address(), warnings);
            carried.retain(|flag| match (component, flag.name.as_str()) {
                (Component::KubeApiserver, "service-account-issuer") => flag.value != default_issuer,
                (Component::KubeControllerManager, "cluster-name") => flag.value != name.as_str(),
                _ => true,
            });
            cluster[field] = json!({
                "extraArgs": carried,
                "extraEnvs": flags::variables(component, pod, node.address(), warnings),
                "extraVolumes": volumes::extra(component, pod, warnings),
            });
        }
        cluster["apiServer"]["certSANs"] = json!(alternative_names(node, configuration, domain)?);
        if version.parse::<Version>()? < KUBEADM_V1BETA4 {
            drop_variables(&mut cluster, warnings);
        }

        let registration = kubelet::node_registration(node.address(), warnings)?;
        let port = node.api_server.flag("secure-port").and_then(|port| port.parse::<u16>().ok());
        let local_endpoint = json!({"bindPort": port.filter(|port| *port != endpoint::DEFAULT_PORT)});
        let ranges = |flag: Option<&str>, field: &str| {
            let ranges =
                flag.or(configuration["networking"][field].as_str()).filter(|ranges| !ranges.is_empty());
            json!({"cidrBlocks": ranges.map(|ranges| ranges.split(',').map(str::trim).collect::<Vec<_>>())})
        };
        Ok(Self {
            version,
            network: json!({
                "pods": ranges(node.controller_manager.flag("cluster-cidr"), "podSubnet"),
                "services": ranges(node.api_server.flag("service-cluster-ip-range"), "serviceSubnet"),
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

fn drop_variables(cluster: &mut Value, warnings: &mut Warnings) {
    for place in ["apiServer", "controllerManager", "scheduler", "etcd/local"] {
        let dropped = super::tree::take(cluster, &format!("/{place}/extraEnvs")).unwrap_or_default();
        for variable in items(&dropped) {
            warnings.add(format!(
                "{place}'s variable {} is not carried over: that needs Kubernetes 1.31",
                variable["name"]
            ));
        }
    }
}

/// The configured names, the legacy endpoint, and whatever else the serving certificate was given by hand.
fn alternative_names(node: &ControlPlane, configuration: &Value, domain: &str) -> Result<Vec<String>> {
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
    names.extend(endpoint::of_legacy_cluster(configuration)?.map(|endpoint| endpoint.host));
    names.sort();
    names.dedup();
    Ok(names)
}
