//! Two real API servers for `open-gate`, with the test in the place of Cluster API's controllers.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::Resource;
use lab::capi::ApiVersion;
use lab::capi::Management;
use lab::loopback::{ApiServer, ApiServerSpec, Etcd};
use lab::pki::Pair;
use serde_json::{Value, json};

use super::operator::patched;
use super::signing::store;
use super::templates::filled_in;

const HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/etcd-handoff";
/// On loopback, since the product looks for etcd at a Machine's address, and these tests have no network of their own.
pub const MACHINE_ADDRESS: &str = "127.0.0.9";

pub struct Clusters {
    pub management: Management,
    pub workload: ApiServer,
}

pub fn gate() -> Value {
    json!({"metadata": {"name": "prod-kubeconfig", "annotations": {"etcd-handoff/gate": "closed"}}})
}

/// Conditions that are true.
pub fn conditions(kinds: &[&str]) -> Value {
    let condition = |kind| json!({"type": kind, "status": "True", "reason": "Fine", "message": "fine", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    kinds.iter().map(condition).collect()
}

pub fn healthy() -> Value {
    json!({"conditions": conditions(&["NodeHealthy", "EtcdMemberHealthy", "APIServerPodHealthy"])})
}

/// The Machine for which admission is closed, or null.
pub async fn closed_for(etcd: &Etcd) -> Result<Value> {
    let key =
        etcd.etcdctl(0, &["get", "--print-value-only", "/etcd-handoff/admission-closed"]).await?.ok()?;
    Ok(key.json()["machine"].clone())
}

impl Clusters {
    /// A Cluster with neither Secrets nor Machines. Its hook names `etcd_endpoint`.
    pub async fn new(etcd: &Etcd, etcd_endpoint: &str) -> Result<Self> {
        Self::of(ApiVersion::V1beta2, etcd, etcd_endpoint).await
    }

    pub async fn of(version: ApiVersion, etcd: &Etcd, etcd_endpoint: &str) -> Result<Self> {
        let flags = vec!["--disable-admission-plugins=ServiceAccount".into()];
        let workload = ApiServer::start(etcd, ApiServerSpec { flags, ..ApiServerSpec::default() }).await?;
        let management = Management::with_schemas_up_to(version).await?;
        let host = workload.client.access().server.host_str();
        let template = match version {
            ApiVersion::V1beta1 => "cluster-template-v1beta1.yaml",
            ApiVersion::V1beta2 => "cluster-template.yaml",
        };
        let objects = filled_in(template)?.replace("10.0.0.3,[fd00::4]:2379", etcd_endpoint);
        let objects =
            patched(&objects, "Cluster", &json!({"spec": {"controlPlaneEndpoint": {"host": host}}}))?;
        let objects = patched(&objects, "KubeadmControlPlane", &json!({"spec": {"replicas": 1}}))?;
        management.kubectl(&["create", "-f", "-"], &objects).await?.ok()?;
        Ok(Self { management, workload })
    }

    pub async fn create_authorities(&self, etcd: &Etcd) -> Result<()> {
        for (name, Pair { certificate, key }) in
            [("prod-ca", &self.workload.authority), ("prod-etcd", &etcd.authority)]
        {
            let data = json!({"tls.crt": BASE64_STANDARD.encode(certificate), "tls.key": BASE64_STANDARD.encode(key)});
            self.create_secret(&json!({"metadata": {"name": name}, "data": data})).await?;
        }
        Ok(())
    }

    pub async fn create_secret(&self, secret: &Value) -> Result<()> {
        self.management.client.create(&self.management.resource("secrets"), secret).await.map(drop)
    }

    /// Once deleted, it stays until [`Self::tear_down`].
    pub async fn create_machine(&self, name: &str) -> Result<()> {
        self.management.create_machine(name, MACHINE_ADDRESS).await
    }

    pub async fn set_machine_status(&self, name: &str, status: Value) -> Result<()> {
        self.management.patch("machines", &format!("{name}/status"), &json!({"status": status})).await
    }

    /// As the Machine controller does, once the Machine is deleted and no hook holds it.
    pub async fn tear_down(&self, name: &str) -> Result<()> {
        lab::wait::until_true("the Machine to be deleted and released", async || {
            let annotations =
                self.management.get("machines", name).await?["metadata"]["annotations"].to_string();
            Ok(self.is_deleting(name).await? && !annotations.contains("pre-terminate"))
        })
        .await?;
        let finalized = json!({"metadata": {"finalizers": null}});
        self.management.patch("machines", name, &finalized).await
    }

    pub async fn publish(&self, address: &str, completed_at: &str, legacy_nodes: Value) -> Result<()> {
        let result = json!({
            "format": 1, "clusterId": "1", "completedAt": completed_at, "nodeName": "new", "nodeAddress": address,
            "memberId": "2", "removedMembers": [], "legacyNodes": legacy_nodes, "snapshots": [],
        });
        self.write_signed("etcd-handoff", "result.json", &result).await
    }

    /// A new one in the adopted cluster's `kube-system`.
    pub async fn set_config_map(&self, name: &str, key: &str, value: &Value) -> Result<()> {
        let all = Resource::new("v1", "configmaps").within("kube-system");
        self.workload.client.delete(&all.named(name), None).await?;
        self.write_signed(name, key, value).await
    }

    async fn write_signed(&self, name: &str, key: &str, value: &Value) -> Result<()> {
        let ApiServer { client, authority, .. } = &self.workload;
        store(client, name, key.trim_end_matches(".json"), value, Some(&authority.key)).await.map(drop)
    }

    pub async fn refusals(&self, arguments: &[&str]) -> Result<Vec<String>> {
        Ok(self.management.open_gate(arguments).await?.exited(3)?.refusals())
    }

    pub async fn kill_after(&self, point: &str, arguments: &[&str]) -> Result<()> {
        self.management.kill_open_gate_after(point, arguments).await.map(drop)
    }

    pub async fn is_closed(&self) -> Result<bool> {
        Ok(self
            .management
            .client
            .get(&self.management.resource("secrets").named("prod-kubeconfig"))
            .await?
            .is_some())
    }

    pub async fn is_protected(&self, machine: &str) -> Result<bool> {
        Ok(self.management.get("machines", machine).await?["metadata"]["annotations"][HOOK].is_string())
    }

    pub async fn is_deleting(&self, machine: &str) -> Result<bool> {
        Ok(self.management.get("machines", machine).await?["metadata"]["deletionTimestamp"].is_string())
    }
}
