//! etcd as a static pod: finds its manifest, moves it, and turns it into one that joins a cluster.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clients::files;
use clients::kubeadm::flags::etcd_variable;
use clients::kubeadm::{Component, MANIFESTS, StaticPod, this_node};
use planner::member::ReplaceReason;
use planner::refusal::Refusal;
use planner::text;
use serde_json::Value;

use super::{JOIN_FLAGS, Joining, join_flags, without_join_flags};
use crate::node::manifests::{self, RECOVERING, REPLACED, RETIRED};

const WRITTEN_FOR: &str = "etcd-handoff/member-id";
/// Covers a restart that the kubelet had begun before it saw the manifest go.
pub const KUBELET_REACTION: Duration = Duration::from_secs(2);

pub fn find() -> Result<Option<StaticPod>> {
    let pods = StaticPod::all(Path::new(MANIFESTS), Component::Etcd)?;
    if pods.len() > 1 {
        let observed = format!(
            "the kubelet runs etcd from each of {}",
            text::list(pods.iter().map(|pod| pod.path.display()))
        );
        let fix = format!("move all but one out of {MANIFESTS}");
        return Err(Refusal::new(ReplaceReason::UnsupportedPod, observed, fix).into());
    }
    this_node::manifest(Component::Etcd)
}

fn current() -> Result<StaticPod> {
    find()?.context("etcd's manifest has gone")
}

pub fn stash() -> Result<()> {
    RECOVERING.take(&[Component::Etcd])
}

pub fn put_back() -> Result<()> {
    for stash in [RECOVERING, RETIRED, REPLACED] {
        stash.put_back(&[Component::Etcd])?;
        stash.remove_if_empty();
    }
    Ok(())
}

pub fn is_set_aside() -> Result<bool> {
    Ok(current()?.path.starts_with(REPLACED.path()))
}

/// Someone may put the manifest back by hand, beside an empty data directory.
pub async fn set_aside(initial_cluster: &str) -> Result<()> {
    let (mut pod, was_in_service) = (current()?, manifests::in_service(Component::Etcd)?);
    forbid_founding(&mut pod.manifest.value, initial_cluster)?;
    REPLACED.prepare()?;
    write_in(REPLACED.path(), &pod)?;
    files::remove_if_present(&pod.path)?;
    files::sync_parent(&pod.path)?;
    if was_in_service {
        tokio::time::sleep(KUBELET_REACTION).await;
    }
    Ok(())
}

pub fn write_joining(joining: &Joining) -> Result<()> {
    let mut pod = current()?;
    make_joining(&mut pod.manifest.value, joining)?;
    write_in(MANIFESTS.as_ref(), &pod)
}

fn write_in(directory: &Path, pod: &StaticPod) -> Result<()> {
    files::write_atomically(
        &directory.join(pod.path.file_name().unwrap_or_default()),
        pod.manifest.text(),
        0o600,
    )
}

pub fn joining() -> Result<Option<Joining>> {
    Ok(StaticPod::find(Path::new(MANIFESTS), Component::Etcd)?.and_then(|pod| {
        let member = pod.manifest.value["metadata"]["annotations"][WRITTEN_FOR].as_str()?.parse().ok()?;
        Some(Joining { member, initial_cluster: pod.flag("initial-cluster")?.into() })
    }))
}

pub fn forget_the_old() -> Result<()> {
    files::remove_if_present(REPLACED.path())
}

fn make_joining(manifest: &mut Value, joining: &Joining) -> Result<()> {
    forbid_founding(manifest, &joining.initial_cluster)?;
    manifest["metadata"]["annotations"][WRITTEN_FOR] = joining.member.to_string().into();
    Ok(())
}

fn forbid_founding(manifest: &mut Value, initial_cluster: &str) -> Result<()> {
    let container = manifest.pointer_mut("/spec/containers/0").context("etcd's manifest has no container")?;
    for field in ["command", "args"] {
        if let Some(Value::Array(words)) = container.get_mut(field) {
            let mut keeps = without_join_flags();
            words.retain(|word| keeps(word.as_str().unwrap_or_default()));
        }
    }
    // etcd exits when a variable and a flag give the same setting.
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        let names = JOIN_FLAGS.map(etcd_variable);
        variables.retain(|variable| !names.iter().any(|name| variable["name"] == **name));
    }
    let field = if container["args"].is_array() { "args" } else { "command" };
    let words = container[field].as_array_mut().context("etcd's manifest has no command")?;
    words.extend(join_flags(initial_cluster).map(Into::into));
    Ok(())
}

#[cfg(test)]
mod tests {
    use clients::etcd::MemberId;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_joining_manifest_keeps_nothing_that_could_found_a_cluster() {
        let mut manifest = json!({"metadata": {"name": "etcd"}, "spec": {"containers": [{
            "command": ["etcd", "--initial-cluster", "a=x", "--force-new-cluster", "--name", "a", "--initial-cluster-token=t"],
            "env": [{"name": "ETCD_INITIAL_CLUSTER_STATE", "value": "new"}, {"name": "GOMAXPROCS", "value": "2"}],
        }]}});
        make_joining(&mut manifest, &Joining { member: MemberId(0x1e3), initial_cluster: "a=x,b=y".into() })
            .unwrap();
        let expected = json!({
            "command": ["etcd", "--name", "a", "--initial-cluster-token=t", "--initial-cluster=a=x,b=y", "--initial-cluster-state=existing"],
            "env": [{"name": "GOMAXPROCS", "value": "2"}],
        });
        assert_eq!(manifest["spec"]["containers"][0], expected);
        assert_eq!(manifest["metadata"]["annotations"][WRITTEN_FOR], "1e3");
    }
}
