//! What a new control plane boots with: the kubeadm config as Cluster API renders it, its files and its commands.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::files::Files;
use crate::capi::legacy::ControlPlane;
use crate::capi::template::documents::Documents;
use crate::handoff::checks::NewDisk;
use crate::kube::{items, name_of};
use crate::kubeadm::cluster_config::arguments;
use crate::kubeadm::init_config::{InitConfig, text};
use crate::version::Version;

/// Stands in where the provider has yet to create the endpoint.
const ENDPOINT_TO_COME: &str = "made-by-the-provider.invalid:6443";
const FIRST_WITH_V1BETA4: Version = Version::new(1, 31, 0);
/// Those that mean the same to kubeadm as to Cluster API.
const CLUSTER_FIELDS: &str =
    "apiServer certificatesDir controllerManager dns etcd featureGates imageRepository scheduler";

const V1BETA1_OVERRIDES: [&str; 5] = [
    "/clusterName",
    "/kubernetesVersion",
    "/networking/dnsDomain",
    "/networking/podSubnet",
    "/networking/serviceSubnet",
];
/// Places in the initConfiguration, and in the joinConfiguration.
const OF_BOTH_ROLES: [(&str, &str); 3] = [
    ("/localAPIEndpoint/bindPort", "/controlPlane/localAPIEndpoint/bindPort"),
    ("/nodeRegistration/kubeletExtraArgs", "/nodeRegistration/kubeletExtraArgs"),
    ("/patches/directory", "/patches/directory"),
];

pub struct Machines {
    pub config: InitConfig,
    pub files: Files,
    pub commands: Vec<String>,
}

impl Machines {
    pub fn of(documents: &Documents, node: &ControlPlane) -> Result<Self> {
        let config = render(documents, node.address().map(|it| it.to_string()))
            .context("kubeadm could not use the config that Cluster API would render from the template")?;
        let spec = &documents.pair().1["spec"]["kubeadmConfigSpec"];
        let commands = ["bootCommands", "preKubeadmCommands"].iter().flat_map(|field| items(&spec[field]));
        Ok(Self {
            config,
            files: Files::of(documents, node)?,
            commands: commands.filter_map(Value::as_str).map(Into::into).collect(),
        })
    }

    /// Where a machine may boot with something other than [`Self::config`], which alone is judged.
    pub fn doubts(&self, documents: &Documents) -> Vec<String> {
        let spec = &documents.pair().1["spec"]["kubeadmConfigSpec"];
        let overrides = V1BETA1_OVERRIDES.into_iter().filter_map(|pointer| {
            let given = spec["clusterConfiguration"].pointer(pointer).and_then(text)?;
            let judged = self.config.cluster().pointer(pointer).and_then(text).unwrap_or("none");
            (given != judged).then(|| {
                format!(
                    "clusterConfiguration{} is {given}, which Cluster API before 1.11 uses in place of {judged}; remove it",
                    pointer.replace('/', ".")
                )
            })
        });
        let of = |role: &str, pointer| spec.pointer(&format!("/{role}{pointer}")).unwrap_or(&Value::Null);
        let differs =
            |(of_init, of_join): &_| of("initConfiguration", *of_init) != of("joinConfiguration", *of_join);
        let differences = OF_BOTH_ROLES.into_iter().filter(differs).map(|(_, of_join)| {
            format!(
                "joinConfiguration{} differs from the initConfiguration's, so machines that join later differ from this plan",
                of_join.replace('/', ".")
            )
        });
        overrides.chain(differences).collect()
    }

    pub fn disk(&self) -> NewDisk {
        // A script among the files may write others.
        let scripts = self.files.contents.values().flatten().filter(|content| content.starts_with(b"#!"));
        let scripts = scripts.map(|script| String::from_utf8_lossy(script).into_owned());
        NewDisk::FromTemplate {
            files: self.files.contents.clone(),
            commands: self.commands.iter().cloned().chain(scripts).collect(),
        }
    }
}

