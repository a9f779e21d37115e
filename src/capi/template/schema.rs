//! The fields of a template's objects that are read or edited, in Cluster API's v1beta1 and v1beta2.
//!
//! The documents themselves stay untyped, so that their other fields pass through. Reading them into these
//! types first keeps a value of the wrong type from counting as absent, or from being overwritten.

use std::collections::BTreeMap;

use clients::kube::name_of;
use k8s_openapi::api::core::v1::EnvVar;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use planner::gate::cluster_api::{HostAndPort, Reference};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::capi::legacy::flags::Flag;

planner::partial_types! {
    /// The spec of a Cluster.
    pub struct Cluster {
        pub control_plane_endpoint: HostAndPort,
        pub control_plane_ref: Reference,
        pub infrastructure_ref: Reference,
        pub cluster_network: Network,
        pub topology: Option<Topology>,
    }

    pub struct Network {
        pub pods: Ranges,
        pub services: Ranges,
        pub service_domain: String,
    }

    pub struct Ranges {
        pub cidr_blocks: Vec<String>,
    }

    pub struct Topology {
        /// v1beta1's name for `classRef.name`.
        pub class: Option<String>,
        pub class_ref: Reference,
        pub variables: Vec<Variable>,
        pub control_plane: ControlPlaneTopology,
    }

    pub struct ControlPlaneTopology {
        pub metadata: ObjectMeta,
        pub replicas: Option<usize>,
        pub variables: Overrides,
    }

    pub struct Overrides {
        pub overrides: Vec<Variable>,
    }

    /// A topology variable. It has a `value` in a Cluster, and a `schema` in a ClusterClass.
    pub struct Variable {
        pub name: String,
        pub value: Value,
        pub schema: Map<String, Value>,
    }

    /// The part of a KubeadmControlPlane's spec that `ControlPlaneSpec` leaves out, or untyped.
    pub struct Kubeadm {
        pub version: String,
        pub kubeadm_config_spec: ConfigSpec,
    }

    pub struct ConfigSpec {
        pub format: String,
        pub files: Vec<File>,
        pub boot_commands: Vec<String>,
        pub pre_kubeadm_commands: Vec<String>,
        pub post_kubeadm_commands: Vec<String>,
        pub cluster_configuration: ClusterConfiguration,
        pub init_configuration: NodeConfiguration,
        pub join_configuration: NodeConfiguration,
    }

    pub struct File {
        pub path: String,
        pub encoding: String,
        pub content: String,
        pub content_from: FileSource,
    }

    pub struct FileSource {
        pub secret: Option<SecretKey>,
    }

    pub struct SecretKey {
        pub name: String,
        pub key: String,
    }

    /// These settings are merged untyped, so the private fields only have their types checked.
    pub struct ClusterConfiguration {
        pub control_plane_endpoint: String,
        api_server: Component,
        controller_manager: Component,
        scheduler: Component,
        dns: Component,
        etcd: Etcd,
        feature_gates: BTreeMap<String, bool>,
        image_repository: String,
    }

    struct Etcd {
        local: Component,
    }

    struct Component {
        extra_args: Option<Arguments>,
        extra_envs: Vec<EnvVar>,
        extra_volumes: Vec<BTreeMap<String, Value>>,
        #[serde(rename = "certSANs")]
        cert_sans: Vec<String>,
        image_tag: String,
        data_dir: String,
    }

    /// An `initConfiguration`, a `joinConfiguration`, or the latter's `controlPlane`.
    pub struct NodeConfiguration {
        pub node_registration: NodeRegistration,
        #[serde(rename = "localAPIEndpoint")]
        pub local_api_endpoint: LocalEndpoint,
        pub control_plane: Option<Box<NodeConfiguration>>,
        pub patches: BTreeMap<String, String>,
        pub skip_phases: Option<Vec<String>>,
    }

    #[derive(PartialEq)]
    pub struct NodeRegistration {
        pub kubelet_extra_args: Option<Arguments>,
    }

    pub struct LocalEndpoint {
        pub bind_port: Option<u16>,
    }

    /// The spec of a ClusterResourceSet or a HelmChartProxy.
    pub struct AddOn {
        pub cluster_selector: Option<LabelSelector>,
        pub resources: Vec<Reference>,
        pub chart_name: String,
    }

    pub struct List {
        pub items: Vec<Value>,
    }

    pub struct Secret {
        pub data: BTreeMap<String, String>,
        pub string_data: BTreeMap<String, String>,
    }
}

/// Flags: a mapping in v1beta1, and a list in v1beta2.
#[derive(Debug, Clone, PartialEq, Deserialize, serde::Serialize)]
#[serde(untagged, expecting = "expected a mapping or a list of names and values, with every value in quotes")]
pub enum Arguments {
    Mapping(BTreeMap<String, String>),
    List(Vec<Flag>),
}

pub fn refers_to(reference: &Reference, object: &Value) -> bool {
    object["kind"] == *reference.kind && name_of(object) == reference.name
}

impl Topology {
    pub fn class_name(&self) -> &str {
        self.class.as_ref().filter(|_| self.class_ref.name.is_empty()).unwrap_or(&self.class_ref.name)
    }
}
