//! A situation, and the plan for it as text.

mod drain;
mod endings;
mod several;

use serde_json::{Value, json};

use super::{Draining, Goal, Opening, Retrying, plan};
use crate::capi::gate::machine::Machine;
use crate::capi::gate::sight::*;
use crate::capi::gate::step::End;
use crate::handoff::model::record::{Phase, Record, RecordVersion};
use crate::handoff::model::result::HandoffResult;

const LAST_YEAR: &str = "2025-06-01T00:00:00Z";
/// The control plane and its Machine are created, and then a handoff to that Machine ends.
const MORNING: &str = "2026-06-01T09:00:00Z";
const NOON: &str = "2026-06-01T12:00:00Z";
const EVENING: &str = "2026-06-01T18:00:00Z";
/// Those of the Machine `first`, as in the stored record.
const OWN_ADDRESS: &str = "10.77.0.4";
const OTHER_ADDRESS: &str = "10.77.0.40";

const NO_DRAIN: Draining = Draining { control_planes: false, workers: false, may_strand: false };
const NO_FLAGS: Opening = Opening { wait: false, drain: NO_DRAIN };
const PLAIN: Goal = Goal::Open(NO_FLAGS);
const WAIT: Goal = Goal::Open(Opening { wait: true, ..NO_FLAGS });
const DELETE_NODES: Goal =
    Goal::Open(Opening { drain: Draining { control_planes: true, ..NO_DRAIN }, ..NO_FLAGS });
const RETRY: Goal = Goal::Retry(Retrying { without_etcd: false });
const RETRY_WITHOUT_ETCD: Goal = Goal::Retry(Retrying { without_etcd: true });

const OPENS: &str = "open the gate; wake the KubeadmControlPlane; growing";
const REPLACES: &str = "close admission until first is gone; delete the Machine first; release the Machine first; \
                        wait until the Machine first is gone; reopen admission, which was closed for first; retried";

fn object(name: &str, created: &str) -> Value {
    json!({"metadata": {"name": name, "namespace": "fleet", "uid": name, "creationTimestamp": created}})
}

/// One protected Machine behind the gate. The endpoint and etcd answer, and no handoff has begun.
fn booting() -> Sight {
    let mut machine = object("first", MORNING);
    machine["metadata"]["annotations"] = Machine::protection(true);
    machine["status"] = json!({"addresses": [{"address": OWN_ADDRESS}]});
    let keys = Keys { record: None, group: None, admission: Admission::Open };
    Sight {
        objects: Objects {
            cluster: object("prod", MORNING),
            control_plane: object("prod-control-plane", MORNING),
            machines: vec![Machine(machine)],
            kubeconfig: Some(crate::capi::gate::placeholder::secret(&"prod".parse().unwrap())),
            ca: Some(object("prod-ca", LAST_YEAR)),
        },
        now: moment(NOON).unwrap(),
        progress: None,
        failure: None,
        materials: None,
        pods: Some(Vec::new()),
        workers: Some(Workers { nodes: Vec::new(), machines: Vec::new() }),
        endpoint: Some(AtEndpoint::NoResult("https://api".into())),
        etcd: Some(InEtcd { members: stored_record().legacy.members, keys: Ok(keys) }),
        gates_elsewhere: Some(vec!["default".into()]),
    }
}

fn stored_record() -> Record {
    serde_json::from_str(include_str!("../../../../tests/fixtures/format-1/record.json")).unwrap()
}

impl Sight {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn machine(self, change: impl FnOnce(&mut Value)) -> Self {
        self.with(|it| change(&mut it.objects.machines[0].0))
    }

    fn keys(self, change: impl FnOnce(&mut Keys)) -> Self {
        self.with(|it| change(it.etcd.as_mut().unwrap().keys.as_mut().unwrap()))
    }

    fn result(self, address: &str, at: &str) -> Self {
        let recorded = ["old", "reused"].map(|name| json!({"name": name, "uid": name, "addresses": []}));
        let result: HandoffResult = serde_json::from_value(json!({
            "format": 1, "clusterId": "1", "completedAt": at, "nodeName": "new", "nodeAddress": address,
            "memberId": "2", "removedMembers": [], "legacyNodes": recorded, "snapshots": [],
        }))
        .unwrap();
        let heirs = vec![Heir { member: result.members().remove(0), node: object("new", at) }];
        let legacy_nodes =
            vec![object("old", LAST_YEAR), json!({"metadata": {"name": "reused", "uid": "anew"}})];
        let published = Published { result, at: moment(at), heirs, legacy_nodes };
        self.with(|it| it.endpoint = Some(AtEndpoint::Published(published.into())))
    }

