//! The join token that `kubeadm init` leaves. Cluster API makes its own, so nobody needs this one.

use std::time::Duration;

use anyhow::Result;
use clients::kube::{Client, Resource};
use k8s_openapi::api::core::v1::{Node, Secret};
use planner::handoff::model::Record;

/// The public part of the token that the edited kubeadm config asks for.
pub const ID: &str = "etcdho";
/// kubeadm makes its token straight after it has labelled the Node as a control plane.
const AFTER_LABELLING: Duration = Duration::from_secs(5);

pub fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}

pub fn secrets() -> Resource {
    Resource::new("v1", "secrets").within("kube-system")
}

/// The address of the token's Secret, if that exists.
pub async fn find(api: &Client, record: &Record) -> Result<Option<Resource>> {
    if !record.saved.requested_tokens.is_empty() {
        let address = secrets().named(&secret_name(ID));
        return Ok(api.get(&address).await?.map(|_| address));
    }
    // In a hold of format 1, kubeadm chose the token's ID. Only its creation time tells it from an operator's.
    let node: Node =
        api.get_as(&Resource::new("v1", "nodes").named(&record.new_node.name)).await?.unwrap_or_default();
    let mut writers = node.metadata.managed_fields.into_iter().flatten();
    let by_kubeadm = writers.find(|fields| fields.manager.as_deref() == Some("kubeadm"));
    let Some(labelled) = by_kubeadm.and_then(|fields| fields.time) else { return Ok(None) };
    let name_if_from_init = |token: Secret| {
        let delay =
            Duration::try_from(token.metadata.creation_timestamp?.0.duration_since(labelled.0)).ok()?;
        let has_description = token.data.is_some_and(|data| data.contains_key("description"));
        let is_new = |name: &String| !record.saved.bootstrap_tokens.contains(name);
        token.metadata.name.filter(|name| delay <= AFTER_LABELLING && !has_description && is_new(name))
    };
    let tokens = api.list_as(&secrets(), &[("fieldSelector", "type=bootstrap.kubernetes.io/token")]).await?;
    Ok(tokens.into_iter().find_map(name_if_from_init).map(|name| secrets().named(&name)))
}
