//! `open-gate --drain-legacy-workers` against a real API server, with the test as kubelet and as scheduler.

use anyhow::Result;
use clients::kube::{Resource, name_of, uid_of};
use lab::loopback::{Etcd, EtcdSpec};
use serde_json::{Value, json};

use super::clusters::{Clusters, MACHINE_ADDRESS, conditions, gate, healthy};
use super::operator::NAME;
use crate::handoff::assert_says;

const DRAIN: [&str; 3] = [NAME, "--drain-legacy-workers", "--timeout=1s"];

fn pod(name: &str, node: Option<&str>) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "app", "uid": "app", "controller": true});
    json!({
        "metadata": {"name": name, "labels": {"run": "app"}, "ownerReferences": [owner]},
        "spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]},
    })
}

#[tokio::test]
async fn one_goes_at_a_time_and_only_once_its_pods_have_found_room() -> Result<()> {
    let etcd = Etcd::start(EtcdSpec::default()).await?;
    let clusters = Clusters::new(&etcd, "127.0.0.1:1").await?;
    let (management, workload, api) = (&clusters.management, &clusters.workload, &clusters.workload.client);
    let (nodes, pods) = (Resource::new("v1", "nodes"), Resource::new("v1", "pods").within("default"));
    let mut uids = Vec::new();
    for name in ["a", "b", "registered-anew", "new-worker"] {
        uids.push(uid_of(&api.create(&nodes, &json!({"metadata": {"name": name}})).await?).to_owned());
    }
    let state = async || {
        let state = |it: &Value| {
            format!("{}{}", name_of(it), if it["spec"]["unschedulable"] == true { " cordoned" } else { "" })
        };
        anyhow::Ok(planner::text::list(api.list(&nodes, &[]).await?.iter().map(state)))
    };
    clusters.create_authorities(&etcd).await?;
    clusters.create_secret(&gate()).await?;
    clusters.create_machine("first").await?;
    clusters.set_machine_status("first", healthy()).await?;
    clusters.publish(MACHINE_ADDRESS, "2999-01-01T00:00:00Z", json!([])).await?;
    assert_eq!(clusters.refusals(&DRAIN).await?, ["workers-unknown"]);
    let mut result = management.handoff(&["status", "--cluster", NAME]).await?.ok()?.json()["result"].take();
    result["legacyWorkers"] = json!([uids[0], uids[1], "an-earlier-uid"]);
    clusters.set_config_map("etcd-handoff", "result.json", &result).await?;

    clusters.create_machine("worker").await?;
    let no_control_plane = json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": null}}});
    management.patch("machines", "worker", &no_control_plane).await?;
    clusters.set_machine_status("worker", json!({"nodeRef": {"name": "new-worker"}})).await?;
    assert_eq!(clusters.refusals(&DRAIN).await?, ["no-new-worker"]);
    assert_eq!(state().await?, "a, b, new-worker, registered-anew");
    let ready = json!({"status": {"conditions": conditions(&["Ready"])}});
    api.patch(&nodes.named("new-worker").named("status"), &ready).await?;

    api.create(&pods, &pod("old", Some("a"))).await?;
    let running = json!({"status": {"phase": "Running", "conditions": conditions(&["Ready"])}});
    api.patch(&pods.named("old").named("status"), &running).await?;
    workload.kubectl(&["create", "pdb", "app", "--selector=run=app", "--min-available=1"], "").await?.ok()?;
    assert_says(
        &management.open_gate(&DRAIN).await?.exited(1)?.stderr,
        &["default/old (its disruption budget"],
    );
    workload.kubectl(&["delete", "pdb", "app"], "").await?.ok()?;

    workload
        .kubectl(&["run", "bare", "--image=app", r#"--overrides={"spec":{"nodeName":"a"}}"#], "")
        .await?
        .ok()?;
    assert_says(
        &management.open_gate(&DRAIN).await?.exited(3)?.stderr,
        &["default/bare on a (no controller would replace it"],
    );
    let at_once = json!({"gracePeriodSeconds": 0});
    api.delete_with(&pods.named("bare"), &at_once).await?;
    assert_says(&management.open_gate(&DRAIN).await?.exited(1)?.stderr, &["default/old (terminating)"]);
    api.delete_with(&pods.named("old"), &at_once).await?;

    api.create(&pods, &pod("replacement", None)).await?;
    // The evicted pod is no longer there to name its controller.
    assert_says(
        &management.open_gate(&DRAIN).await?.exited(1)?.stderr,
        &["a Node with room for default/replacement"],
    );
    assert_eq!(state().await?, "a cordoned, b, new-worker, registered-anew");
    api.create(
        &pods.named("replacement").named("binding"),
        &json!({"metadata": {"name": "replacement"}, "target": {"name": "new-worker"}}),
    )
    .await?;
    management.open_gate(&DRAIN).await?.ok()?;
    assert_eq!(state().await?, "new-worker, registered-anew");
    assert_eq!(management.open_gate(&DRAIN).await?.ok()?.json()["outcome"], "nothing-to-do");
    Ok(())
}
