//! What `kubeadm init` leaves in the cluster: whether it worked, and what must be tidied after it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde_json::{Value, json};

use super::api;
use crate::handoff::model::state::State;
use crate::kube::{Client, Resource};
use crate::kubeadm::CONTROL_PLANE_LABEL;
use crate::{files, yaml};

const KUBELET_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
const CRI_SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

/// Asks the local API server: the shared endpoint may be answering from a legacy node.
pub async fn require_success(local: &Client, state: &State) -> Result<()> {
    api::require_ready(local).await?;
    let secrets = local.request(Method::GET, &Resource::new("v1", "secrets")).await?.query(&[("limit", "1")]);
    local.send(secrets).await.context("this node's API server cannot read Secrets")?;

    let name = &state.node.name;
    let node =
        local.get(&node(state)).await?.with_context(|| format!("the Node {name} has not registered"))?;
    let marked = node["metadata"]["labels"].get(CONTROL_PLANE_LABEL).is_some();
    ensure!(
        marked || !state.kubeadm.marks_control_plane,
        "kubeadm has not marked the Node {name} as a control plane"
    );
    Ok(())
}

/// The merge patches that are still needed before another control plane can join.
pub async fn pending_patches(local: &Client, state: &State) -> Result<Vec<(Resource, Value)>> {
    let address = Resource::new("v1", "configmaps").within("kube-system").named("kubeadm-config");
    let config_map =
        local.get(&address).await?.context("the ConfigMap kube-system/kubeadm-config is missing")?;
    let stored = config_map["data"]["ClusterConfiguration"].as_str().unwrap_or_default();
    let stored = yaml::parse_mapping(stored.as_bytes())
        .context("cannot read the ConfigMap kube-system/kubeadm-config")?;
    let cleaned = state.kubeadm.unedited.clean(&stored);

    let mut patches = Vec::new();
    if cleaned.value != stored.value {
        let version = &config_map["metadata"]["resourceVersion"];
        patches.push((address, json!({"metadata": {"resourceVersion": version}, "data": {"ClusterConfiguration": cleaned.text()}})));
    }
    // Before 1.34 kubeadm notes the socket on the Node, in the phase that we skip to keep kubelet-config.
    if let Some(socket) = cri_socket()?
        && let Some(current) = local.get(&node(state)).await?
        && current["metadata"]["annotations"][CRI_SOCKET_ANNOTATION].is_null()
    {
        patches.push((node(state), json!({"metadata": {"annotations": {CRI_SOCKET_ANNOTATION: socket}}})));
    }
    Ok(patches)
}

fn node(state: &State) -> Resource {
    Resource::new("v1", "nodes").named(&state.node.name)
}

fn cri_socket() -> Result<Option<String>> {
    let flags = files::read_if_present(Path::new(KUBELET_FLAGS))?.unwrap_or_default();
    let flags = String::from_utf8_lossy(&flags);
    Ok(flags
        .split([' ', '"', '\n'])
        .find_map(|word| word.strip_prefix("--container-runtime-endpoint="))
        .map(Into::into))
}
