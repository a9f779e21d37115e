//! The fields of the built-in kinds that bear on scheduling, as protobuf and as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::handoff::cluster::objects::{self, HostPath, NodeSelector, partial_object};

partial_object!(Metadata {
    #[prost(string, tag = "1")] name: String,
    #[prost(string, tag = "3")] namespace: String,
    #[prost(string, tag = "5")] uid: String,
    #[prost(message, optional, tag = "9")] deletion_timestamp: Option<Present>,
    #[prost(message, repeated, tag = "13")] owner_references: Vec<Owner>,
    #[prost(message, repeated, tag = "17")] managed_fields: Vec<Manager>,
});
partial_object!(Owner {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    uid: String,
    #[prost(bool, tag = "6")]
    controller: bool,
});
partial_object!(Manager {
    #[prost(message, required, tag = "7")]
    #[serde(deserialize_with = "as_text")]
    fields_v1: Fields,
});
partial_object!(Fields {
    #[prost(bytes = "vec", tag = "1")] json: Vec<u8>,
});
partial_object!(Condition {
    #[prost(string, tag = "1")]
    r#type: String,
    #[prost(string, tag = "2")]
    status: String,
});

/// A field of which only the presence counts.
#[derive(Clone, PartialEq, prost::Message, serde::Serialize)]
pub struct Present {}

partial_object!(Node {
    #[prost(message, required, tag = "1")]
    metadata: NodeMetadata,
    #[prost(message, required, tag = "2")]
    spec: NodeSpec,
    #[prost(message, required, tag = "3")]
    status: NodeStatus,
});
partial_object!(NodeMetadata {
    #[prost(string, tag = "1")] name: String,
    #[prost(btree_map = "string, string", tag = "11")] labels: BTreeMap<String, String>,
});
partial_object!(NodeSpec {
    #[prost(string, optional, tag = "3")] #[serde(rename = "providerID")] provider_id: Option<String>,
    #[prost(bool, tag = "4")] unschedulable: bool,
    #[prost(message, repeated, tag = "5")] taints: Vec<Taint>,
});
partial_object!(Taint {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
    #[prost(string, tag = "3")]
    effect: String,
});
partial_object!(NodeStatus {
    #[prost(message, repeated, tag = "4")] conditions: Vec<Condition>,
});

partial_object!(Volume {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: VolumeSpec,
});
partial_object!(VolumeSpec {
    #[prost(message, required, tag = "2")] #[serde(flatten)] source: VolumeSource,
    #[prost(message, optional, tag = "4")] claim_ref: Option<ClaimReference>,
    #[prost(message, required, tag = "9")] node_affinity: VolumeAffinity,
});
partial_object!(VolumeSource {
    #[prost(message, optional, tag = "3")] host_path: Option<HostPath>,
    #[prost(message, optional, tag = "20")] local: Option<Present>,
});
partial_object!(ClaimReference {
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(string, tag = "3")]
    name: String,
});
partial_object!(VolumeAffinity {
    #[prost(message, required, tag = "1")]
    required: NodeSelector,
});

partial_object!(Pod {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: objects::PodSpec,
    #[prost(message, required, tag = "3")]
    status: PodStatus,
});
partial_object!(PodStatus {
    #[prost(string, tag = "1")]
    phase: String,
});

partial_object!(
    /// A Deployment, a ReplicaSet or a ReplicationController.
    Replicated {
    #[prost(message, required, tag = "1")] metadata: Metadata,
    #[prost(message, required, tag = "2")] spec: ReplicatedSpec,
});
partial_object!(ReplicatedSpec {
    #[prost(int32, optional, tag = "1")] replicas: Option<i32>,
    #[prost(message, required, tag = "3")] template: objects::Pod,
});
partial_object!(StatefulSet {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: StatefulSetSpec,
});
partial_object!(StatefulSetSpec {
    #[prost(int32, optional, tag = "1")] replicas: Option<i32>,
    #[prost(message, required, tag = "3")] template: objects::Pod,
    #[prost(message, repeated, tag = "4")] volume_claim_templates: Vec<Claim>,
});
partial_object!(Claim {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
});
partial_object!(DaemonSet {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: DaemonSetSpec,
});
partial_object!(DaemonSetSpec {
    #[prost(message, required, tag = "2")]
    template: objects::Pod,
});
partial_object!(Job {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: JobSpec,
    #[prost(message, required, tag = "3")]
    status: JobStatus,
});
partial_object!(JobSpec {
    #[prost(message, required, tag = "6")]
    template: objects::Pod,
    #[prost(bool, tag = "10")]
    suspend: bool,
});
partial_object!(JobStatus {
    #[prost(message, repeated, tag = "1")] conditions: Vec<Condition>,
});
partial_object!(CronJob {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: CronJobSpec,
});
partial_object!(CronJobSpec {
    #[prost(message, required, tag = "5")]
    job_template: Job,
});

impl Condition {
    pub fn is(&self, kind: &str) -> bool {
        self.r#type == kind && self.status == "True"
    }
}

impl<'de> Deserialize<'de> for Present {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde::de::IgnoredAny::deserialize(from).map(|_| Self {})
    }
}

fn as_text<'de, D: Deserializer<'de>>(from: D) -> Result<Fields, D::Error> {
    Ok(Fields { json: Value::deserialize(from)?.to_string().into() })
}
