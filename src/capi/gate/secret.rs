//! The gate itself: a kubeconfig Secret that leads nowhere.

use clients::yaml;
use planner::gate::GATE_ANNOTATION;
use serde_json::{Value, json};

use crate::capi::{ClusterName, SecretPurpose, secret_object};

pub fn closed(cluster: &ClusterName) -> Value {
    let name = cluster.as_str();
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": "https://etcd-handoff-gate.invalid"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "users": [{"name": name, "user": {}}],
        "current-context": name,
    });
    let data = [("value", yaml::to_string(&kubeconfig).into_bytes())];
    let mut secret = secret_object::secret(cluster, SecretPurpose::Kubeconfig, data);
    secret["metadata"]["annotations"] = json!({GATE_ANNOTATION: "closed"});
    secret
}
