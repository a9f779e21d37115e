//! Undoes what the new machines did to the cluster's objects.

use anyhow::{Result, bail};
use clients::kube::{Client, Resource, name_of, namespace_of, uid_of};
use planner::handoff::model::{Baseline, Record};
use serde_json::json;

use super::kubeadm_objects::KubeadmChanges;
use super::legacy::BOOTSTRAP_TOKENS;
use super::objects::{Node, Objects};
use super::trial::webhooks;
use super::{join_token, published};

/// Fails with the first difference from the baseline. It reads from etcd, so it needs no API server.
pub async fn require_as_found(objects: &Objects, record: &Record, baseline: Option<&Baseline>) -> Result<()> {
    if let Some(path) = KubeadmChanges::read(objects, record, baseline).await?.undo().changes.keys().next() {
        bail!("{path} is as kubeadm left it");
    }
    require_cleared_away(objects, record, &record.new_node.name).await?;
    if let Some(token) =
        objects.names(BOOTSTRAP_TOKENS).await?.iter().find(|token| is_requested_token(record, token))
    {
        bail!("the Secret kube-system/{token} exists");
    }
    if objects.exists(&webhooks::key_in_etcd()).await? {
        bail!("a test of the new API server has left its webhook configuration");
    }
    Ok(())
}

pub async fn require_cleared_away(objects: &Objects, record: &Record, name: &str) -> Result<()> {
    if objects.get::<Node>(name).await?.is_some_and(|node| !is_legacy_node(record, &node.metadata.uid)) {
        bail!("the Node {name} exists");
    }
    Ok(())
}

fn is_legacy_node(record: &Record, uid: &str) -> bool {
    record.legacy.nodes.iter().any(|node| node.uid == uid)
}

fn is_requested_token(record: &Record, name: &str) -> bool {
    let listed = |names: &[String]| names.iter().any(|listed| listed == name);
    listed(&record.saved.requested_tokens) && !listed(&record.saved.bootstrap_tokens)
}

/// [`require_as_found`] fails until each part is done, so a rerun after a crash does the rest.
pub async fn restore(
    objects: &Objects,
    api: &Client,
    record: &Record,
    baseline: Option<&Baseline>,
) -> Result<()> {
    webhooks::remove_configuration(api).await?;
    clear_away(api, record, &record.new_node.name).await?;
    KubeadmChanges::read(objects, record, baseline).await?.undo().apply(api).await?;
    if record.group.policy().has_helping_guardians() {
        published::withdraw_progress(api).await?;
    }
    Ok(())
}

/// Deletes what a new machine left in the cluster. Its Node goes last, since that marks the work as done.
pub async fn clear_away(api: &Client, record: &Record, name: &str) -> Result<()> {
    delete_tokens(api, record).await?;
    let address = Resource::new("v1", "nodes").named(name);
    if let Some(node) = api.get(&address).await?.filter(|node| !is_legacy_node(record, uid_of(node))) {
        delete_what_the_node_left(api, name).await?;
        api.delete(&address, Some(uid_of(&node))).await?;
    }
    Ok(())
}

async fn delete_tokens(api: &Client, record: &Record) -> Result<()> {
    let requested = record.saved.requested_tokens.iter().filter(|name| is_requested_token(record, name));
    for token in
        requested.map(|name| join_token::secrets().named(name)).chain(join_token::find(api, record).await?)
    {
        api.delete(&token, None).await?;
    }
    Ok(())
}

async fn delete_what_the_node_left(api: &Client, node: &str) -> Result<()> {
    let pods = Resource::new("v1", "pods");
    for pod in api.list(&pods, &[("fieldSelector", &format!("spec.nodeName={node}"))]).await? {
        let namespace = namespace_of(&pod);
        // No kubelet is left to confirm a graceful deletion.
        api.delete_with(&pods.within(namespace).named(name_of(&pod)), &json!({"gracePeriodSeconds": 0}))
            .await?;
    }
    let leases = Resource::new("coordination.k8s.io/v1", "leases");
    api.delete(&leases.within("kube-node-lease").named(node), None).await?;
    let system_leases = leases.within("kube-system");
    for lease in api.list(&system_leases, &[("labelSelector", "apiserver.kubernetes.io/identity")]).await? {
        if lease["metadata"]["labels"]["kubernetes.io/hostname"] == node {
            api.delete(&system_leases.named(name_of(&lease)), None).await?;
        }
    }
    let requests = Resource::new("certificates.k8s.io/v1", "certificatesigningrequests");
    for request in api.list(&requests, &[]).await? {
        if request["spec"]["username"] == format!("system:node:{node}") {
            api.delete(&requests.named(name_of(&request)), None).await?;
        }
    }
    api.delete(&Resource::new("storage.k8s.io/v1", "csinodes").named(node), None).await.map(drop)
}
