//! The legacy cluster's settings, in the shape of Cluster API's v1beta2.

use anyhow::Result;
use clients::kube::items;
use clients::kubeadm::init_config::text;
use clients::pki::Certificate;
use serde_json::{Value, json};

use super::tree::list_at;
use crate::capi::ClusterName;
use crate::capi::api_endpoint::DEFAULT_PORT;
use crate::capi::legacy::etcd::split_image;
use crate::capi::legacy::{Baseline, Carried, kubelet, patch};
use crate::capi::node_file::NodeFile;

/// A null or empty value in these fields means the default.
pub struct Settings {
    pub version: String,
    pub network: Value,
    pub config_spec: Value,
}

impl Settings {
    pub fn gather(
        name: &ClusterName,
        (baseline, carried): (&Baseline, &Carried),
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
        for (component, field, _) in node.components() {
            let mut settings = carried.settings_of(component);
            // kubeadm derives these two from the Cluster.
            let derived =
                [("service-account-issuer", default_issuer.as_str()), ("cluster-name", name.as_str())];
            settings.extra_args.retain(|flag| !derived.contains(&(&flag.name, &flag.value)));
            cluster[field] = json!(settings);
        }
        cluster["apiServer"]["certSANs"] = json!(alternative_names(baseline)?);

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

    /// Adds the patches to `files`, in each patch directory that the provider's `config_spec` has, or else in ours.
    pub fn add_patches(&mut self, patches: &[NodeFile], config_spec: &Value, secret: &str) {
        for (role, patch) in ["initConfiguration", "joinConfiguration"]
            .into_iter()
            .flat_map(|role| patches.iter().map(move |it| (role, it)))
        {
            let directory = text(&config_spec[role]["patches"]["directory"]).unwrap_or(patch::DIRECTORY);
            self.config_spec[role]["patches"]["directory"] = json!(directory);
            let mut entry = patch.entry(secret);
            entry["path"] = json!(patch.path.replacen(patch::DIRECTORY, directory.trim_end_matches('/'), 1));
            let files = list_at(&mut self.config_spec, &["files"]);
            if !files.contains(&entry) {
                files.push(entry);
            }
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