    fn node(self, change: impl FnOnce(&mut Value)) -> Self {
        self.with(|it| match &mut it.endpoint {
            Some(AtEndpoint::Published(published)) => change(&mut published.heirs[0].node),
            _ => panic!("there is no result"),
        })
    }

    fn provider_ids(self, machines: &str, nodes: &str) -> Self {
        self.machine(|it| it["spec"]["providerID"] = json!(machines))
            .node(|it| it["spec"]["providerID"] = json!(nodes))
    }

    fn record(self, phase: Phase, started_at: &str) -> Self {
        let record = Record { phase, started_at: started_at.into(), ..stored_record() };
        self.keys(|keys| keys.record = Some((record, RecordVersion(7))))
    }

    fn machine_is_a_member(self) -> Self {
        self.with(|it| it.etcd.as_mut().unwrap().members[0].peer_urls = stored_record().new_node.peer_urls)
    }

    fn admission_closed(self, machine: &str) -> Self {
        let machine_exists = machine == "first";
        self.keys(|keys| keys.admission = Admission::Closed { machine: machine.into(), machine_exists })
    }

    fn endpoint_unreachable(self) -> Self {
        self.with(|it| it.endpoint = Some(AtEndpoint::Unreachable("timed out".into())))
    }

    fn etcd_unreachable(self) -> Self {
        self.with(|it| it.etcd.as_mut().unwrap().keys = Err("timed out".into()))
    }

    fn no_gate(self) -> Self {
        self.with(|it| it.objects.kubeconfig = None)
    }

    fn opened(self) -> Self {
        let mark = json!({OPENED_ANNOTATION: NOON});
        self.no_gate().with(|it| it.objects.control_plane["metadata"]["annotations"] = mark)
    }

    fn adopted_as(self, node: &str) -> Self {
        self.machine(|it| it["status"]["nodeRef"] = json!({"name": node}))
            .with(|it| it.objects.kubeconfig = Some(json!({"type": "cluster.x-k8s.io/secret"})))
    }

    fn at_full_size(self) -> Self {
        let conditions = ["NodeHealthy", "EtcdMemberHealthy", "APIServerPodHealthy"];
        let conditions = conditions.map(|kind| json!({"type": kind, "status": "True"}));
        self.machine(|it| it["status"]["conditions"] = json!(conditions))
    }

