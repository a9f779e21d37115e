//! The file that `kubeadm init --config` reads, in v1beta3 or v1beta4.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster_config::{ExtraVolume, arguments, extra_arg};
use super::{ETCD_DATA, PKI, block};
use crate::kube::items;
use crate::yaml::{self, Document};

/// cloud-init's path for `init`, Ignition's for both roles, and cloud-init's for `join`.
pub const USUAL_PATHS: [&str; 3] =
    ["/run/kubeadm/kubeadm.yaml", "/etc/kubeadm.yml", "/run/kubeadm/kubeadm-join-config.yaml"];

const V1BETA3: &str = "kubeadm.k8s.io/v1beta3";
const V1BETA4: &str = "kubeadm.k8s.io/v1beta4";
const INIT: &str = "InitConfiguration";
const CLUSTER: &str = "ClusterConfiguration";
const JOIN: &str = "JoinConfiguration";

/// The fields that are read or edited, with the shape that each must have.
const SHAPES: &[(&str, &str, Shape)] = &[
    (INIT, "/nodeRegistration", Shape::Mapping),
    (INIT, "/nodeRegistration/name", Shape::Text),
    (INIT, "/localAPIEndpoint", Shape::Mapping),
    (INIT, "/localAPIEndpoint/advertiseAddress", Shape::Text),
    (INIT, "/localAPIEndpoint/bindPort", Shape::Port),
    (INIT, "/patches", Shape::Mapping),
    (INIT, "/patches/directory", Shape::Text),
    (INIT, "/skipPhases", Shape::List),
    (INIT, "/timeouts", Shape::Mapping),
    (CLUSTER, "/apiServer", Shape::Mapping),
    (CLUSTER, "/apiServer/certSANs", Shape::List),
    (CLUSTER, "/apiServer/extraArgs", Shape::Arguments),
    (CLUSTER, "/apiServer/extraVolumes", Shape::Volumes),
    (CLUSTER, "/controllerManager/extraVolumes", Shape::Volumes),
    (CLUSTER, "/scheduler/extraVolumes", Shape::Volumes),
    (CLUSTER, "/certificatesDir", Shape::Text),
    (CLUSTER, "/controlPlaneEndpoint", Shape::Text),
    (CLUSTER, "/kubernetesVersion", Shape::Text),
    (CLUSTER, "/networking", Shape::Mapping),
    (CLUSTER, "/etcd", Shape::Mapping),
    (CLUSTER, "/etcd/local", Shape::Mapping),
    (CLUSTER, "/etcd/local/dataDir", Shape::Text),
    (CLUSTER, "/etcd/local/imageTag", Shape::Text),
    (CLUSTER, "/etcd/local/extraArgs", Shape::Arguments),
];

#[derive(Clone, Copy, strum::Display)]
enum Shape {
    #[strum(to_string = "a mapping")]
    Mapping,
    #[strum(to_string = "a list")]
    List,
    #[strum(to_string = "text; put it in quotes")]
    Text,
    #[strum(to_string = "a port number")]
    Port,
    #[strum(
        to_string = "a mapping (v1beta3) or a list of names and values (v1beta4), with every value in quotes"
    )]
    Arguments,
    #[strum(to_string = "a list of volumes whose name, hostPath, mountPath and pathType are text")]
    Volumes,
}

impl Shape {
    fn fits(self, value: &Value, v1beta4: bool) -> bool {
        let text = |value: &Value| value.is_string() || value.is_null();
        match (self, value) {
            (_, Value::Null) | (Self::Mapping, Value::Object(_)) | (Self::List, Value::Array(_)) => true,
            (Self::Text, Value::String(_)) => true,
            (Self::Port, port) => port.as_u64().is_some_and(|port| u16::try_from(port).is_ok()),
            (Self::Arguments, Value::Object(map)) => !v1beta4 && map.values().all(text),
            (Self::Arguments, Value::Array(list)) => {
                v1beta4 && list.iter().all(|a| a["name"].is_string() && text(&a["value"]))
            }
            (Self::Volumes, volumes) => Vec::<ExtraVolume>::deserialize(volumes).is_ok(),
            _ => false,
        }
    }
}

#[derive(Debug, Clone)]
pub struct InitConfig {
    pub documents: Vec<Document>,
    init: usize,
    cluster: usize,
}

/// The config that the operator names, or the one at a usual path.
pub fn locate(given: Option<&Path>) -> Result<PathBuf> {
    let candidates = given.map_or(USUAL_PATHS.map(Path::new).to_vec(), |path| vec![path]);
    let found = candidates.iter().find(|path| block::exists(path)).with_context(|| {
        let paths = planner::text::joined(candidates.iter().map(|path| path.display()), " or ");
        format!("there is no kubeadm config at {paths}\n  fix: run this from preKubeadmCommands, or give --config FILE")
    })?;
    Ok(std::path::absolute(found)?)
}

/// Whether this is the config of a joining machine. When in doubt it is not, so that it gets blocked.
pub fn is_for_join(path: &Path) -> bool {
    let Ok(Some(contents)) = block::read(path) else { return false };
    match yaml::parse(&contents) {
        Ok(documents) => {
            let has = |kind| documents.iter().any(|document| document.kind() == kind);
            has(JOIN) && !has(INIT) && !has(CLUSTER)
        }
        Err(_) => {
            let text = String::from_utf8_lossy(&contents);
            text.contains(JOIN) && !text.contains(INIT) && !text.contains(CLUSTER)
        }
    }
}

impl InitConfig {
    pub fn load(path: &Path) -> Result<Self> {
        let contents = block::read(path)?
            .with_context(|| format!("there is no kubeadm config at {}", path.display()))?;
        Self::parse(&contents).map_err(|error| {
            anyhow::anyhow!(
                "cannot use the kubeadm config {}: {error:#}\n  fix: correct the file, or the template that wrote it",
                path.display()
            )
        })
    }

