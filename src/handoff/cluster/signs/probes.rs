//! Work for the controller manager and the scheduler that starts no container: a ReplicaSet without replicas, and a
//! Pod that fits no Node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use clients::kube::{ApiError, Client, Resource, items, name_of};
use clients::transient;
use planner::handoff::model::Standby;
use serde_json::{Value, json};

const NAME: &str = "etcd-handoff-probe";
const NAMESPACE: &str = "kube-system";
/// The scheduler sends its Event in the background, just before it marks the Pod.
const EVENT_ARRIVES: Duration = Duration::from_millis(300);

fn collection(controller: Standby) -> Resource {
    match controller {
        Standby::KubeControllerManager => Resource::new("apps/v1", "replicasets").within(NAMESPACE),
        _ => Resource::new("v1", "pods").within(NAMESPACE),
    }
}

fn probe(controller: Standby) -> Value {
    // It meets the Pod Security Standard `restricted`, and any quota.
    let resources = json!({"cpu": "1m", "memory": "8Mi"});
    let pod = json!({
        "nodeSelector": {"etcd-handoff/no-node-has-this": "true"},
        "automountServiceAccountToken": false,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "never-started", "image": "etcd-handoff.invalid/never-pulled:0",
            "resources": {"requests": resources, "limits": resources},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    });
    let labels = json!({"app.kubernetes.io/name": NAME});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = match controller {
        Standby::KubeControllerManager => {
            json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template})
        }
        _ => pod,
    };
    json!({"metadata": {"name": NAME}, "spec": spec})
}

/// Replaces any earlier probes. Gives the cause for each that the cluster's admission rejects.
pub async fn create(api: &Client) -> Result<BTreeMap<Standby, String>> {
    let mut rejected = BTreeMap::new();
    for controller in Standby::CONTROLLERS {
        let replace = async {
            delete_one(api, controller).await?;
            api.create(&collection(controller), &probe(controller)).await
        };
        let Err(error) = replace.await else { continue };
        // A webhook that cannot be called gives status 500. The trial judges that.
        let by_a_webhook = error.downcast_ref::<ApiError>().is_some_and(|it| it.message.contains("webhook"));
        if transient::may_pass(&error) && !by_a_webhook {
            return Err(error);
        }
        rejected.insert(controller, format!("{error:#}"));
    }
    Ok(rejected)
}

pub async fn handled(api: &Client) -> Result<BTreeSet<Standby>> {
    let mut handled = BTreeSet::new();
    for controller in Standby::CONTROLLERS {
        let status = &api.get(&collection(controller).named(NAME)).await?.unwrap_or_default()["status"];
        let is_handled = match controller {
            Standby::KubeControllerManager => status["observedGeneration"].as_i64() > Some(0),
            _ => items(&status["conditions"]).iter().any(|condition| condition["reason"] == "Unschedulable"),
        };
        handled.extend(is_handled.then_some(controller));
    }
    Ok(handled)
}

pub async fn delete(api: &Client) -> Result<()> {
    for controller in Standby::CONTROLLERS {
        delete_one(api, controller).await?;
    }
    let events = Resource::new("v1", "events").within(NAMESPACE);
    let list = async || api.list(&events, &[("fieldSelector", &format!("involvedObject.name={NAME}"))]).await;
    let mut found = list().await?;
    if found.is_empty() {
        tokio::time::sleep(EVENT_ARRIVES).await;
        found = list().await?;
    }
    for event in found {
        api.delete(&events.named(name_of(&event)), None).await?;
    }
    Ok(())
}

async fn delete_one(api: &Client, controller: Standby) -> Result<()> {
    api.delete_with(&collection(controller).named(NAME), &json!({"gracePeriodSeconds": 0})).await.map(drop)
}
