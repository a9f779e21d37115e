//! Opening and retrying with one Machine.

use super::*;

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
    let deleting = complete().machine(|it| it.metadata.deletion_timestamp = time(EVENING));
    assert_eq!(deleting.plan(PLAIN), "await machine-deleting");
    let two = complete().with(|it| it.objects.machines.push(object("second", NOON)));
    assert_eq!(two.plan(PLAIN), "await several-machines");
    let two = booting().with(|it| it.objects.machines.push(object("second", NOON)));
    assert_eq!(two.plan(PLAIN), "await several-machines");
    assert_eq!(complete().after_a_machine_that_is_going().plan(PLAIN), OPENS);
    assert_eq!(booting().unconfirmed().plan(PLAIN), "await unsigned-result");
    assert!(complete().warnings(PLAIN).contains("the Node new has no providerID yet"));
    assert_eq!(complete().provider_ids("cloud://1", "cloud://1").warnings(PLAIN), "");
}

#[test]
fn only_a_run_that_waits_protects_the_machine() {
    let unprotected = booting().machine(|it| it.metadata.annotations = None);
    assert_eq!(unprotected.plan(WAIT), "protect the Machine first; await handoff-incomplete");
    assert_eq!(unprotected.plan(PLAIN), "await handoff-incomplete");
    assert!(unprotected.warnings(PLAIN).contains("the Machine first is not protected"));
}

#[test]
fn the_endpoint_and_etcd_are_asked_only_when_they_matter() {
    let unseen = |it: &mut Observation| (it.endpoint, it.etcd) = (None, None);
    assert_eq!(booting().with(unseen).plan(PLAIN), "look at Endpoint");
    assert_eq!(booting().with(|it| it.etcd = None).plan(PLAIN), "look at Etcd");
    assert_eq!(booting().with(unseen).result(OWN_ADDRESS, NOON).plan(PLAIN), OPENS);
    assert_eq!(booting().with(unseen).opened().plan(PLAIN), "growing");
    let without_etcd = booting().etcd_unreachable().with(|it| it.nodes = None);
    assert_eq!(without_etcd.plan(RETRY_WITHOUT_ETCD), "look at Nodes");
}

#[test]
fn an_earlier_handoff_neither_opens_the_gate_nor_stops_the_next() {
    for address in [OTHER_ADDRESS, OWN_ADDRESS] {
        let second = booting().result(address, LAST_YEAR).record(Phase::Complete, LAST_YEAR);
        assert_eq!(second.plan(WAIT), "await handoff-incomplete");
        assert_eq!(second.plan(RETRY), REPLACES);
    }
    let same_name = booting().result(OWN_ADDRESS, LAST_YEAR).provider_ids("cloud://1", "cloud://1");
    let registered_anew = same_name.node(|it| it.metadata.creation_timestamp = time(NOON));
    assert_eq!(registered_anew.plan(WAIT), "await handoff-incomplete");
}

#[test]
fn a_machine_that_clusterctl_moved_keeps_its_handoff() {
    let moved = booting().machine(|it| it.metadata.creation_timestamp = time(EVENING));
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
    let foreign = booting().with(|it| it.objects.kubeconfig = Some(parse(json!({"type": "Opaque"}))));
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
    assert!(interrupted.warnings(PLAIN).contains("no handoff can begin until the Machine first is gone"));
    assert_eq!(booting().after_a_machine_that_is_going().plan(RETRY), REPLACES);
    let deleting = interrupted.machine(|it| it.metadata.deletion_timestamp = time(NOON));
    assert_eq!(deleting.plan(RETRY), REPLACES);
    assert_eq!(deleting.with(|it| it.objects.machines.push(object("next", NOON))).plan(RETRY), REPLACES);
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
        assert_eq!(booting().unconfirmed().etcd_unreachable().plan(goal), "refuse membership-unknown");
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
        assert!(blind.warnings(RETRY_WITHOUT_ETCD).contains("left admission open"));
    }
}

#[test]
fn no_advice_endangers_the_only_copy() {
    let unseen = || booting().endpoint_unreachable();
    for seen in [
        unseen().record(Phase::Complete, NOON).machine_is_a_member(),
        unseen().record(Phase::Removing, NOON).machine_is_a_member(),
        unseen().machine_is_a_member(),
        unseen().etcd_unreachable(),
        unseen().no_gate(),
        unseen().no_gate().with(|it| it.objects.ca = None),
        unseen().opened(),
    ] {
        let refusal = seen.refusal(RETRY);
        assert!(
            ["abort", "delete", "--skip-check"].iter().all(|advice| !refusal.contains(advice)),
            "{refusal}"
        );
    }
    assert!(booting().record(Phase::Verified, NOON).refusal(RETRY).contains("etcd-handoff abort"));
}

#[test]
fn a_field_of_the_wrong_type_is_an_error() {
    assert!(serde_json::from_value::<ControlPlane>(json!({"spec": {"replicas": "3"}})).is_err());
    assert!(serde_json::from_value::<Machine>(json!({"status": {"addresses": "10.0.0.1"}})).is_err());
    assert!(serde_json::from_value::<Node>(json!({"spec": {"unschedulable": "true"}})).is_err());
}

#[test]
fn a_reused_address_does_not_outweigh_the_provider_id() {
    let plan = |address, nodes| booting().result(address, NOON).provider_ids("cloud://2", nodes).plan(PLAIN);
    assert_eq!(plan(OWN_ADDRESS, ""), OPENS);
    assert_eq!(plan(OTHER_ADDRESS, ""), "refuse other-machine");
    assert_eq!(plan(OWN_ADDRESS, "cloud://1"), "refuse other-machine");
    assert_eq!(plan(OTHER_ADDRESS, "cloud://2"), OPENS);
}
