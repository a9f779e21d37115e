//! How a move ends: given up, with the gate applied once more, or with a result that is not signed.

use super::several::{aborted, complete, holding};
use super::*;
use crate::gate::plan::leftovers::{ClusterState, Leftovers, cluster_state};
use crate::gate::plan::unsigned_result::{Evidence, Verdict, judge};

const GIVE_UP: Goal = Goal { action: Action::GiveUp, ..PLAIN };
const GIVE_UP_WITHOUT_ETCD: Goal = Goal { without_etcd: true, ..GIVE_UP };
const DELETES: &str = "mark the gate as given up; delete the Cluster; release the Machine first; \
    wait until the Machine first is gone; delete what the machines have noted in the legacy cluster; given up";

#[test]
fn giving_up_closes_admission_before_it_deletes() {
    assert_eq!(booting().plan(GIVE_UP), format!("close admission until first is gone; {DELETES}"));
    let after_an_earlier_move = booting().result(OTHER_ADDRESS, LAST_YEAR).record(Phase::Complete, LAST_YEAR);
    assert_eq!(after_an_earlier_move.plan(GIVE_UP), booting().plan(GIVE_UP));
    assert!(aborted(3).plan(GIVE_UP).contains("wait until the Machine third is gone"));
    assert_eq!(booting().etcd_unreachable().plan(GIVE_UP_WITHOUT_ETCD), DELETES);
    let in_git =
        booting().with(|it| annotate(&mut it.objects.cluster, "argocd.argoproj.io/tracking-id", "prod"));
    assert!(in_git.warnings(GIVE_UP).contains("Argo CD") && booting().warnings(GIVE_UP).is_empty());
}

#[test]
fn nothing_is_given_up_that_etcd_may_need() {
    let without_machines = |seen: Observation| seen.with(|it| it.objects.machines.clear());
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
        let mut node: Node = object("host", created);
        node.status.addresses = parse(json!([{"address": OWN_ADDRESS}]));
        booting().etcd_unreachable().with(|it| it.nodes.as_mut().unwrap().all.push(node))
    };
    for goal in [GIVE_UP_WITHOUT_ETCD, RETRY_WITHOUT_ETCD] {
        assert_eq!(with_node(NOON).plan(goal), "refuse membership-unknown");
        assert_eq!(with_node(LAST_YEAR).plan(goal), booting().etcd_unreachable().plan(goal));
    }
}

#[test]
fn a_cluster_that_is_being_deleted_gets_no_twin_and_keeps_admission_closed() {
    let marked =
        |it: &mut Observation| annotate(it.objects.kubeconfig.as_mut().unwrap(), GIVEN_UP_ANNOTATION, "");
    let deleting = |it: &mut Observation| it.objects.cluster.metadata.deletion_timestamp = time(NOON);
    for goal in [WAIT, RETRY] {
        assert_eq!(booting().admission_closed("gone").with(marked).plan(goal), "refuse cluster-deleting");
        assert_eq!(holding(1, 1).with(deleting).plan(goal), "refuse cluster-deleting");
    }
}

#[test]
fn a_gate_that_comes_back_is_named_and_lets_nothing_be_deleted() {
    for goal in [PLAIN, WAIT, RETRY_WITHOUT_ETCD, GIVE_UP_WITHOUT_ETCD] {
        for seen in [booting().opened(), booting().adopted_as("new")] {
            let seen = seen.with(|it| it.objects.kubeconfig = Some(gate()));
            assert_eq!(seen.plan(goal), "await gate-returned");
            assert!(seen.refusal(goal).contains("kubectl delete secret prod-kubeconfig --namespace fleet"));
            assert!(seen.warnings(WAIT).contains("is the gate again"));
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

fn leftovers(is_given_up: bool) -> Leftovers {
    let mut gate = gate();
    if is_given_up {
        annotate(&mut gate, GIVEN_UP_ANNOTATION, "10.0.0.1:2379");
    }
    let (etcd_ca, others) = (Some(object("prod-etcd", NOON)), vec![object("prod-ca", NOON)]);
    Leftovers { kubeconfig: Some(gate), etcd_ca, others }
}

#[test]
fn the_secrets_go_only_if_they_are_all_that_is_left_of_a_move() {
    let cluster: Cluster = object("prod", MORNING);
    let mut going = cluster.clone();
    going.metadata.deletion_timestamp = time(NOON);
    assert_eq!(
        [None, Some(&going), Some(&cluster)].map(cluster_state),
        [ClusterState::Gone, ClusterState::Deleting, ClusterState::Recreated]
    );
    let refusal = |leftovers: Leftovers, cluster, machines: &[Machine]| {
        let missing = refusals::cluster_missing("fleet", "Cluster prod");
        leftovers.require_deletable(cluster, machines, missing).err().map(|refusal| refusal.name())
    };
    assert_eq!(refusal(leftovers(false), None, &[]), None);
    assert_eq!(refusal(leftovers(true), Some(&going), &[]), None);
    assert_eq!(refusal(leftovers(true), None, &booting().objects.machines), Some("membership-unknown"));
    let foreign = Leftovers { kubeconfig: Some(object("prod-kubeconfig", NOON)), ..leftovers(true) };
    for (leftovers, cluster) in
        [(leftovers(false), Some(&going)), (leftovers(true), Some(&cluster)), (foreign, None)]
    {
        assert_eq!(refusal(leftovers, cluster, &[]), Some("cluster-missing"));
    }
}

#[test]
fn admission_is_reopened_while_the_etcd_ca_exists_and_the_gate_goes_last() {
    assert_eq!(leftovers(true).admission_to_reopen(), Some("10.0.0.1:2379"));
    assert_eq!(leftovers(false).admission_to_reopen(), None);
    assert_eq!(Leftovers { etcd_ca: None, ..leftovers(true) }.admission_to_reopen(), None);
    let names = crate::text::list(leftovers(true).in_order_of_deletion().iter().map(|it| it.name()));
    assert_eq!(names, "prod-ca, prod-etcd, prod-kubeconfig");
}

#[test]
fn an_unsigned_result_counts_only_on_the_word_of_the_record_or_the_operator() {
    let [last_year, noon, evening] = [LAST_YEAR, NOON, EVENING].map(|it| it.parse().ok());
    let judged = |evidence, claimed, is_waived| judge(evidence, claimed, is_waived, &booting().objects);
    let by_the_record = |at| Verdict::Counts { at, confirmed_by: "etcd's record" };
    assert_eq!(judged(Evidence::Confirmed(noon), evening, false), by_the_record(evening));
    assert_eq!(judged(Evidence::Confirmed(noon), last_year, false), by_the_record(noon));
    assert_eq!(judged(Evidence::Confirmed(last_year), evening, false), by_the_record(last_year));
    assert_eq!(
        judged(Evidence::Unknown, noon, true),
        Verdict::Counts { at: noon, confirmed_by: "--skip-check" }
    );
    assert_eq!(judged(Evidence::Unknown, noon, false), Verdict::Unconfirmed);
    assert_eq!(judged(Evidence::Unknown, last_year, false), Verdict::Ignored);
    assert_eq!(judged(Evidence::Refuted, noon, true), Verdict::Ignored);
}
