//! What `kubeadm init` leaves in the cluster: whether it worked, and what must be tidied after it.

use anyhow::{Context, Result, ensure};
use clients::kube::{Client, Request, Resource, has_condition, items};
use clients::kubeadm::{CONTROL_PLANE_LABEL, flags};
use clients::yaml;
use planner::handoff::model::{LocalState, Record};
use serde_json::{Value, json};

use super::trial::webhooks;
use super::{api, join_token};
use crate::handoff::cluster::config_map;
use crate::handoff::machine::config_edit::side_effects;

pub const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const CRI_SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

/// Fails unless `kubeadm init` succeeded on the machine `name`. `local` is that machine's own API server, since
/// the shared endpoint may lead to a legacy node.
pub async fn require_success(local: &Client, name: &str, marks_control_plane: bool) -> Result<()> {
    api::require_ready(local).await?;
    let secrets = Request::get(&Resource::new("v1", "secrets")).query(&[("limit", "1")]);
    local.send(secrets).await.context("the new API server cannot read Secrets")?;

    let node = local
        .get(&Resource::new("v1", "nodes").named(name))
        .await?
        .with_context(|| format!("the Node {name} has not registered"))?;
    let marked = node["metadata"]["labels"].get(CONTROL_PLANE_LABEL).is_some();
    ensure!(marked || !marks_control_plane, "kubeadm has not marked the Node {name} as a control plane");
    Ok(())
}

pub async fn require_ready_node(local: &Client, state: &LocalState) -> Result<()> {
    let (name, node) = (&state.node.name, local.get(&node(state)).await?.unwrap_or_default());
    let awaits_cloud = items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == UNINITIALIZED_TAINT);
    ensure!(!awaits_cloud, "no cloud controller has initialized the Node {name}");
    let ready = items(&node["status"]["conditions"]).iter().find(|condition| condition["type"] == "Ready");
    let cause = ready.and_then(|ready| ready["message"].as_str()).map(|message| format!(" ({message})"));
    ensure!(has_condition(&node, "Ready"), "the Node {name} is not Ready{}", cause.unwrap_or_default());
    Ok(())
}

pub async fn require_tidy(local: &Client, state: &LocalState, record: &Record) -> Result<()> {
    ensure!(pending_patches(local, state).await?.is_empty(), "it has side effects of the handoff");
    ensure!(join_token::find(local, record).await?.is_none(), "the join token of kubeadm init exists");
    ensure!(local.get(&webhooks::address()).await?.is_none(), "a trial has left its webhook configuration");
    Ok(())
}

pub async fn tidy(local: &Client, state: &LocalState, record: &Record) -> Result<()> {
    local.delete(&config_map::FAILURE.address(), None).await?;
    for (object, patch) in pending_patches(local, state).await? {
        local.patch(&object, &patch).await?;
    }
    if let Some(token) = join_token::find(local, record).await? {
        local.delete(&token, None).await?;
    }
    webhooks::remove_configuration(local).await
}

/// The merge patches that are still needed before another control plane can join.
async fn pending_patches(local: &Client, state: &LocalState) -> Result<Vec<(Resource, Value)>> {
    let address = Resource::new("v1", "configmaps").within("kube-system").named("kubeadm-config");
    let config_map =
        local.get(&address).await?.context("the ConfigMap kube-system/kubeadm-config is missing")?;
    let stored = config_map["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
    let stored = yaml::parse_mapping(stored.as_bytes())
        .context("cannot read the ConfigMap kube-system/kubeadm-config")?;
    let cleaned = side_effects::clean(&state.kubeadm.unedited, &stored);

    let mut patches = Vec::new();
    if cleaned.value != stored.value {
        let version = &config_map["metadata"]["resourceVersion"];
        patches.push((address, json!({"metadata": {"resourceVersion": version}, "data": {"ClusterConfiguration": cleaned.text()}})));
    }
    // Before 1.34 kubeadm notes the socket on the Node, in the phase that we skip to keep kubelet-config.
    if let Some(socket) = flags::last(&flags::of_kubelet_from_kubeadm()?, "container-runtime-endpoint")
        && let Some(current) = local.get(&node(state)).await?
        && current["metadata"]["annotations"][CRI_SOCKET_ANNOTATION].is_null()
    {
        patches.push((node(state), json!({"metadata": {"annotations": {CRI_SOCKET_ANNOTATION: socket}}})));
    }
    Ok(patches)
}

fn node(state: &LocalState) -> Resource {
    Resource::new("v1", "nodes").named(&state.node.name)
}
