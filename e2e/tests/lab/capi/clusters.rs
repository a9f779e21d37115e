//! Two real API servers for `open-gate`, with the test in the place of Cluster API's controllers.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_handoff::handoff::result::HandoffResult;
use lab::capi::{Management, resource};
use lab::loopback::{ApiServer, ApiServerSpec, Etcd};
use lab::pki::Pair;
use lab::process::{self, KILLED};
use serde_json::{Value, json};

use super::operator::{NAME, patched};
use super::templates::filled_in;

const HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/etcd-handoff";
pub const MACHINE_ADDRESS: &str = "10.0.0.9";

pub struct Clusters {
    pub management: Management,
    pub workload: ApiServer,
}

pub fn gate() -> Value {
    json!({"metadata": {"name": "prod-kubeconfig", "annotations": {"etcd-handoff/gate": "closed"}}})
}

impl Clusters {
    /// A Cluster with neither Secrets nor Machines. Its hook names `etcd_endpoint`.
    pub async fn new(etcd: &Etcd, etcd_endpoint: &str) -> Result<Self> {
        let flags = vec!["--disable-admission-plugins=ServiceAccount".into()];
        let workload = ApiServer::start(etcd, ApiServerSpec { flags, ..ApiServerSpec::default() }).await?;
        let management = Management::with_schemas().await?;
        let host = workload.client.access().server.host_str();
        let objects = filled_in("cluster-template.yaml")?.replace("10.0.0.3,[fd00::4]:2379", etcd_endpoint);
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
        self.management.client.create(&resource("secrets"), secret).await.map(drop)
    }

    /// Once deleted, it stays until [`Self::tear_down`].
    pub async fn create_machine(&self, name: &str) -> Result<()> {
        let labels = json!({"cluster.x-k8s.io/cluster-name": NAME, "cluster.x-k8s.io/control-plane": ""});
        let machine = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2",
            "kind": "Machine",
            "metadata": {"name": name, "labels": labels, "finalizers": ["machine.cluster.x-k8s.io"]},
            "spec": {
                "clusterName": NAME,
                "bootstrap": {"dataSecretName": name},
                "infrastructureRef": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "DevMachine", "name": name},
            },
        });
        self.management.client.create(&resource("machines"), &machine).await?;
        self.set_machine_status(
            name,
            json!({"addresses": [{"type": "InternalIP", "address": MACHINE_ADDRESS}]}),
        )
        .await
    }

    pub async fn set_machine_status(&self, name: &str, status: Value) -> Result<()> {
        let address = resource("machines").named(name).named("status");
        self.management.client.patch(&address, &json!({"status": status})).await.map(drop)
    }

    /// As the Machine controller does, once the Machine is deleted and no hook holds it.
    pub async fn tear_down(&self, name: &str) -> Result<()> {
        lab::wait::until_true("the Machine to be deleted and released", async || {
            Ok(self.is_deleting(name).await? && !self.is_protected(name).await?)
        })
        .await?;
        let finalized = json!({"metadata": {"finalizers": null}});
        self.management.client.patch(&resource("machines").named(name), &finalized).await.map(drop)
    }

    pub async fn publish(&self, address: &str, completed_at: &str, legacy_nodes: Value) -> Result<()> {
        let result: HandoffResult = serde_json::from_value(json!({
            "format": 1, "clusterId": "1", "completedAt": completed_at, "nodeName": "new", "nodeAddress": address,
            "memberId": "2", "removedMembers": [], "legacyNodes": legacy_nodes, "snapshots": [],
        }))?;
        self.workload
            .kubectl(&["apply", "-f", "-"], &result.to_config_map()?.to_string())
            .await?
            .ok()
            .map(drop)
    }

    pub async fn refusals(&self, arguments: &[&str]) -> Result<Vec<String>> {
        Ok(self.management.open_gate(arguments).await?.exited(3)?.refusals())
    }

    pub async fn kill_after(&self, point: &str, arguments: &[&str]) -> Result<()> {
        let mut command = self.management.open_gate_command(arguments)?;
        command.env("ETCD_HANDOFF_CRASH_AFTER", point);
        process::run(command).await?.exited(KILLED).map(drop)
    }

    pub async fn is_closed(&self) -> Result<bool> {
        Ok(self.management.client.get(&resource("secrets").named("prod-kubeconfig")).await?.is_some())
    }

    pub async fn is_protected(&self, machine: &str) -> Result<bool> {
        Ok(self.management.get("machines", machine).await?["metadata"]["annotations"][HOOK].is_string())
    }

    pub async fn is_deleting(&self, machine: &str) -> Result<bool> {
        Ok(self.management.get("machines", machine).await?["metadata"]["deletionTimestamp"].is_string())
    }
}
