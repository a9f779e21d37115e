//! `open-gate` between two real API servers, with the test in the controllers' place.

use anyhow::Result;
use clients::kube::{Resource, uid_of};
use lab::capi::Overloaded;
use lab::loopback::{Etcd, EtcdSpec};
use serde_json::json;

use super::clusters::{Clusters, MACHINE_ADDRESS, gate, healthy};
use super::operator::{CONTROL_PLANES, NAME};

const COMPLETED_AT: &str = "2026-01-01T00:00:00Z";

/// Ends with the Cluster's own Secrets in place, and the gate closed.
async fn a_gate_that_never_existed_is_refused(clusters: &Clusters, etcd: &Etcd) -> Result<()> {
    let management = &clusters.management;
    management.kubectl(&["create", "namespace", "astray"], "").await?.ok()?;
    management.client.create(&Resource::new("v1", "secrets").within("astray"), &gate()).await?;
    let refused = management.open_gate(&[NAME]).await?.exited(3)?;
    assert_eq!(
        (refused.refusals(), &refused.json()["gate"]),
        (vec!["gate-missing".into()], &json!("missing"))
    );
    assert!(refused.stderr.contains("the Secrets are in the namespace astray"), "{refused}");

    // KubeadmControlPlane finds no Secrets, so it makes those of a new cluster.
    let uid = uid_of(&management.get(CONTROL_PLANES, "prod-control-plane").await?).to_owned();
    let owner = json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1beta2", "kind": "KubeadmControlPlane",
        "name": "prod-control-plane", "uid": uid, "controller": true,
    });
    let generated = ["prod-ca", "prod-kubeconfig"];
    for name in generated {
        let metadata = json!({"name": name, "ownerReferences": [owner]});
        clusters.create_secret(&json!({"metadata": metadata, "type": "cluster.x-k8s.io/secret"})).await?;
    }
    assert_eq!(clusters.refusals(&[NAME, "--wait"]).await?, ["gate-missing"]);
    for name in generated {
        management.client.delete(&management.resource("secrets").named(name), None).await?;
    }

    clusters.create_authorities(etcd).await?;
    let without_the_gate = management.open_gate(&[NAME, "--wait", "--timeout=1s"]).await?.exited(3)?;
    assert!(without_the_gate.stderr.contains("gave up after 1s"), "{without_the_gate}");
    clusters.create_secret(&gate()).await
}

#[tokio::test]
async fn opens_only_for_this_machines_handoff_then_drains_only_the_recorded_nodes() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let clusters = Clusters::new(&etcd, "127.0.0.1:1").await?;
    let Clusters { management, workload } = &clusters;
    clusters.create_machine("first").await?;
    a_gate_that_never_existed_is_refused(&clusters, &etcd).await?;
    assert_eq!(clusters.refusals(&["other"]).await?, ["cluster-missing"]);
    assert_eq!(clusters.refusals(&[NAME]).await?, ["handoff-incomplete"]);
    assert_eq!(clusters.refusals(&[NAME, "--retry"]).await?, ["membership-unknown"]);
    assert!(!clusters.is_protected("first").await?);
    assert_eq!(clusters.refusals(&[NAME, "--wait", "--timeout=1s"]).await?, ["handoff-incomplete"]);
    assert!(clusters.is_protected("first").await?);

    clusters.publish("127.0.0.90", COMPLETED_AT, json!([])).await?;
    assert_eq!(clusters.refusals(&[NAME, "--wait"]).await?, ["other-machine"]);
    let nodes = Resource::new("v1", "nodes");
    let old = workload.client.create(&nodes, &json!({"metadata": {"name": "old"}})).await?;
    workload.client.create(&nodes, &json!({"metadata": {"name": "reused"}})).await?;
    let recorded = [("old", uid_of(&old)), ("reused", "an-earlier-uid")];
    clusters
        .publish(
            MACHINE_ADDRESS,
            COMPLETED_AT,
            json!(recorded.map(|(name, uid)| json!({"name": name, "uid": uid, "addresses": []}))),
        )
        .await?;
    assert_eq!(
        clusters.refusals(&[NAME, "--retry", "--skip-check=membership-unknown"]).await?,
        ["handoff-complete"]
    );
    let overloaded = Overloaded::before(management).await?;
    let through_it = [NAME, "--dry-run", "--kubeconfig", &overloaded.kubeconfig.to_string_lossy()];
    overloaded.serve(management.open_gate(&through_it)).await?.ok()?;
    assert!(clusters.is_closed().await?);

    clusters.kill_after("delete-gate", &[NAME]).await?;
    assert_eq!(management.open_gate(&[NAME]).await?.ok()?.json()["gate"], "open");
    let woken = management.get(CONTROL_PLANES, "prod-control-plane").await?;
    assert!(woken["metadata"]["annotations"]["etcd-handoff/gate-opened"].is_string());
    assert!(!clusters.is_closed().await? && clusters.is_protected("first").await?);
    assert_eq!(clusters.refusals(&[NAME, "--delete-legacy-nodes"]).await?, ["not-full-size"]);

    clusters.set_machine_status("first", healthy()).await?;
    workload
        .kubectl(&["run", "app", "--image=app", r#"--overrides={"spec":{"nodeName":"old"}}"#], "")
        .await?
        .ok()?;
    let running =
        json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    let pod = Resource::new("v1", "pods").within("default").named("app");
    workload.client.patch(&pod.named("status"), &running).await?;
    workload.kubectl(&["create", "pdb", "app", "--selector=run=app", "--min-available=1"], "").await?.ok()?;

    let drain = [NAME, "--delete-legacy-nodes", "--skip-check=stranded-pod", "--timeout=1s"];
    for point in ["release-machine", "cordon-node"] {
        clusters.kill_after(point, &drain).await?;
    }
    let blocked = management.open_gate(&drain).await?.exited(1)?;
    assert!(blocked.stderr.contains("default/app (its disruption budget"), "{blocked}");
    assert!(!clusters.is_protected("first").await?);
    workload.kubectl(&["delete", "pdb", "app"], "").await?.ok()?;
    management.open_gate(&drain).await?.exited(1)?;
    assert!(
        workload.client.get(&pod).await?.is_some_and(|pod| pod["metadata"]["deletionTimestamp"].is_string())
    );
    workload.client.delete_with(&pod, &json!({"gracePeriodSeconds": 0})).await?;
    clusters.kill_after("delete-node", &drain).await?;
    assert_eq!(workload.kubectl(&["get", "nodes", "--output=name"], "").await?.stdout, "node/reused\n");
    assert_eq!(
        management.open_gate(&[NAME, "--delete-legacy-nodes"]).await?.ok()?.json()["outcome"],
        "nothing-to-do"
    );

    // Someone's own kubeconfig is never deleted.
    management.kubectl(&["create", "secret", "generic", "prod-kubeconfig"], "").await?.ok()?;
    assert_eq!(clusters.refusals(&[NAME]).await?, ["foreign-secret"]);
    Ok(())
}
