//! How a move ends: given up, with the legacy workers replaced, or with the gate applied once more.

use super::several::{aborted, complete, holding};
use super::*;

const GIVE_UP: Goal = Goal::GiveUp(Retrying { without_etcd: false });
const GIVE_UP_WITHOUT_ETCD: Goal = Goal::GiveUp(Retrying { without_etcd: true });
const DRAIN: Goal = Goal::Open(Opening { drain: Draining { workers: true, ..NO_DRAIN }, ..NO_FLAGS });
const DELETES: &str = "mark the gate as given up; delete the Cluster; release the Machine first; \
    wait until the Machine first is gone; delete what the machines have noted in the legacy cluster; given up";

#[test]
fn giving_up_closes_admission_before_it_deletes() {
    assert_eq!(booting().plan(GIVE_UP), format!("close admission until first is gone; {DELETES}"));
    let after_an_earlier_move = booting().result(OTHER_ADDRESS, LAST_YEAR).record(Phase::Complete, LAST_YEAR);
    assert_eq!(after_an_earlier_move.plan(GIVE_UP), booting().plan(GIVE_UP));
    assert!(aborted(3).plan(GIVE_UP).contains("wait until the Machine third is gone"));
    assert_eq!(booting().etcd_unreachable().plan(GIVE_UP_WITHOUT_ETCD), DELETES);
}

#[test]
fn nothing_is_given_up_that_etcd_may_need() {
    let without_machines = |sight: Sight| sight.with(|it| it.objects.machines.clear());
    for goal in [GIVE_UP, GIVE_UP_WITHOUT_ETCD] {
        for phase in [Phase::Joining, Phase::Verified, Phase::Retiring, Phase::Removing, Phase::Aborting] {
            assert_eq!(booting().record(phase, NOON).plan(goal), "refuse still-a-member");
            assert_eq!(without_machines(booting().record(phase, NOON)).plan(goal), "refuse still-a-member");
            let progress_only = holding(2, 2).announcing(|it| it.phase = phase).etcd_unreachable();
            assert_eq!(progress_only.plan(goal), "refuse still-a-member");
        }
        assert_eq!(booting().machine_is_a_member().plan(goal), "refuse still-a-member");
        assert_eq!(booting().machine_is_a_member().etcd_unreachable().plan(goal), "refuse still-a-member");
        assert_eq!(
            without_machines(booting().record(Phase::Complete, NOON)).plan(goal),
            "refuse handoff-complete"
        );
        assert_eq!(without_machines(complete(3)).plan(goal), "refuse handoff-complete");
        assert_eq!(
            booting().etcd_unreachable().endpoint_unreachable().plan(goal),
            "refuse membership-unknown"
        );
        assert_eq!(booting().opened().plan(goal), "refuse gate-open");
    }
    assert_eq!(without_machines(booting().etcd_unreachable()).plan(GIVE_UP), "refuse membership-unknown");
}

#[test]
fn without_etcd_no_word_outweighs_a_node_of_the_machine() {
    let with_node = |created| {
        let mut node = object("host", created);
        node["status"]["addresses"] = json!([{"address": OWN_ADDRESS}]);
        booting().etcd_unreachable().with(|it| it.workers.as_mut().unwrap().nodes.push(node))
    };
    for goal in [GIVE_UP_WITHOUT_ETCD, RETRY_WITHOUT_ETCD] {
        assert_eq!(with_node(NOON).plan(goal), "refuse membership-unknown");
        assert_eq!(with_node(LAST_YEAR).plan(goal), booting().etcd_unreachable().plan(goal));
    }
}

