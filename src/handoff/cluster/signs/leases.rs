//! The cluster's Leases: lists those that are signs of life, and frees one whose holder has ended.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clients::kube::{Client, Request, Resource};
use clients::network;
use planner::handoff::model::{Lease, Standby, Subject, runs_on};
use serde::Deserialize;
use serde_json::json;

use crate::virtual_ip::kube_vip;

const NODE_NAMESPACE: &str = "kube-node-lease";
const NO_API_SERVERS: &str = "!apiserver.kubernetes.io/identity";

fn collection() -> Resource {
    Resource::new("coordination.k8s.io/v1", "leases")
}

// Only what is needed, since there may be thousands.
#[derive(Deserialize)]
struct List {
    metadata: ListMetadata,
    items: Vec<Item>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: String,
    resource_version: String,
    creation_timestamp: String,
    #[serde(default)]
    managed_fields: Vec<Writer>,
}

#[derive(Deserialize)]
struct Writer {
    time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    holder_identity: Option<String>,
    lease_duration_seconds: Option<u32>,
    acquire_time: Option<String>,
    renew_time: Option<String>,
}

/// With etcd's revision, which is what a resource version is.
pub async fn list(api: &Client) -> Result<(i64, Vec<(Subject, Lease)>)> {
    let list: List =
        api.json(Request::get(&collection()).query(&[("labelSelector", NO_API_SERVERS)])).await?;
    let revision =
        list.metadata.resource_version.parse().context("the Leases' resource version is no number")?;
    Ok((revision, list.items.into_iter().filter_map(Item::into_sign).collect()))
}

impl Item {
    fn into_sign(self) -> Option<(Subject, Lease)> {
        let Self {
            metadata: Metadata { name, namespace, resource_version, creation_timestamp, managed_fields },
            spec,
        } = self;
        let subject = match (namespace.as_str(), name.as_str()) {
            (NODE_NAMESPACE, _) => Subject::Node(name),
            // The legacy kube-vip may have no successor. Where it must have one, the endpoint shows that.
            _ if name.starts_with(kube_vip::DEFAULT_LEASE) => return None,
            _ => Subject::Lease(format!("{namespace}/{name}")),
        };
        // Some programs take a Lease as a lock, and never renew it.
        let is_a_lock = spec.renew_time == spec.acquire_time;
        if is_a_lock && Standby::CONTROLLERS.iter().all(|controller| controller.lease() != subject) {
            return None;
        }
        let time = |text: &String| humantime::parse_rfc3339(text).ok();
        // The holder's own clock sets `renewTime`. An API server's is more likely to be right.
        let by_api_server = managed_fields.iter().filter_map(|writer| time(writer.time.as_ref()?)).max();
        let lease = Lease {
            holder: spec.holder_identity.filter(|holder| !holder.is_empty())?,
            duration: Duration::from_secs(spec.lease_duration_seconds?.into()),
            revision: resource_version.parse().ok()?,
            created_at: time(&creation_timestamp).unwrap_or(SystemTime::UNIX_EPOCH),
            written_at: by_api_server.or(time(spec.renew_time.as_ref()?))?,
        };
        Some((subject, lease))
    }
}

/// Frees the Lease of a controller that has ended on this node. It would otherwise take 15 s to run out, and no
/// controller would work meanwhile.
pub async fn release(api: &Client, controller: Standby) -> Result<()> {
    let address = collection().within("kube-system").named(&controller.to_string());
    let Some(lease) = api.get(&address).await? else { return Ok(()) };
    if runs_on(lease["spec"]["holderIdentity"].as_str().unwrap_or_default(), &network::host_name()?) {
        let unchanged = json!({"resourceVersion": lease["metadata"]["resourceVersion"]});
        api.patch(&address, &json!({"metadata": unchanged, "spec": {"holderIdentity": ""}})).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn sign(namespace: &str, name: &str, spec: Value) -> Option<(Subject, Lease)> {
        let mut lease = json!({
            "metadata": {
                "name": name, "namespace": namespace, "resourceVersion": "7", "creationTimestamp": "2027-01-01T00:00:00Z",
                "managedFields": [{"time": "2027-01-01T12:00:00Z"}],
            },
            "spec": {"holderIdentity": "a", "leaseDurationSeconds": 15, "renewTime": "2027-01-01T09:00:00.000001Z"},
        });
        json_patch::merge(&mut lease["spec"], &spec);
        serde_json::from_value::<Item>(lease).unwrap().into_sign()
    }

    #[test]
    fn a_lease_is_dated_by_the_api_server_and_not_by_its_holder() {
        let (subject, lease) = sign(NODE_NAMESPACE, "worker", json!({})).unwrap();
        assert_eq!((subject, lease.revision), (Subject::Node("worker".into()), 7));
        assert_eq!(humantime::format_rfc3339(lease.written_at).to_string(), "2027-01-01T12:00:00Z");
    }

    #[test]
    fn only_a_lease_that_is_held_and_renewed_is_a_sign() {
        let unrenewed = json!({"acquireTime": "2027-01-01T09:00:00.000001Z"});
        for (name, spec, is_a_sign) in [
            ("operator", json!({}), true),
            ("released", json!({"holderIdentity": ""}), false),
            ("endless", json!({"leaseDurationSeconds": null}), false),
            ("lock", unrenewed.clone(), false),
            ("kube-scheduler", unrenewed, true),
            ("plndr-cp-lock", json!({}), false),
            ("plndr-cp-lock-prod", json!({}), false),
        ] {
            assert_eq!(sign("kube-system", name, spec).is_some(), is_a_sign, "{name}");
        }
    }
}
