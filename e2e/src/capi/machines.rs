//! Machines that no controller has made.

use anyhow::Result;
use serde_json::{Value, json};

use super::{ApiVersion, CLUSTER, Management};

impl Management {
    /// A control-plane Machine, as its provider reports it. Its finalizer keeps it once it is deleted.
    pub async fn create_machine(&self, name: &str, address: &str) -> Result<()> {
        let labels = json!({"cluster.x-k8s.io/cluster-name": CLUSTER, "cluster.x-k8s.io/control-plane": ""});
        let machine = json!({
            "apiVersion": format!("cluster.x-k8s.io/{}", self.version),
            "kind": "Machine",
            "metadata": {"name": name, "labels": labels, "finalizers": ["machine.cluster.x-k8s.io"]},
            "spec": {
                "clusterName": CLUSTER,
                "version": "v1.34.3",
                "bootstrap": {"configRef": self.reference("bootstrap", "KubeadmConfig", name), "dataSecretName": name},
                "infrastructureRef": self.reference("infrastructure", "DevMachine", name),
            },
        });
        self.client.create(&self.resource("machines"), &machine).await?;
        let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": address}]}});
        self.patch("machines", &format!("{name}/status"), &status).await
    }

    pub fn reference(&self, group: &str, kind: &str, name: &str) -> Value {
        let group = format!("{group}.cluster.x-k8s.io");
        match self.version {
            ApiVersion::V1beta1 => {
                json!({"apiVersion": format!("{group}/v1beta1"), "kind": kind, "name": name})
            }
            ApiVersion::V1beta2 => json!({"apiGroup": group, "kind": kind, "name": name}),
        }
    }
}
