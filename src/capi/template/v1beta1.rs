//! Rewrites what this program itself generates from v1beta2 to v1beta1. A provider's documents
//! are never converted: they keep the version that they came in.

use clients::kubeadm::cluster_config::arguments;
use serde_json::{Value, json};

use super::tree::take;
use crate::capi::ApiVersion;

/// Converts a Cluster or a KubeadmControlPlane, or a part of one.
pub fn convert(value: &mut Value) {
    if let Some(reference) = take(value, "/machineTemplate/spec/infrastructureRef") {
        take(value, "/machineTemplate/spec");
        value["machineTemplate"]["infrastructureRef"] = reference;
    }
    let Some(fields) = value.as_object_mut() else { return };
    if let Some(Value::String(group)) = fields.shift_remove("apiGroup") {
        fields.shift_insert(0, "apiVersion".into(), json!(format!("{group}/{}", ApiVersion::V1beta1)));
    }
    for (key, field) in fields {
        match (key.as_str(), &*field) {
            ("apiVersion", Value::String(version)) => *field = json!(version.replace("/v1beta2", "/v1beta1")),
            ("extraArgs" | "kubeletExtraArgs", Value::Array(_)) => {
                *field = Value::from_iter(arguments(field))
            }
            _ => convert(field),
        }
    }
}
