//! Finds etcd's manifest, and turns it into one that joins a cluster.

use std::path::Path;

use anyhow::{Context, Result};
use clients::etcd::MemberId;
use clients::kubeadm::{Component, MANIFESTS, StaticPod};
use planner::member::ReplaceReason;
use planner::refusal::Refusal;
use planner::text;
use serde_json::Value;

use crate::repair::member::etcd_variable;

/// Holds the old manifest, under its own name, until the replacement is done.
pub const MANIFESTS_ASIDE: &str = "/etc/kubernetes/manifests-replaced";
const WRITTEN_FOR: &str = "etcd-handoff/member-id";
/// Flags that say how to found or join a cluster. A forgotten force-new-cluster would found one.
const JOIN_FLAGS: [&str; 3] = ["initial-cluster", "initial-cluster-state", "force-new-cluster"];

pub fn find() -> Result<StaticPod> {
    let mut pods = StaticPod::all(Path::new(MANIFESTS), Component::Etcd)?;
    if pods.len() > 1 {
        let observed = format!(
            "the kubelet runs etcd from each of {}",
            text::list(pods.iter().map(|pod| pod.path.display()))
        );
        let fix = format!("move all but one out of {MANIFESTS}");
        return Err(Refusal::new(ReplaceReason::UnsupportedPod, observed, fix).into());
    }
    if pods.is_empty() {
        pods = StaticPod::all(Path::new(MANIFESTS_ASIDE), Component::Etcd)?;
    }
    pods.into_iter().next().ok_or_else(|| {
        let fix = "run this on the member's node, or give --statefulset NAMESPACE/NAME";
        Refusal::new(ReplaceReason::WrongPlace, format!("there is no manifest for etcd in {MANIFESTS}"), fix)
            .into()
    })
}

/// The member for which [`make_joining`] wrote this manifest.
pub fn written_for(pod: &StaticPod) -> Option<MemberId> {
    pod.manifest.value["metadata"]["annotations"][WRITTEN_FOR].as_str()?.parse().ok()
}

pub fn make_joining(manifest: &mut Value, initial_cluster: &str, id: MemberId) -> Result<()> {
    forbid_founding(manifest, initial_cluster)?;
    manifest["metadata"]["annotations"][WRITTEN_FOR] = id.to_string().into();
    Ok(())
}

/// Edits the manifest so that on empty data etcd joins a cluster or exits, and never founds one.
pub fn forbid_founding(manifest: &mut Value, initial_cluster: &str) -> Result<()> {
    let container = manifest.pointer_mut("/spec/containers/0").context("etcd's manifest has no container")?;
    for field in ["command", "args"] {
        if let Some(Value::Array(words)) = container.get_mut(field) {
            remove_join_flags(words);
        }
    }
    // etcd exits when a variable and a flag give the same setting.
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        let names = JOIN_FLAGS.map(etcd_variable);
        variables.retain(|variable| !names.iter().any(|name| variable["name"] == **name));
    }
    let field = if container["args"].is_array() { "args" } else { "command" };
    let words = container[field].as_array_mut().context("etcd's manifest has no command")?;
    words.extend([
        format!("--initial-cluster={initial_cluster}").into(),
        "--initial-cluster-state=existing".into(),
    ]);
    Ok(())
}

fn remove_join_flags(words: &mut Vec<Value>) {
    let mut value_follows = false;
    words.retain(|word| {
        let word = word.as_str().unwrap_or_default();
        if !word.starts_with('-') {
            return !std::mem::take(&mut value_follows);
        }
        let is_join_flag =
            JOIN_FLAGS.contains(&word.trim_start_matches('-').split('=').next().unwrap_or_default());
        value_follows = is_join_flag && !word.contains('=');
        !is_join_flag
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_joining_manifest_keeps_nothing_that_could_found_a_cluster() {
        let mut manifest = json!({"metadata": {"name": "etcd"}, "spec": {"containers": [{
            "command": ["etcd", "--initial-cluster", "a=x", "--force-new-cluster", "--name", "a", "--initial-cluster-token=t"],
            "env": [{"name": "ETCD_INITIAL_CLUSTER_STATE", "value": "new"}, {"name": "GOMAXPROCS", "value": "2"}],
        }]}});
        make_joining(&mut manifest, "a=x,b=y", MemberId(0x1e3)).unwrap();
        let expected = json!({
            "command": ["etcd", "--name", "a", "--initial-cluster-token=t", "--initial-cluster=a=x,b=y", "--initial-cluster-state=existing"],
            "env": [{"name": "GOMAXPROCS", "value": "2"}],
        });
        assert_eq!(manifest["spec"]["containers"][0], expected);
        assert_eq!(manifest["metadata"]["annotations"][WRITTEN_FOR], "1e3");
    }
}
