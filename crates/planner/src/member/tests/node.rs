//! A static pod.

use super::*;

const INITIAL_CLUSTER: &str =
    "etcd-2=https://etcd-2:2380,etcd-3=https://etcd-3:2380,etcd-1=https://etcd-1:2380";

/// The new manifest is written, and etcd has yet to start from it.
fn starting() -> Scenario {
    on_node("dLh").after("add-learner").node(|node| {
        (node.in_service, node.is_running, node.has_data) = (true, true, true);
        (node.written_for, node.initial_cluster) = (Some(MemberId(NEW)), INITIAL_CLUSTER.into());
    })
}

#[test]
fn the_pod_stops_after_the_removal_and_before_its_data_moves() {
    on_node("Lh").expect_plan(
        "move-leader: move leadership to 2
         remove-member: remove the member 1
         stop-pod: stop etcd, and keep it from starting
         set-data-aside: set the old data aside
         add-learner: add a learner at https://etcd-1:2380
         start-pod: start etcd so that it joins the cluster
         promote: promote the learner
         verify: compare the members' data
         done",
    );
    on_node("dLh").expect("remove-member");
}

#[test]
fn the_data_stays_while_etcd_runs() {
    on_node("dLh").after("stop-pod").node(|node| node.is_running = true).expect("wait: etcd to stop");
}

#[test]
fn a_member_that_was_removed_by_hand_is_only_added() {
    let removed = on_node("dLh").without(1).with(|it| it.journal.old = None);
    assert!(removed.refusals().is_empty());
    assert_eq!(removed.steps(), "stop-pod set-data-aside add-learner start-pod promote verify done");
}

#[test]
fn a_pod_that_is_set_up_for_the_learner_is_waited_for() {
    let waits = "wait: etcd-1 to start (etcd's log tells why not)";
    starting().expect(waits);
    starting().node(|node| node.answers_as = Some(MemberId(NEW))).expect(waits);
}

#[test]
fn a_pod_that_is_set_up_for_anything_else_starts_over() {
    starting().node(|node| node.written_for = None).expect("stop-pod");
    starting().node(|node| node.written_for = Some(MemberId(7))).expect("stop-pod");
    starting().node(|node| node.answers_as = Some(OLD)).expect("stop-pod");
    starting().node(|node| node.initial_cluster += ",gone=https://gone:2380").expect("stop-pod");
    starting().node(|node| (node.in_service, node.is_running) = (false, false)).expect("set-data-aside");
    starting().without(NEW).expect("stop-pod");
}

#[test]
fn the_data_of_a_member_that_has_started_is_never_touched() {
    let started = on_node("dLh").after("start-pod").node(|node| node.has_data = true);
    let waits = "wait: etcd-1 to serve (etcd's log tells why not)";
    started.clone().down(NEW).expect(waits);
    started.status(NEW, |it| it.leader = None).expect(waits);
}