    pub fn parse(contents: &[u8]) -> Result<Self> {
        let mut documents = yaml::parse(contents)?;
        let position = |documents: &[Document], kind: &str| {
            let mut found = (0..documents.len()).filter(|index| documents[*index].kind() == kind);
            let first = found.next();
            ensure!(found.next().is_none(), "it has more than one {kind}");
            Ok(first)
        };
        ensure!(
            documents.iter().all(|document| !document.kind().is_empty()),
            "one of its documents has no kind"
        );
        let cluster = position(&documents, CLUSTER)?.with_context(|| format!("it has no {CLUSTER}"))?;
        let api_version = documents[cluster].value["apiVersion"].clone();
        let init = position(&documents, INIT)?.unwrap_or_else(|| {
            documents.push(Document::new(json!({"apiVersion": api_version, "kind": INIT})));
            documents.len() - 1
        });

        for document in [&documents[cluster], &documents[init]] {
            let (kind, version) = (document.kind(), &document.value["apiVersion"]);
            ensure!(
                version == V1BETA3 || version == V1BETA4,
                "its {kind} is {version}, not {V1BETA3} or {V1BETA4}"
            );
            for (_, pointer, shape) in SHAPES.iter().filter(|(owner, ..)| *owner == kind) {
                if !document.value.pointer(pointer).is_none_or(|value| shape.fits(value, version == V1BETA4))
                {
                    bail!("{kind}{} must be {shape}", pointer.replace('/', "."));
                }
            }
        }
        let config = Self { documents, init, cluster };
        let address = text(&config.init()["localAPIEndpoint"]["advertiseAddress"]);
        if let Some(address) = address.filter(|address| address.parse::<IpAddr>().is_err()) {
            bail!("{INIT}.localAPIEndpoint.advertiseAddress is {address:?}, which is no IP address");
        }
        Ok(config)
    }

    pub fn init(&self) -> &Value {
        &self.documents[self.init].value
    }

    pub fn init_mut(&mut self) -> &mut Value {
        &mut self.documents[self.init].value
    }

    pub fn cluster(&self) -> &Value {
        &self.documents[self.cluster].value
    }

    pub fn cluster_mut(&mut self) -> &mut Value {
        &mut self.documents[self.cluster].value
    }

    pub fn init_is_v1beta4(&self) -> bool {
        self.init()["apiVersion"] == V1BETA4
    }

    pub fn node_name(&self) -> Option<String> {
        text(&self.init()["nodeRegistration"]["name"]).map(|name| name.trim().to_lowercase())
    }

    pub fn advertise_address(&self) -> Option<IpAddr> {
        let address = text(&self.init()["localAPIEndpoint"]["advertiseAddress"])?.parse::<IpAddr>().ok();
        address.filter(|address| !address.is_unspecified())
    }

    pub fn api_port(&self) -> u16 {
        let port = self.init()["localAPIEndpoint"]["bindPort"].as_u64().and_then(|port| port.try_into().ok());
        port.filter(|port| *port != 0).unwrap_or(6443)
    }

    /// The config's own KubeletConfiguration. Without one, a new machine takes the cluster's.
    pub fn kubelet(&self) -> Option<&Value> {
        self.documents.iter().find(|document| document.kind() == "KubeletConfiguration").map(|it| &it.value)
    }

    pub fn kubelet_args(&self) -> Vec<(&str, &str)> {
        arguments(&self.init()["nodeRegistration"]["kubeletExtraArgs"])
    }

    pub fn patch_directory(&self) -> Option<&str> {
        text(&self.init()["patches"]["directory"])
    }

    pub fn skips_phase(&self, phase: &str) -> bool {
        let parent = phase.split('/').next().unwrap_or(phase);
        items(&self.init()["skipPhases"]).iter().any(|skipped| skipped == phase || skipped == parent)
    }

    pub fn pki(&self) -> PathBuf {
        text(&self.cluster()["certificatesDir"]).unwrap_or(PKI).into()
    }

    pub fn etcd(&self) -> &Value {
        &self.cluster()["etcd"]["local"]
    }

    pub fn etcd_arg(&self, name: &str) -> Option<&str> {
        extra_arg(self.etcd(), name)
    }

    pub fn etcd_data(&self) -> PathBuf {
        text(&self.etcd()["dataDir"]).unwrap_or(ETCD_DATA).into()
    }

    pub fn api_server_arg(&self, name: &str) -> Option<&str> {
        extra_arg(&self.cluster()["apiServer"], name)
    }
}

/// A text field, unless it is empty: kubeadm takes that for unset.
pub fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_of_the_wrong_shape_is_named() {
        let head = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n";
        for (text, expected) in [
            (format!("{head}apiServer: []"), "ClusterConfiguration.apiServer must be a mapping"),
            (format!("{head}etcd: {{local: {{extraArgs: {{a: b}}}}}}"), "etcd.local.extraArgs must be"),
            (format!("{head}etcd: {{local: {{imageTag: 3.5}}}}"), "imageTag must be text"),
            (
                format!("{head}scheduler: {{extraVolumes: [/a]}}"),
                "scheduler.extraVolumes must be a list of volumes",
            ),
            (format!("{head}---\n{head}"), "more than one ClusterConfiguration"),
            (head.replace("v1beta4", "v1beta2"), "not kubeadm.k8s.io/v1beta3"),
            (format!("{head}---\njust text"), "has no kind"),
            (String::new(), "has no ClusterConfiguration"),
        ] {
            let error = InitConfig::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
