//! An observation, and the plan for it as text.

mod drain;
mod endings;
mod eviction;
mod identity;
mod one_machine;
mod several;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Action, Goal, plan};
use crate::gate::cluster_api::PROTECTION;
use crate::gate::*;
use crate::handoff::model::{HandoffResult, NewNode, Phase, RecordVersion};

const LAST_YEAR: &str = "2025-06-01T00:00:00Z";
/// The control plane and its Machine are created in the morning, and a handoff to that Machine ends at noon.
const MORNING: &str = "2026-06-01T09:00:00Z";
const NOON: &str = "2026-06-01T12:00:00Z";
const EVENING: &str = "2026-06-01T18:00:00Z";
/// The address of the Machine `first`, as in the stored record.
const OWN_ADDRESS: &str = "10.77.0.4";
const OTHER_ADDRESS: &str = "10.77.0.40";

const PLAIN: Goal = Goal {
    action: Action::Open,
    wait: false,
    drain_control_planes: false,
    drain_workers: false,
    may_strand: false,
    without_etcd: false,
};
const WAIT: Goal = Goal { wait: true, ..PLAIN };
const DELETE_NODES: Goal = Goal { drain_control_planes: true, ..PLAIN };
const RETRY: Goal = Goal { action: Action::Retry, ..PLAIN };
const RETRY_WITHOUT_ETCD: Goal = Goal { without_etcd: true, ..RETRY };

const OPENS: &str = "open the gate; wake the KubeadmControlPlane; growing";
const REPLACES: &str = "close admission until first is gone; delete the Machine first; release the Machine first; \
                        wait until the Machine first is gone; reopen admission, which was closed for first; retried";

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn time(text: &str) -> Option<Time> {
    Some(Time(text.parse().unwrap()))
}

fn object<T: DeserializeOwned>(name: &str, created: &str) -> T {
    parse(
        json!({"metadata": {"name": name, "namespace": "fleet", "uid": name, "creationTimestamp": created}}),
    )
}

fn annotate<Spec, Status>(object: &mut Object<Spec, Status>, key: &str, value: &str) {
    object.metadata.annotations.get_or_insert_default().insert(key.into(), value.into());
}

fn conditions<T: DeserializeOwned>(kinds: &[&str]) -> T {
    parse(kinds.iter().map(|kind| json!({"type": kind, "status": "True"})).collect())
}

fn stored<T: DeserializeOwned>(pointer: &str) -> T {
    let record: Value =
        serde_json::from_str(include_str!("../../../../../../tests/fixtures/format-1/record.json")).unwrap();
    parse(record.pointer(pointer).unwrap().clone())
}

fn protected_machine(name: &str, created: &str, address: &str) -> Machine {
    let mut machine: Machine = object(name, created);
    PROTECTION.iter().for_each(|key| annotate(&mut machine, key, "etcd-handoff"));
    machine.status.addresses = parse(json!([{"address": address}]));
    machine
}

fn gate() -> Secret {
    let mut gate = object("prod-kubeconfig", LAST_YEAR);
    annotate(&mut gate, GATE_ANNOTATION, "closed");
    gate
}

/// One protected Machine behind the gate. The endpoint and etcd answer, and no handoff has begun.
fn booting() -> Observation {
    Observation {
        objects: Objects {
            cluster: object("prod", MORNING),
            control_plane: object("prod-control-plane", MORNING),
            machines: vec![protected_machine("first", MORNING, OWN_ADDRESS)],
            kubeconfig: Some(gate()),
            ca: Some(object("prod-ca", LAST_YEAR)),
            ..Objects::default()
        },
        now: NOON.parse().unwrap(),
        pods: Some(Vec::new()),
        nodes: Some(Nodes::default()),
        endpoint: Some(AtEndpoint::NoResult { endpoint: "https://api".into() }),
        etcd: Some(InEtcd { members: stored("/legacy/members"), keys: Ok(Keys::default()) }),
        gates_elsewhere: Some(vec!["default".into()]),
        ..Observation::default()
    }
}

impl Observation {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn machine(self, change: impl FnOnce(&mut Machine)) -> Self {
        self.with(|it| change(&mut it.objects.machines[0]))
    }

    fn keys(self, change: impl FnOnce(&mut Keys)) -> Self {
        self.with(|it| change(it.etcd.as_mut().unwrap().keys.as_mut().unwrap()))
    }

