//! A Secret that belongs to a Cluster, as Cluster API expects it.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};

use super::{CLUSTER_NAME_LABEL, ClusterName, SecretPurpose};

/// Opaque, so that KubeadmControlPlane does not take ownership and delete it along with the Cluster.
pub fn secret(
    cluster: &ClusterName,
    purpose: SecretPurpose,
    data: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>,
) -> Value {
    let data: Map<_, _> =
        data.into_iter().map(|(key, bytes)| (key.into(), json!(BASE64_STANDARD.encode(bytes)))).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": cluster.secret(purpose), "labels": {CLUSTER_NAME_LABEL: cluster.as_str()}},
        "type": "Opaque",
        "data": data,
    })
}
