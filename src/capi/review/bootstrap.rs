//! What a new control plane boots with: the kubeadm config as Cluster API renders it, its files and its commands.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clients::kubeadm::cluster_config::{V1BETA4_SINCE, convert};
use clients::kubeadm::init_config::{InitConfig, text};
use clients::yaml;
use planner::text::{has_placeholder, is_listed};
use planner::version::Version;
use serde_json::{Value, json};

use super::files::Files;
use crate::capi::legacy::{Carried, ControlPlane, SharedFile};
use crate::capi::template::documents::Documents;
use crate::capi::template::schema::{ConfigSpec, Network};
use crate::capi::template::view::View;
use crate::comparison::{NewPods, reach};
use crate::handoff::checks::{NewDisk, Planned};

/// A placeholder for an endpoint that the provider has yet to create.
const PLACEHOLDER_ENDPOINT: &str = "made-by-the-provider.invalid:6443";
/// The fields of a ClusterConfiguration that mean the same to kubeadm as to Cluster API.
const CLUSTER_FIELDS: &str =
    "apiServer certificatesDir controllerManager dns etcd featureGates imageRepository scheduler";
/// In v1beta1, these fields of the clusterConfiguration override what the Cluster says.
const V1BETA1_OVERRIDES: &str =
    "/clusterName /kubernetesVersion /networking/dnsDomain /networking/podSubnet /networking/serviceSubnet";

pub struct Bootstrap {
    pub view: View,
    pub config: InitConfig,
    pub files: Files,
    /// The CAs that Cluster API puts on the machine, from the Secrets of `generate secrets`.
    authorities: [(PathBuf, Option<Vec<u8>>); 2],
    /// Warnings about settings in which a machine may differ from `config`, which is all that is checked.
    pub caveats: Vec<String>,
}

impl Bootstrap {
    pub fn of(documents: &Documents, node: &ControlPlane, carried: &Carried) -> Result<Self> {
        let view = documents.view()?;
        let given = &view.control_plane.spec.kubeadm_config_spec["clusterConfiguration"];
        let config = render(&view, given, NewPods::unused_address(node.address()))
            .context("kubeadm could not use the config that Cluster API would render from the template")?;
        let overrides = V1BETA1_OVERRIDES.split(' ').filter_map(|pointer| {
            let given = given.pointer(pointer).and_then(text)?;
            let judged = config.cluster().pointer(pointer).and_then(text).unwrap_or("none");
            let field = pointer.replace('/', ".");
            (given != judged).then(|| format!(
                "clusterConfiguration{field} is {given}, which Cluster API before 1.11 uses in place of {judged}; remove it"
            ))
        });
        let caveats = overrides.chain(join_config_warnings(&view.config_spec)).collect();
        let authorities = [SharedFile::Ca, SharedFile::FrontProxyCa]
            .map(|name| (config.pki().join(name.to_string()), reach::read_here(&node.shared_file(name))));
        Ok(Self { files: Files::of(documents, &view, node, carried)?, view, config, authorities, caveats })
    }

    pub fn commands(&self) -> impl Iterator<Item = &String> {
        self.view.config_spec.boot_commands.iter().chain(&self.view.config_spec.pre_kubeadm_commands)
    }

    pub async fn planned(&self) -> Planned<'_> {
        Planned::of(&self.config, self.disk()).await
    }

    fn disk(&self) -> NewDisk {
        // A script among the files may write others.
        let scripts = self.files.contents.values().flatten().filter(|content| content.starts_with(b"#!"));
        let scripts = scripts.map(|script| String::from_utf8_lossy(script).into_owned());
        NewDisk::FromTemplate {
            files: self.authorities.iter().cloned().chain(self.files.contents.clone()).collect(),
            commands: self.commands().cloned().chain(scripts).collect(),
        }
    }
}

fn join_config_warnings(spec: &ConfigSpec) -> impl Iterator<Item = String> {
    let (init, join) = (&spec.init_configuration, &spec.join_configuration);
    let join_port = join.control_plane.as_ref().and_then(|it| it.local_api_endpoint.bind_port);
    let fields = [
        ("controlPlane.localAPIEndpoint.bindPort", init.local_api_endpoint.bind_port != join_port),
        ("nodeRegistration.kubeletExtraArgs", init.node_registration != join.node_registration),
        ("patches.directory", init.patches.get("directory") != join.patches.get("directory")),
    ];
    fields.into_iter().filter(|(_, differs)| *differs).map(|(field, _)| {
        format!("joinConfiguration.{field} differs from the initConfiguration's, so machines that join later differ from this plan")
    })
}

/// Renders kubeadm's config from the clusterConfiguration `given`. Values that only the machine can fill in are left
/// out, and `address` stands in for the machine's own.
fn render(view: &View, given: &Value, address: IpAddr) -> Result<InitConfig> {
    let version = &view.version;
    let is_v1beta4 = version.parse::<Version>().ok().with_context(|| {
        format!(
            "its version is {version:?}; give the file as it will be applied, with every variable filled in"
        )
    })? >= V1BETA4_SINCE;

    let Network { pods, services, service_domain } = &view.cluster.spec.cluster_network;
    let [pods, services, domain] =
        [pods.cidr_blocks.join(","), services.cidr_blocks.join(","), service_domain.clone()]
            .map(|value| Some(value).filter(|it| !it.is_empty()));
    let mut cluster = json!({
        "kind": "ClusterConfiguration",
        "kubernetesVersion": version,
        "clusterName": view.cluster.name(),
        "controlPlaneEndpoint": view.endpoint().map_or(PLACEHOLDER_ENDPOINT.into(), |it| it.to_string()),
        "networking": {"podSubnet": pods, "serviceSubnet": services, "dnsDomain": domain},
    });
    for (field, value) in given.as_object().into_iter().flatten() {
        if is_listed(CLUSTER_FIELDS, field) || (is_v1beta4 && field == "encryptionAlgorithm") {
            cluster[field] = value.clone();
        }
    }
    let days = given["certificateValidityPeriodDays"].as_u64().filter(|_| is_v1beta4);
    cluster["certificateValidityPeriod"] = json!(days.map(|days| format!("{}h", days.saturating_mul(24))));
    drop_placeholders(&mut cluster);
    let given = &view.config_spec.init_configuration;
    let init = json!({
        "kind": "InitConfiguration",
        "nodeRegistration": {"kubeletExtraArgs": given.node_registration.kubelet_extra_args},
        "localAPIEndpoint": {"advertiseAddress": address, "bindPort": given.local_api_endpoint.bind_port},
        "patches": Some(&given.patches).filter(|it| !it.is_empty()),
        "skipPhases": given.skip_phases,
    });
    let documents = [cluster, init].map(|mut document| {
        convert(&mut document, is_v1beta4);
        yaml::Document::new(document)
    });
    InitConfig::parse(yaml::join(&documents).as_bytes())
}

/// Drops the names that only a machine can fill in.
fn drop_placeholders(cluster: &mut Value) {
    for pointer in ["/apiServer/certSANs", "/etcd/local/peerCertSANs", "/etcd/local/serverCertSANs"] {
        if let Some(names) = cluster.pointer_mut(pointer).and_then(Value::as_array_mut) {
            names.retain(|name| !name.as_str().is_some_and(|it| has_placeholder(it) || it.contains('_')));
        }
    }
}
