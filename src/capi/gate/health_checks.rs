//! Keeps a new Cluster's health checks from acting until its first Machine is protected.
//!
//! That Machine has no Node while the gate is closed. If `migrate` were interrupted before it exists, a
//! MachineHealthCheck would delete it with its etcd member.

use anyhow::Result;
use clients::kube::name_of;
use serde_json::{Value, json};

use super::management::Management;
use crate::capi::CLUSTER_GROUP;
use crate::capi::template::tree::value_at;

/// On an object that [`pause`] has changed: the merge patch that undoes it.
const RESUME: &str = "etcd-handoff/resume-health-checks";
const PAUSED: &str = "cluster.x-k8s.io/paused";

/// Changes a MachineHealthCheck, or a Cluster that gets one from its class.
pub fn pause(object: &mut Value) {
    let is_v1beta1 = object["apiVersion"] == format!("{CLUSTER_GROUP}/v1beta1");
    let (field, switch) =
        if is_v1beta1 { ("machineHealthCheck", "enable") } else { ("healthCheck", "enabled") };
    let mut undo =
        if object["kind"] == "MachineHealthCheck" && object["metadata"]["annotations"][PAUSED].is_null() {
            *value_at(object, &["metadata", "annotations", PAUSED]) = json!("");
            json!({"metadata": {"annotations": {PAUSED: null}}})
        } else if object["kind"] == "Cluster" && object["spec"]["topology"].is_object() {
            let check = value_at(object, &["spec", "topology", "controlPlane", field]);
            let before = Some(json!({switch: check[switch]})).filter(|_| check.is_object());
            *value_at(check, &[switch]) = json!(false);
            json!({"spec": {"topology": {"controlPlane": {field: before}}}})
        } else {
            return;
        };
    *value_at(&mut undo, &["metadata", "annotations", RESUME]) = Value::Null;
    *value_at(object, &["metadata", "annotations", RESUME]) = json!(undo.to_string());
}

pub async fn resume(management: &Management) -> Result<()> {
    let (client, checks) = (&management.client, management.collection(CLUSTER_GROUP, "machinehealthchecks"));
    let mut all: Vec<Value> = client.list(&checks, &[]).await?;
    all.retain(|check| check["spec"]["clusterName"] == management.name.as_str());
    let mut all = Vec::from_iter(all.into_iter().map(|check| (checks.named(name_of(&check)), check)));
    all.extend(client.get(&management.cluster_address()).await?.map(|it| (management.cluster_address(), it)));
    for (address, object) in all {
        if let Some(undo) = object["metadata"]["annotations"][RESUME].as_str() {
            client.patch(&address, &serde_json::from_str(undo)?).await?;
        }
    }
    Ok(())
}

#[test]
fn the_patch_in_the_annotation_undoes_the_pause() {
    let cluster = |control_plane| {
        let topology = json!({"controlPlane": control_plane});
        json!({"kind": "Cluster", "metadata": {"annotations": {}}, "spec": {"topology": topology}})
    };
    for original in [
        json!({"kind": "MachineHealthCheck", "metadata": {"annotations": {"a": "b"}}}),
        cluster(json!({"replicas": 3})),
        cluster(json!({"healthCheck": {"checks": {"nodeStartupTimeoutSeconds": 9}}})),
        cluster(json!({"healthCheck": {"enabled": true}})),
    ] {
        let mut object = original.clone();
        pause(&mut object);
        let is_off = object["spec"]["topology"]["controlPlane"]["healthCheck"]["enabled"] == false;
        assert!(is_off || object["metadata"]["annotations"][PAUSED] == "", "{object}");
        let undo = serde_json::from_str(object["metadata"]["annotations"][RESUME].as_str().unwrap()).unwrap();
        json_patch::merge(&mut object, &undo);
        assert_eq!(object, original);
    }
}
