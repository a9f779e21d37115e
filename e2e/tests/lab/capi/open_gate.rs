//! `open-gate` between two real API servers, with the test in the controllers' place.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_handoff::handoff::result::HandoffResult;
use etcd_handoff::kube::{Resource, uid_of};
use lab::capi::{Management, resource};
use lab::loopback::{ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use lab::wait;
use serde_json::{Value, json};

use super::operator::{NAME, patched};
use super::templates::filled_in;

const HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/etcd-handoff";

struct Clusters {
    management: Management,
    workload: ApiServer,
}

impl Clusters {
    /// A Cluster behind the gate, with one Machine at 10.0.0.9.
    async fn new(etcd: &Etcd) -> Result<Self> {
        let flags = vec!["--disable-admission-plugins=ServiceAccount".into()];
        let workload = ApiServer::start(etcd, ApiServerSpec { flags, ..ApiServerSpec::default() }).await?;
        let management = Management::with_schemas().await?;
        let host = workload.client.access().server.host_str();
        let objects = filled_in("cluster-template.yaml")?.replace("10.0.0.3,[fd00::4]:2379", "127.0.0.1:1");
        let objects =
            patched(&objects, "Cluster", &json!({"spec": {"controlPlaneEndpoint": {"host": host}}}))?;
        let objects = patched(&objects, "KubeadmControlPlane", &json!({"spec": {"replicas": 1}}))?;
        management.kubectl(&["create", "-f", "-"], &objects).await?.ok()?;

        let [certificate, key] =
            [&workload.authority.certificate, &workload.authority.key].map(|pem| BASE64_STANDARD.encode(pem));
        let ca = |name| json!({"metadata": {"name": name}, "data": {"tls.crt": certificate, "tls.key": key}});
        let gate =
            json!({"metadata": {"name": "prod-kubeconfig", "annotations": {"etcd-handoff/gate": "closed"}}});
        for secret in [ca("prod-ca"), ca("prod-etcd"), gate] {
            management.client.create(&resource("secrets"), &secret).await?;
        }
        let machine = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2",
            "kind": "Machine",
            "metadata": {"name": "first", "labels": {"cluster.x-k8s.io/cluster-name": NAME, "cluster.x-k8s.io/control-plane": ""}},
            "spec": {
                "clusterName": NAME,
                "bootstrap": {"dataSecretName": "first"},
                "infrastructureRef": {"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "DevMachine", "name": "first"},
            },
        });
        management.client.create(&resource("machines"), &machine).await?;
        let clusters = Self { management, workload };
        clusters
            .set_machine_status(json!({"addresses": [{"type": "InternalIP", "address": "10.0.0.9"}]}))
            .await?;
        Ok(clusters)
    }

    async fn set_machine_status(&self, status: Value) -> Result<()> {
        let address = resource("machines").named("first").named("status");
        self.management.client.patch(&address, &json!({"status": status})).await.map(drop)
    }

    async fn publish(&self, address: &str, legacy_nodes: Value) -> Result<()> {
        let result: HandoffResult = serde_json::from_value(json!({
            "format": 1, "clusterId": "1", "completedAt": "2026-01-01T00:00:00Z", "nodeName": "new", "nodeAddress": address,
            "memberId": "2", "removedMembers": [], "legacyNodes": legacy_nodes, "snapshots": [],
        }))?;
        self.workload
            .kubectl(&["apply", "-f", "-"], &result.to_config_map()?.to_string())
            .await?
            .ok()
            .map(drop)
    }

    async fn refusals(&self, arguments: &[&str]) -> Result<Vec<String>> {
        Ok(self.management.open_gate(arguments).await?.exited(3)?.refusals())
    }

    async fn is_closed(&self) -> Result<bool> {
        Ok(self.management.client.get(&resource("secrets").named("prod-kubeconfig")).await?.is_some())
    }

    async fn is_protected(&self) -> Result<bool> {
        Ok(self.management.get("machines", "first").await?["metadata"]["annotations"][HOOK].is_string())
    }
}