    fn ca_owned_by_the_control_plane(self, created: &str) -> Self {
        let mut ca = object("prod-ca", created);
        ca["metadata"]["ownerReferences"] = json!([{"kind": "KubeadmControlPlane"}]);
        self.with(|it| it.objects.ca = Some(ca))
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

#[test]
fn the_gate_opens_only_for_the_first_machines_handoff() {
    assert_eq!(booting().plan(PLAIN), "await handoff-incomplete");
    assert_eq!(booting().endpoint_unreachable().plan(PLAIN), "await endpoint-unreachable");
    assert_eq!(booting().with(|it| it.objects.ca = None).plan(PLAIN), "await key-missing");
    assert_eq!(booting().result(OTHER_ADDRESS, NOON).plan(WAIT), "refuse other-machine");

    let complete = || booting().result(OWN_ADDRESS, NOON);
    assert_eq!(complete().plan(PLAIN), OPENS);
    assert_eq!(complete().provider_ids("cloud://1", "cloud://2").plan(PLAIN), "refuse other-machine");
    assert_eq!(complete().with(|it| it.objects.machines.clear()).plan(PLAIN), "await machine-missing");
    let deleting = complete().machine(|it| it["metadata"]["deletionTimestamp"] = json!(EVENING));
    assert_eq!(deleting.plan(PLAIN), "await machine-deleting");
    let two = complete().with(|it| it.objects.machines.push(Machine(object("second", NOON))));
    assert_eq!(two.plan(PLAIN), "await several-machines");
}

#[test]
fn only_a_run_that_waits_protects_the_machine() {
    let unprotected = booting().machine(|it| it["metadata"]["annotations"] = json!({}));
    assert_eq!(unprotected.plan(WAIT), "protect the Machine first; await handoff-incomplete");
    assert_eq!(unprotected.plan(PLAIN), "await handoff-incomplete");
}

#[test]
fn the_endpoint_and_etcd_are_asked_only_when_they_matter() {
    let unseen = |it: &mut Sight| (it.endpoint, it.etcd) = (None, None);
    assert_eq!(booting().with(unseen).plan(PLAIN), "look at Endpoint");
    assert_eq!(booting().with(|it| it.etcd = None).plan(PLAIN), "look at Etcd");
    assert_eq!(booting().with(unseen).result(OWN_ADDRESS, NOON).plan(PLAIN), OPENS);
    assert_eq!(booting().with(unseen).opened().plan(PLAIN), "growing");
}

#[test]
fn an_earlier_handoff_neither_opens_the_gate_nor_stops_the_next() {
    for address in [OTHER_ADDRESS, OWN_ADDRESS] {
        let second = booting().result(address, LAST_YEAR).record(Phase::Complete, LAST_YEAR);
        assert_eq!(second.plan(WAIT), "await handoff-incomplete");
        assert_eq!(second.plan(RETRY), REPLACES);
    }
    let same_name = booting().result(OWN_ADDRESS, LAST_YEAR).provider_ids("cloud://1", "cloud://1");
    let registered_anew = same_name.node(|it| it["metadata"]["creationTimestamp"] = json!(NOON));
    assert_eq!(registered_anew.plan(WAIT), "await handoff-incomplete");
}

#[test]
fn a_machine_that_clusterctl_moved_keeps_its_handoff() {
    let moved = booting().machine(|it| it["metadata"]["creationTimestamp"] = json!(EVENING));
    let moved = moved.result(OWN_ADDRESS, NOON).provider_ids("cloud://1", "cloud://1");
    assert_eq!(moved.plan(PLAIN), OPENS);
    assert_eq!(moved.plan(RETRY), "refuse handoff-complete");
}

#[test]
fn a_gate_that_never_existed_is_a_refusal() {
    let astray = || booting().no_gate().endpoint_unreachable();
    assert_eq!(astray().with(|it| it.objects.ca = None).plan(WAIT), "refuse gate-missing");
    let new_cluster = astray().ca_owned_by_the_control_plane(MORNING).adopted_as("new").at_full_size();
    assert_eq!(new_cluster.plan(WAIT), "refuse gate-missing");
    assert_eq!(new_cluster.plan(RETRY), "refuse gate-missing");
    assert!(new_cluster.refusal(PLAIN).contains("the Secrets are in the namespace default"));
}

#[test]
fn a_handoff_without_the_gate_is_awaited_and_then_followed() {
    let own_secrets = || booting().no_gate().ca_owned_by_the_control_plane(LAST_YEAR);
    assert_eq!(own_secrets().endpoint_unreachable().plan(WAIT), "await gate-missing");
    assert_eq!(own_secrets().result(OTHER_ADDRESS, LAST_YEAR).plan(WAIT), "await gate-missing");
    let adopted = || own_secrets().adopted_as("new");
    assert_eq!(adopted().plan(WAIT), "await gate-missing");
    assert_eq!(adopted().result(OWN_ADDRESS, NOON).plan(WAIT), "await not-full-size");
    assert_eq!(adopted().endpoint_unreachable().plan(WAIT), "await not-full-size");
    assert_eq!(adopted().at_full_size().plan(WAIT), "release the Machine first; full size");
}

#[test]
fn a_gate_that_was_just_deleted_is_open() {
    let after_a_crash = booting().result(OWN_ADDRESS, NOON).no_gate();
    assert_eq!(after_a_crash.plan(PLAIN), "wake the KubeadmControlPlane; growing");
    assert_eq!(booting().opened().endpoint_unreachable().plan(PLAIN), "growing");
    assert_eq!(booting().opened().plan(RETRY), "refuse gate-open");
    let foreign = booting().with(|it| it.objects.kubeconfig = Some(json!({"type": "Opaque"})));
    assert_eq!(foreign.plan(WAIT), "refuse foreign-secret");
}

#[test]
fn only_the_recorded_nodes_go_and_only_at_full_size() {
    let open = || booting().result(OWN_ADDRESS, NOON).opened();
    assert_eq!(open().plan(DELETE_NODES), "await not-full-size");
    assert_eq!(
        open().at_full_size().plan(DELETE_NODES),
        "release the Machine first; drain and delete the Node old; full size"
    );
    assert_eq!(
        open().at_full_size().adopted_as("old").plan(DELETE_NODES),
        "release the Machine first; full size"
    );
}

#[test]
fn a_retry_closes_admission_for_as_long_as_the_machine_exists() {
    assert_eq!(booting().plan(RETRY), REPLACES);
    assert_eq!(booting().endpoint_unreachable().plan(RETRY), REPLACES);
    let interrupted = booting().admission_closed("first");
    assert_eq!(interrupted.plan(PLAIN), "await handoff-incomplete");
    let deleting = interrupted.machine(|it| it["metadata"]["deletionTimestamp"] = json!(NOON));
    assert_eq!(deleting.plan(RETRY), REPLACES);
    assert_eq!(
        deleting.with(|it| it.objects.machines.push(Machine(object("next", NOON)))).plan(RETRY),
        REPLACES
    );
}

#[test]
fn any_run_reopens_admission_once_the_machine_is_gone() {
    let reopen = "reopen admission, which was closed for failed";
    let left_closed = booting().admission_closed("failed");
    assert_eq!(left_closed.plan(PLAIN), format!("{reopen}; await handoff-incomplete"));
    assert_eq!(left_closed.plan(RETRY), format!("{reopen}; resumed"));
    let no_machine = left_closed.with(|it| it.objects.machines.clear());
    assert_eq!(no_machine.plan(WAIT), format!("{reopen}; await machine-missing"));
}

#[test]
fn a_retry_spares_a_machine_that_etcd_may_need() {
    for goal in [RETRY, RETRY_WITHOUT_ETCD] {
        assert_eq!(booting().record(Phase::Joining, NOON).plan(goal), "refuse still-a-member");
        assert_eq!(booting().record(Phase::Verified, LAST_YEAR).plan(goal), "refuse still-a-member");
        assert_eq!(booting().machine_is_a_member().plan(goal), "refuse still-a-member");
        assert_eq!(booting().machine_is_a_member().etcd_unreachable().plan(goal), "refuse still-a-member");
        assert_eq!(booting().result(OTHER_ADDRESS, NOON).plan(goal), "refuse handoff-complete");
        assert_eq!(booting().record(Phase::Complete, NOON).plan(goal), "refuse handoff-complete");

        let slow_clock = || booting().result(OWN_ADDRESS, LAST_YEAR).record(Phase::Complete, LAST_YEAR);
        assert_eq!(slow_clock().machine_is_a_member().plan(goal), "refuse handoff-complete");
        assert_eq!(slow_clock().etcd_unreachable().plan(goal), "refuse membership-unknown");
    }
}

#[test]
fn a_retry_without_etcd_needs_the_operators_word() {
    let blind = || booting().etcd_unreachable();
    for blind in [blind(), blind().endpoint_unreachable(), blind().result(OTHER_ADDRESS, LAST_YEAR)] {
        assert_eq!(blind.plan(RETRY), "refuse membership-unknown");
        assert_eq!(
            blind.plan(RETRY_WITHOUT_ETCD),
            "delete the Machine first; release the Machine first; retried"
        );
    }
}

#[test]
fn no_advice_endangers_the_only_copy() {
    let unseen = || booting().endpoint_unreachable();
    for sight in [
        unseen().record(Phase::Complete, NOON).machine_is_a_member(),
        unseen().record(Phase::Removing, NOON).machine_is_a_member(),
        unseen().machine_is_a_member(),
        unseen().etcd_unreachable(),
        unseen().no_gate(),
        unseen().no_gate().with(|it| it.objects.ca = None),
        unseen().opened(),
    ] {
        let refusal = sight.refusal(RETRY);
        assert!(
            ["abort", "delete", "--skip-check"].iter().all(|advice| !refusal.contains(advice)),
            "{refusal}"
        );
    }
    assert!(booting().record(Phase::Verified, NOON).refusal(RETRY).contains("etcd-handoff abort"));
}