/// Leaves out what only the machine can fill in. `address` stands in for the machine's own.
fn render(documents: &Documents, address: Option<String>) -> Result<InitConfig> {
    let (cluster, control_plane) = documents.pair();
    let (spec, version) = (&control_plane["spec"]["kubeadmConfigSpec"], &control_plane["spec"]["version"]);
    let parsed = version.as_str().and_then(|text| text.parse::<Version>().ok());
    let is_v1beta4 = parsed.with_context(|| {
        format!(
            "its version is {version}; give the file as it will be applied, with every variable filled in"
        )
    })? >= FIRST_WITH_V1BETA4;
    let api_version = if is_v1beta4 { "kubeadm.k8s.io/v1beta4" } else { "kubeadm.k8s.io/v1beta3" };

    let given = spec["clusterConfiguration"].as_object().into_iter().flatten();
    let is_shared = |field: &str| {
        CLUSTER_FIELDS.split(' ').any(|it| it == field) || (is_v1beta4 && field == "encryptionAlgorithm")
    };
    let mut settings = Value::Object(
        given
            .filter(|(field, _)| is_shared(field))
            .map(|(field, value)| (field.clone(), value.clone()))
            .collect(),
    );
    settings["networking"] = json!({});
    let network = &cluster["spec"]["clusterNetwork"];
    let blocks = |kind: &str| {
        crate::text::joined(items(&network[kind]["cidrBlocks"]).iter().filter_map(Value::as_str), ",")
    };
    let domain = network["serviceDomain"].as_str().unwrap_or_default().to_owned();
    for (field, value) in
        [("podSubnet", blocks("pods")), ("serviceSubnet", blocks("services")), ("dnsDomain", domain)]
    {
        if !value.is_empty() {
            settings["networking"][field] = value.into();
        }
    }
    settings["apiVersion"] = api_version.into();
    settings["kind"] = "ClusterConfiguration".into();
    settings["kubernetesVersion"] = version.clone();
    settings["clusterName"] = name_of(cluster).into();
    settings["controlPlaneEndpoint"] =
        documents.endpoint().map_or(ENDPOINT_TO_COME.into(), |it| it.to_string()).into();

    let given = &spec["initConfiguration"];
    let mut init = json!({
        "apiVersion": api_version,
        "kind": "InitConfiguration",
        "nodeRegistration": {"kubeletExtraArgs": given["nodeRegistration"]["kubeletExtraArgs"]},
        "localAPIEndpoint": {
            "advertiseAddress": address,
            "bindPort": given["localAPIEndpoint"]["bindPort"],
        },
        "patches": given["patches"],
        "skipPhases": given["skipPhases"],
    });
    for document in [&mut settings, &mut init] {
        adapt(document, is_v1beta4)?;
    }
    InitConfig::parse(
        format!("{}---\n{}", crate::yaml::to_string(&settings), crate::yaml::to_string(&init)).as_bytes(),
    )
}

/// Gives flags the shape of this kubeadm, whichever they have in Cluster API's version.
fn adapt(value: &mut Value, is_v1beta4: bool) -> Result<()> {
    let Some(fields) = value.as_object_mut() else { return Ok(()) };
    fields.retain(|name, field| !field.is_null() && name != "timeoutForControlPlane");
    for (name, field) in fields {
        if name.ends_with("xtraArgs") {
            let (given, count) =
                (arguments(field), field.as_object().map_or(items(field).len(), |it| it.len()));
            anyhow::ensure!(given.len() == count, "every value in {name} must be text; put it in quotes");
            *field = match is_v1beta4 {
                true => given.iter().map(|(name, value)| json!({"name": name, "value": value})).collect(),
                false => {
                    Value::Object(given.iter().map(|(name, value)| ((*name).into(), json!(value))).collect())
                }
            };
        } else if let Some(names) = field.as_array_mut().filter(|_| name.ends_with("SANs")) {
            names.retain(|name| {
                !name.as_str().is_some_and(|name| crate::text::has_placeholder(name) || name.contains('_'))
            });
        } else {
            adapt(field, is_v1beta4)?;
        }
    }
    Ok(())
}
