//! The gate itself: a kubeconfig Secret that leads nowhere. While it exists, Cluster API cannot
//! reach the cluster, so it gives the first machine `kubeadm init` and removes no etcd member.

use serde_json::{Value, json};

use crate::capi::{ClusterName, SecretPurpose, secret_object};
use crate::yaml;

const MARKER: &str = "etcd-handoff/gate";
/// Set by `--give-up` before it deletes the Cluster. It holds etcd's endpoints, which a rerun can find nowhere else.
pub const GIVEN_UP: &str = "etcd-handoff/given-up";
const SERVER: &str = "https://etcd-handoff-gate.invalid";

pub fn secret(cluster: &ClusterName) -> Value {
    let name = cluster.as_str();
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": SERVER}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "users": [{"name": name, "user": {}}],
        "current-context": name,
    });
    let data = [("value", yaml::to_string(&kubeconfig).into_bytes())];
    let mut secret = secret_object::secret(cluster, SecretPurpose::Kubeconfig, data);
    secret["metadata"]["annotations"] = json!({MARKER: "closed"});
    secret
}

pub fn is_gate(secret: &Value) -> bool {
    secret["metadata"]["annotations"][MARKER] == "closed"
}

pub fn is_given_up(gate: &Value) -> bool {
    gate["metadata"]["annotations"][GIVEN_UP].is_string()
}
