//! `open-gate --give-up` against a real etcd, killed after each step, with the test in the controllers' place.

use anyhow::Result;
use clients::kube::name_of;
use lab::loopback::{Etcd, EtcdSpec};
use lab::repair::paused;
use serde_json::json;

use super::clusters::{Clusters, closed_for, gate};
use super::operator::{CONTROL_PLANES, NAME};
use super::retry::write_record;
use crate::handoff::assert_says;

const GIVE_UP: [&str; 2] = [NAME, "--give-up"];

#[tokio::test]
async fn nothing_goes_while_etcd_needs_it_and_any_rerun_completes_the_rest() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let clusters = Clusters::new(&etcd, &etcd.members[0].client_url).await?;
    let management = &clusters.management;
    clusters.create_authorities(&etcd).await?;
    clusters.create_secret(&gate()).await?;
    clusters.create_secret(&json!({"metadata": {"name": "prod-credentials"}})).await?;
    clusters.create_machine("first").await?;
    clusters.set_config_map("etcd-handoff-failure", "failure.json", &json!({})).await?;
    let finalizers = |list| json!({"metadata": {"finalizers": list}});
    management.patch("clusters", NAME, &finalizers(json!(["cluster.cluster.x-k8s.io"]))).await?;
    clusters.refusals(&[NAME, "--wait", "--timeout=1s"]).await?;

    let dry_run = management.handoff_in_words(&["open-gate", NAME, "--give-up", "--dry-run"]).await?.ok()?;
    assert_says(&dry_run.stdout, &["Would delete the Cluster.", "Would delete the Secret prod-kubeconfig."]);
    let begins = async || write_record(&etcd, "removing", "2026-01-01T00:00:00Z").await;
    let command = management.open_gate_with_crash_points(&[NAME, "--give-up", "--output=json"])?;
    assert_eq!(paused::at("judge-machine", command, begins).await?.exited(3)?.refusals(), ["still-a-member"]);
    assert!(closed_for(&etcd).await?.is_null() && clusters.is_protected("first").await?);
    assert!(management.get("clusters", NAME).await?["metadata"]["deletionTimestamp"].is_null());
    etcd.etcdctl(0, &["del", "/etcd-handoff/record"]).await?.ok()?;

    for point in ["close-admission", "mark-gate", "delete-cluster", "release-machine"] {
        clusters.kill_after(point, &GIVE_UP).await?;
        assert_eq!(closed_for(&etcd).await?, "first", "after {point}");
    }
    management.client.delete(&management.resource("machines").named("first"), None).await?;
    let command = management.open_gate_with_crash_points(&[NAME, "--give-up", "--timeout=2s"])?;
    paused::at("delete-cluster", command, async || clusters.tear_down("first").await).await?.exited(1)?;
    assert_eq!(clusters.refusals(&[NAME, "--wait"]).await?, ["cluster-deleting"]);
    assert_eq!(closed_for(&etcd).await?, "first");

    management.client.delete(&management.resource(CONTROL_PLANES).named("prod-control-plane"), None).await?;
    management.patch("clusters", NAME, &finalizers(json!(null))).await?;
    for point in ["cluster-gone", "delete-secret", "delete-secret"] {
        clusters.kill_after(point, &GIVE_UP).await?;
        assert!(clusters.is_closed().await?, "after {point}");
    }
    assert_says(
        &management.open_gate(&GIVE_UP).await?.ok()?.json()["remains"].to_string(),
        &["retire --undo"],
    );
    assert_eq!(Vec::from_iter(management.list("secrets").await?.iter().map(name_of)), ["prod-credentials"]);
    assert!(closed_for(&etcd).await?.is_null());
    let left =
        clusters.workload.kubectl(&["get", "configmaps", "--namespace=kube-system"], "").await?.ok()?;
    assert!(!left.stdout.contains("etcd-handoff"), "{left}");
    assert_eq!(clusters.refusals(&GIVE_UP).await?, ["cluster-missing"]);
    Ok(())
}
