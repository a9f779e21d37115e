//! What a new control plane boots with: the kubeadm config as Cluster API renders it, its files and its commands.

use anyhow::{Context, Result};
use clients::kubeadm::cluster_config::arguments;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::yaml;
use planner::text::has_placeholder;
use planner::version::Version;
use serde_json::{Value, json};

use super::files::Files;
use crate::capi::allowlist::setting::is_listed;
use crate::capi::legacy::ControlPlane;
use crate::capi::template::documents::Documents;
use crate::capi::template::schema::{ConfigSpec, Network};
use crate::capi::template::view::View;
use crate::handoff::checks::NewDisk;

/// A placeholder for an endpoint that the provider has yet to create.
const PLACEHOLDER_ENDPOINT: &str = "made-by-the-provider.invalid:6443";
/// The first Kubernetes whose kubeadm has v1beta4, and with it `extraEnvs` and `encryptionAlgorithm`.
pub const KUBEADM_V1BETA4: Version = Version::new(1, 31, 0);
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
    /// Warnings about settings in which a machine may differ from `config`, which is all that is checked.
    pub caveats: Vec<String>,
}

impl Bootstrap {
    pub fn of(documents: &Documents, node: &ControlPlane) -> Result<Self> {
        let view = documents.view()?;
        let given = &view.control_plane.spec.kubeadm_config_spec["clusterConfiguration"];
        let config = render(&view, given, node.address().map(|it| it.to_string()))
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
        Ok(Self { files: Files::of(documents, &view, node)?, view, config, caveats })
    }

    pub fn commands(&self) -> impl Iterator<Item = &String> {
        self.view.config_spec.boot_commands.iter().chain(&self.view.config_spec.pre_kubeadm_commands)
    }

    pub fn disk(&self) -> NewDisk {
        // A script among the files may write others.
        let scripts = self.files.contents.values().flatten().filter(|content| content.starts_with(b"#!"));
        let scripts = scripts.map(|script| String::from_utf8_lossy(script).into_owned());
        NewDisk::FromTemplate {
            files: self.files.contents.clone(),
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
fn render(view: &View, given: &Value, address: Option<String>) -> Result<InitConfig> {
    let version = &view.version;
    let is_v1beta4 = version.parse::<Version>().ok().with_context(|| {
        format!(
            "its version is {version:?}; give the file as it will be applied, with every variable filled in"
        )
    })? >= KUBEADM_V1BETA4;
    let api_version = if is_v1beta4 { "kubeadm.k8s.io/v1beta4" } else { "kubeadm.k8s.io/v1beta3" };

    let Network { pods, services, service_domain } = &view.cluster.spec.cluster_network;
    let [pods, services, domain] =
        [pods.cidr_blocks.join(","), services.cidr_blocks.join(","), service_domain.clone()]
            .map(|value| Some(value).filter(|it| !it.is_empty()));
    let mut cluster = json!({
        "apiVersion": api_version,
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
    let given = &view.config_spec.init_configuration;
    let init = json!({
        "apiVersion": api_version,
        "kind": "InitConfiguration",
        "nodeRegistration": {"kubeletExtraArgs": given.node_registration.kubelet_extra_args},
        "localAPIEndpoint": {"advertiseAddress": address, "bindPort": given.local_api_endpoint.bind_port},
        "patches": Some(&given.patches).filter(|it| !it.is_empty()),
        "skipPhases": given.skip_phases,
    });
    let documents = [cluster, init].map(|mut document| {
        adapt(&mut document, is_v1beta4);
        yaml::Document::new(document)
    });
    InitConfig::parse(yaml::join(&documents).as_bytes())
}

/// Converts `extraArgs` to the form of this kubeadm version, and drops what only a machine can fill in.
fn adapt(value: &mut Value, is_v1beta4: bool) {
    let Some(fields) = value.as_object_mut() else { return };
    fields.retain(|name, field| !field.is_null() && name != "timeoutForControlPlane");
    for (name, field) in fields {
        if name.ends_with("xtraArgs") {
            let given = arguments(field).into_iter();
            *field = match is_v1beta4 {
                true => given.map(|(name, value)| json!({"name": name, "value": value})).collect(),
                false => given.collect(),
            };
        } else if let Some(names) = field.as_array_mut().filter(|_| name.ends_with("SANs")) {
            names.retain(|name| !name.as_str().is_some_and(|it| has_placeholder(it) || it.contains('_')));
        } else {
            adapt(field, is_v1beta4);
        }
    }
}