    fn result(self, address: &str, at: &str) -> Self {
        let recorded = ["old", "reused"].map(|name| json!({"name": name, "uid": name, "addresses": []}));
        let result: HandoffResult = parse(json!({
            "format": 1, "clusterId": "1", "completedAt": at, "nodeName": "new", "nodeAddress": address,
            "memberId": "2", "removedMembers": [], "legacyNodes": recorded, "snapshots": [],
        }));
        let recipients = vec![Recipient { member: result.members().remove(0), node: object("new", at) }];
        let legacy_nodes =
            vec![object("old", LAST_YEAR), parse(json!({"metadata": {"name": "reused", "uid": "anew"}}))];
        let published =
            Published { result, at: at.parse().ok(), recipients, legacy_nodes, is_decommissioned: false };
        self.with(|it| it.endpoint = Some(AtEndpoint::Published(published.into())))
    }

    fn published(self, change: impl FnOnce(&mut Published)) -> Self {
        self.with(|it| match &mut it.endpoint {
            Some(AtEndpoint::Published(published)) => change(published),
            _ => panic!("there is no result"),
        })
    }

    fn node(self, change: impl FnOnce(&mut Node)) -> Self {
        self.published(|it| change(&mut it.recipients[0].node))
    }

    fn provider_ids(self, machines: &str, nodes: &str) -> Self {
        self.machine(|it| it.spec.provider_id = Some(machines.into()))
            .node(|it| it.spec.provider_id = Some(nodes.into()))
    }

    /// Keeps the places of a record that was set before.
    fn record(self, phase: Phase, started_at: &str) -> Self {
        self.keys(|keys| {
            let (first_machine, started_at) = (stored("/newNode"), started_at.parse().ok());
            let participants = keys.record.take().and_then(|record| record.participants);
            keys.record = Some(RecordSummary {
                version: RecordVersion(7),
                phase,
                started_at,
                first_machine,
                participants,
            })
        })
    }

    fn machine_is_a_member(self) -> Self {
        self.with(|it| {
            it.etcd.as_mut().unwrap().members[0].peer_urls = stored::<NewNode>("/newNode").peer_urls
        })
    }

    fn after_a_machine_that_is_going(self) -> Self {
        let mut going: Machine = object("going", LAST_YEAR);
        going.metadata.deletion_timestamp = time(MORNING);
        self.with(|it| it.objects.machines.insert(0, going))
    }

    fn admission_closed(self, machine: &str) -> Self {
        let closed = ClosedFor { machine: machine.into(), is_gone: machine != "first" };
        self.keys(|keys| keys.closed_admission = Some(closed))
    }

    fn endpoint_unreachable(self) -> Self {
        self.with(|it| it.endpoint = Some(AtEndpoint::Unreachable { cause: "timed out".into() }))
    }

    fn unconfirmed(self) -> Self {
        self.with(|it| it.endpoint = Some(AtEndpoint::Unconfirmed))
    }

    fn etcd_unreachable(self) -> Self {
        self.with(|it| it.etcd.as_mut().unwrap().keys = Err("timed out".into()))
    }

    fn no_gate(self) -> Self {
        self.with(|it| it.objects.kubeconfig = None)
    }

    fn opened(self) -> Self {
        self.no_gate().with(|it| annotate(&mut it.objects.control_plane, OPENED_ANNOTATION, NOON))
    }

    fn adopted_as(self, node: &str) -> Self {
        self.machine(|it| it.status.node_ref = parse(json!({"name": node})))
            .with(|it| it.objects.kubeconfig = parse(json!({"type": "cluster.x-k8s.io/secret"})))
    }

    fn at_full_size(self) -> Self {
        self.machine(|it| {
            it.status.conditions = conditions(&["NodeHealthy", "EtcdMemberHealthy", "APIServerPodHealthy"])
        })
    }

    fn ca_owned_by_the_control_plane(self, created: &str) -> Self {
        let mut ca: Secret = object("prod-ca", created);
        ca.metadata.owner_references = parse(json!([{"kind": "KubeadmControlPlane"}]));
        self.with(|it| it.objects.ca = Some(ca))
    }

    fn warnings(&self, goal: Goal) -> String {
        plan(self, goal).warnings.join("\n")
    }

    fn plan(&self, goal: Goal) -> String {
        let plan = plan(self, goal);
        let end = match plan.end {
            End::Look(probe) => return format!("look at {probe:?}"),
            End::Refuse(refusal) => format!("refuse {}", refusal.name()),
            End::Await(refusal) => format!("await {}", refusal.name()),
            End::Growing(_) => "growing".into(),
            End::FullSize => "full size".into(),
            End::GivenUp => "given up".into(),
            End::Retried(_) => "retried".into(),
            End::RetryResumed(_) => "resumed".into(),
        };
        let steps = plan.steps.iter().map(|step| step.to_string().split(':').next().unwrap().to_owned());
        crate::text::joined(steps.chain([end]), "; ")
    }

    fn refusal(&self, goal: Goal) -> String {
        match plan(self, goal).end {
            End::Refuse(refusal) | End::Await(refusal) => refusal.to_string(),
            _ => panic!("not refused: {}", self.plan(goal)),
        }
    }
}