#[test]
fn a_cluster_that_is_being_deleted_gets_no_twin_and_keeps_admission_closed() {
    let marked = |it: &mut Sight| {
        let gate = it.objects.kubeconfig.as_mut().unwrap();
        gate["metadata"]["annotations"][crate::capi::gate::placeholder::GIVEN_UP] = json!("");
    };
    let deleting = |it: &mut Sight| it.objects.cluster["metadata"]["deletionTimestamp"] = json!(NOON);
    for goal in [WAIT, RETRY] {
        assert_eq!(booting().admission_closed("gone").with(marked).plan(goal), "refuse cluster-deleting");
        assert_eq!(holding(1, 1).with(deleting).plan(goal), "refuse cluster-deleting");
    }
}

#[test]
fn a_gate_that_comes_back_is_named_and_lets_nothing_be_deleted() {
    let gate = booting().objects.kubeconfig;
    for goal in [PLAIN, WAIT, RETRY_WITHOUT_ETCD, GIVE_UP_WITHOUT_ETCD] {
        for sight in [booting().opened(), booting().adopted_as("new")] {
            let sight = sight.with(|it| it.objects.kubeconfig = gate.clone());
            assert_eq!(sight.plan(goal), "await gate-returned");
            assert!(sight.refusal(goal).contains("kubectl delete secret prod-kubeconfig --namespace fleet"));
        }
    }
}

#[test]
fn a_first_machines_refusal_is_shown_until_the_next_machine_comes() {
    let failed = |at: &str| {
        let refusal = json!({"name": "quota", "observed": "it is full", "fix": "raise it"});
        let notice = json!({"format": 2, "name": "host", "address": OWN_ADDRESS, "cause": "it is full", "at": at, "refusals": [refusal]});
        booting().with(|it| it.failure = serde_json::from_value(notice).unwrap())
    };
    assert!(
        failed(NOON)
            .refusal(WAIT)
            .contains("the Machine first has failed: it is full\n  fix: raise it; then")
    );
    assert_eq!(failed(NOON).plan(WAIT), "await handoff-incomplete");
    assert_eq!(failed(LAST_YEAR).refusal(WAIT), booting().refusal(WAIT));
}

/// The recorded workers are `a`, `b`, `taken`, which a Machine has since taken over, and an earlier `anew`.
pub fn with_workers(change_the_new_one: impl FnOnce(&mut Value)) -> Sight {
    let mut nodes = ["new-worker", "a", "b", "taken", "anew"].map(|name| object(name, NOON));
    nodes[0]["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
    nodes[2]["spec"]["unschedulable"] = json!(true);
    change_the_new_one(&mut nodes[0]);
    let machines =
        ["new-worker", "taken"].map(|node| Machine(json!({"status": {"nodeRef": {"name": node}}})));
    let sight = booting().result(OWN_ADDRESS, NOON).opened().at_full_size();
    sight.machine(|it| it["metadata"]["annotations"] = json!({})).with(|it| {
        it.workers = Some(Workers { nodes: nodes.into(), machines: machines.into() });
        let Some(AtEndpoint::Published(published)) = &mut it.endpoint else { unreachable!() };
        published.result.legacy_workers =
            Some(["a", "b", "taken", "an-earlier-uid"].map(String::from).into());
    })
}

#[test]
fn only_recorded_workers_go_and_only_while_a_new_one_can_take_their_pods() {
    assert_eq!(
        with_workers(|_| {}).plan(DRAIN),
        "drain and delete the legacy worker b; drain and delete the legacy worker a; full size"
    );
    assert_eq!(with_workers(|_| {}).plan(PLAIN), "full size");
    assert_eq!(with_workers(|it| it["status"] = json!({})).plan(DRAIN), "await no-new-worker");
    assert_eq!(
        with_workers(|it| it["spec"]["unschedulable"] = json!(true)).plan(DRAIN),
        "await no-new-worker"
    );
    assert_eq!(
        with_workers(|_| {}).machine(|it| it["status"] = json!({})).plan(DRAIN),
        "await not-full-size"
    );
    assert_eq!(with_workers(|_| {}).result(OWN_ADDRESS, NOON).plan(DRAIN), "refuse workers-unknown");
}
