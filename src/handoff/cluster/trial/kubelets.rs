//! Makes an API server dial a few workers' kubelets, as it does for `kubectl logs` and `exec`.

use std::time::Duration;

use anyhow::Result;
use clients::kube::{Client, Request, Resource, has_condition, items, name_of};
use clients::kubeadm::CONTROL_PLANE_LABELS;
use futures::future::join_all;
use planner::handoff::model::{Failure, LegacyOutcome, NewMember};
use planner::text;
use serde_json::Value;

pub const TASK: &str = "reach the kubelets";
const PAGE_SIZE: &str = "32";
const MOST_ASKED: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(3);

struct Unreached<'a> {
    node: &'a str,
    cause: String,
}

pub async fn failure(
    new: &Client,
    legacy: Option<&Client>,
    machines: &[NewMember],
) -> Result<Option<Failure>> {
    let page: Value =
        new.json(Request::get(&Resource::new("v1", "nodes")).query(&[("limit", PAGE_SIZE)])).await?;
    let asked = sample(items(&page["items"]), machines);
    let by_new = unreached(new, &asked).await;
    let again: Vec<_> = by_new.iter().map(|it| it.node).collect();
    let by_legacy = async { Some(unreached(legacy?, &again).await) }.await;
    Ok(judge(asked.len(), &by_new, by_legacy.as_deref()))
}

fn sample<'a>(nodes: &'a [Value], machines: &[NewMember]) -> Vec<&'a str> {
    let is_new = |node: &Value| machines.iter().any(|machine| machine.node_name == name_of(node));
    let is_control_plane = |node: &Value| {
        CONTROL_PLANE_LABELS.iter().any(|label| node["metadata"]["labels"].get(label).is_some())
    };
    let workers =
        nodes.iter().filter(|node| has_condition(node, "Ready") && !is_new(node) && !is_control_plane(node));
    workers.take(MOST_ASKED).map(name_of).collect()
}

async fn unreached<'a>(api: &Client, nodes: &[&'a str]) -> Vec<Unreached<'a>> {
    let api = &api.clone().with_timeout(TIMEOUT);
    let questions = nodes.iter().map(|&node| async move {
        let health = Resource::new("v1", "nodes").named(node).named("proxy").named("healthz");
        Some(Unreached { node, cause: format!("{:#}", api.send(Request::get(&health)).await.err()?) })
    });
    join_all(questions).await.into_iter().flatten().collect()
}

fn judge(asked: usize, by_new: &[Unreached], by_legacy: Option<&[Unreached]>) -> Option<Failure> {
    let is_loss =
        |it: &&Unreached| by_legacy.is_some_and(|too| too.iter().all(|other| other.node != it.node));
    let losses: Vec<_> = by_new.iter().filter(is_loss).collect();
    let (named, legacy) = match by_legacy {
        Some(_) if !losses.is_empty() => (losses, LegacyOutcome::Succeeds),
        // A Node that fails while another answers is at fault itself, and must not excuse all in a later trial.
        _ if by_new.len() < asked => return None,
        Some(_) => (by_new.iter().collect(), LegacyOutcome::Fails),
        None => (by_new.iter().collect(), LegacyOutcome::Unknown),
    };
    let cause = format!("on {}: {}", text::list(named.iter().map(|it| it.node)), named.first()?.cause);
    Some(Failure { task: TASK.into(), cause, is_optional: false, legacy })
}

#[cfg(test)]
mod tests {
    use clients::etcd::MemberId;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_ready_workers_are_asked() {
        let node = |name: &str, label: &str, ready: &str| {
            let status = json!({"conditions": [{"type": "Ready", "status": ready}]});
            json!({"metadata": {"name": name, "labels": {label: ""}}, "status": status})
        };
        let mut nodes = vec![
            node("new", "a", "True"),
            node("legacy", CONTROL_PLANE_LABELS[0], "True"),
            node("dead", "a", "Unknown"),
            node("worker", "a", "True"),
        ];
        let node_address = [10, 0, 0, 1].into();
        let new = [NewMember { place: 1, node_name: "new".into(), node_address, member_id: MemberId(1) }];
        assert_eq!(sample(&nodes, &new), ["worker"]);
        nodes.extend(vec![node("worker", "a", "True"); 9]);
        assert_eq!(sample(&nodes, &new), ["worker"; MOST_ASKED]);
    }

    #[test]
    fn a_node_counts_if_the_legacy_side_reaches_it_or_if_none_answers() {
        let failing = |nodes: &[&'static str]| -> Vec<_> {
            nodes.iter().map(|node| Unreached { node, cause: "refused".into() }).collect()
        };
        let of_two = |by_new, by_legacy: Option<_>| {
            judge(2, &failing(by_new), by_legacy.map(failing).as_deref()).map(|it| (it.legacy, it.cause))
        };
        assert_eq!(of_two(&[], Some(&[])), None);
        assert_eq!(
            of_two(&["a", "b"], Some(&["a"])),
            Some((LegacyOutcome::Succeeds, "on b: refused".into()))
        );
        assert_eq!(of_two(&["a"], Some(&["a"])), None);
        assert_eq!(
            of_two(&["a", "b"], Some(&["a", "b"])),
            Some((LegacyOutcome::Fails, "on a, b: refused".into()))
        );
        assert_eq!(of_two(&["a"], None), None);
        assert_eq!(of_two(&["a", "b"], None), Some((LegacyOutcome::Unknown, "on a, b: refused".into())));
        assert_eq!(judge(0, &[], None), None);
    }
}