#[tokio::test]
async fn opens_only_for_this_machines_handoff_then_drains_only_the_recorded_nodes() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let clusters = Clusters::new(&etcd).await?;
    let Clusters { management, workload } = &clusters;
    assert_eq!(clusters.refusals(&["other"]).await?, ["cluster-missing"]);
    assert_eq!(clusters.refusals(&[NAME]).await?, ["handoff-incomplete"]);
    assert_eq!(clusters.refusals(&[NAME, "--retry"]).await?, ["membership-unknown"]);
    assert!(!clusters.is_protected().await?);
    assert_eq!(clusters.refusals(&[NAME, "--wait", "--timeout=1s"]).await?, ["handoff-incomplete"]);
    assert!(clusters.is_protected().await?);

    clusters.publish("10.0.0.90", json!([])).await?;
    assert_eq!(clusters.refusals(&[NAME, "--wait"]).await?, ["other-machine"]);
    let nodes = Resource::new("v1", "nodes");
    let old = workload.client.create(&nodes, &json!({"metadata": {"name": "old"}})).await?;
    workload.client.create(&nodes, &json!({"metadata": {"name": "reused"}})).await?;
    let recorded = [("old", uid_of(&old)), ("reused", "an-earlier-uid")];
    clusters
        .publish(
            "10.0.0.9",
            json!(recorded.map(|(name, uid)| json!({"name": name, "uid": uid, "addresses": []}))),
        )
        .await?;
    assert_eq!(
        clusters.refusals(&[NAME, "--retry", "--skip-check=membership-unknown"]).await?,
        ["handoff-complete"]
    );
    management.open_gate(&[NAME, "--dry-run"]).await?.ok()?;
    assert!(clusters.is_closed().await?);
    assert_eq!(management.open_gate(&[NAME]).await?.ok()?.json()["gate"], "open");
    assert!(!clusters.is_closed().await? && clusters.is_protected().await?);
    assert_eq!(clusters.refusals(&[NAME, "--delete-legacy-nodes"]).await?, ["not-full-size"]);

    let healthy = ["NodeHealthy", "EtcdMemberHealthy", "APIServerPodHealthy"].map(|kind| {
        json!({"type": kind, "status": "True", "reason": "Healthy", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"})
    });
    clusters.set_machine_status(json!({"conditions": healthy})).await?;
    workload
        .kubectl(&["run", "app", "--image=app", r#"--overrides={"spec":{"nodeName":"old"}}"#], "")
        .await?
        .ok()?;
    let running =
        json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    let pod = Resource::new("v1", "pods").within("default").named("app");
    workload.client.patch(&pod.named("status"), &running).await?;
    workload.kubectl(&["create", "pdb", "app", "--selector=run=app", "--min-available=1"], "").await?.ok()?;

    let blocked = management.open_gate(&[NAME, "--delete-legacy-nodes", "--timeout=1s"]).await?.exited(1)?;
    assert!(blocked.stderr.contains("default/app (its disruption budget"), "{blocked}");
    assert!(!clusters.is_protected().await?);
    workload.kubectl(&["delete", "pdb", "app"], "").await?.ok()?;
    management.open_gate(&[NAME, "--delete-legacy-nodes"]).await?.ok()?;
    assert_eq!(workload.kubectl(&["get", "nodes", "--output=name"], "").await?.stdout, "node/reused\n");
    assert_eq!(
        management.open_gate(&[NAME, "--delete-legacy-nodes"]).await?.ok()?.json()["outcome"],
        "nothing-to-do"
    );

    // Someone's own kubeconfig is never deleted.
    management.kubectl(&["create", "secret", "generic", "prod-kubeconfig"], "").await?.ok()?;
    assert_eq!(clusters.refusals(&[NAME]).await?, ["foreign-secret"]);
    wait::until("the evicted pod to be marked", async || {
        ensure!(
            workload
                .client
                .get(&pod)
                .await?
                .is_none_or(|pod| pod["metadata"]["deletionTimestamp"].is_string())
        );
        Ok(())
    })
    .await
}
