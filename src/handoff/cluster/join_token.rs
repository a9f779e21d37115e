//! The join token that `kubeadm init` leaves. Cluster API makes its own, so nobody needs this one.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::Value;

use crate::handoff::model::record::Record;
use crate::kube::{Client, Resource, items, name_of};

/// The public part of the token that the edited kubeadm config asks for.
pub const ID: &str = "etcdho";
/// kubeadm makes its token straight after it has marked the Node.
const AFTER_THE_MARK: Duration = Duration::from_secs(5);

pub fn secret_name(id: &str) -> String {
    format!("bootstrap-token-{id}")
}

pub fn secrets() -> Resource {
    Resource::new("v1", "secrets").within("kube-system")
}

/// The address of its Secret, if that exists.
pub async fn find(api: &Client, record: &Record) -> Result<Option<Resource>> {
    if !record.saved.requested_tokens.is_empty() {
        let address = secrets().named(&secret_name(ID));
        return Ok(api.get(&address).await?.map(|_| address));
    }
    // The first release let kubeadm make one up, which only its time tells from an operator's.
    let node = api.get(&Resource::new("v1", "nodes").named(&record.new_node.name)).await?.unwrap_or_default();
    let mark = items(&node["metadata"]["managedFields"]).iter().find(|fields| fields["manager"] == "kubeadm");
    let Some(marked) = mark.and_then(|fields| time_of(&fields["time"])) else { return Ok(None) };
    let is_from_init = |token: &&Value| {
        let delay = time_of(&token["metadata"]["creationTimestamp"])
            .and_then(|made| made.duration_since(marked).ok());
        delay.is_some_and(|delay| delay <= AFTER_THE_MARK)
            && token["data"]["description"].is_null()
            && !record.saved.bootstrap_tokens.iter().any(|old| old == name_of(token))
    };
    let tokens = api.list(&secrets(), &[("fieldSelector", "type=bootstrap.kubernetes.io/token")]).await?;
    Ok(tokens.iter().find(is_from_init).map(|token| secrets().named(name_of(token))))
}

fn time_of(value: &Value) -> Option<SystemTime> {
    humantime::parse_rfc3339(value.as_str()?).ok()
}
