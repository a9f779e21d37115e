//! The reasons not to start.

use super::*;
use crate::etcd::Hashes;
use crate::handoff::model::Phase;
use crate::member::checks::{data_mismatch, survivors_differ, to_probe};
use crate::member::divergence::Probe;
use crate::member::journal::Comparison;

/// Each refusal's name, and a part of what it says.
#[track_caller]
fn expect_refusals(scenario: Scenario, expected: &[(&str, &str)]) {
    let refusals = scenario.refusals();
    assert_eq!(refusals.len(), expected.len(), "{refusals:?}");
    for (refusal, (name, part)) in refusals.iter().zip(expected) {
        assert!(refusal.name() == *name && refusal.to_string().contains(part), "{refusal}");
    }
}

#[test]
fn the_others_must_be_a_quorum() {
    expect_refusals(on_node("dLh"), &[]);
    expect_refusals(on_node("L"), &[("no-quorum", "the only voter")]);
    expect_refusals(on_node("dh"), &[("no-quorum", "etcd has no quorum")]);
    expect_refusals(on_node("hLd"), &[("no-quorum", "without etcd-1, 1 voter would be healthy")]);
    expect_refusals(on_node("hLhdd"), &[("no-quorum", "2 voters would be healthy")]);
    expect_refusals(in_set("hL"), &[("member-healthy", "")]);
    expect_refusals(with_launcher("hL"), &[("no-quorum", "1 voter would be healthy")]);
}

#[test]
fn a_member_is_healthy_if_it_follows_the_leader_and_is_not_corrupt() {
    let healthy = ("member-healthy", "etcd-1 (1) is healthy");
    expect_refusals(on_node("hLh"), &[healthy]);
    expect_refusals(on_node("Lhh"), &[healthy]);
    expect_refusals(on_node("hLh").alarm(1, AlarmKind::NoSpace), &[healthy]);
    expect_refusals(
        on_node("hLh").alarm(2, AlarmKind::Corrupt),
        &[healthy, ("alarm", "replace that member first")],
    );
    expect_refusals(on_node("hLh").alarm(1, AlarmKind::Corrupt), &[]);
    expect_refusals(on_node("hLh").status(1, |it| it.leader = None), &[]);
}

#[test]
fn another_member_may_be_down_only_where_etcd_would_still_add_a_learner() {
    let running = |members, version: &str| {
        let version = version.parse().unwrap();
        on_node(members).with(|it| {
            it.seen
                .view
                .members
                .iter_mut()
                .flat_map(|view| &mut view.status)
                .for_each(|it| it.version = version)
        })
    };
    let down = [("other-member-down", "does not answer")];
    for strict in ["3.4.23", "3.5.29", "3.6.0", "3.6.10"] {
        expect_refusals(running("dLhhd", strict), &down);
    }
    for lenient in ["3.5.30", "3.6.11", "3.7.0"] {
        expect_refusals(running("dLhhd", lenient), &[]);
        // Two of three are a quorum, but not two of four.
        expect_refusals(running("dLhd", lenient), &down);
    }
    expect_refusals(running("dLhhd", "3.5.30").status(3, |it| it.version.patch = 29), &down);
}

#[test]
fn another_members_learner_or_alarm_is_in_the_way() {
    let learner = |view: &mut MemberView| view.member.is_learner = true;
    expect_refusals(on_node("dLhh").member(4, learner), &[("other-learner", "etcd-4 (4) is a learner")]);
    expect_refusals(on_node("dLh").member(1, learner), &[]);
    expect_refusals(on_node("dLh").alarm(2, AlarmKind::NoSpace), &[("alarm", "compact and defragment")]);
}

#[test]
fn a_handoff_is_in_the_way_until_it_is_complete() {
    let refusals =
        |phase| on_node("dLh").refusals_after(&Preflight { handoff: Some(phase), ..Preflight::default() });
    assert_eq!(refusals(Phase::Complete), []);
    assert!(matches!(&refusals(Phase::Verified)[..], [only] if only.is(ReplaceReason::HandoffInProgress)));
}

#[test]
fn an_owner_that_is_not_paused_or_a_gitops_tool_would_undo_the_edits() {
    let owned = |it: Scenario| it.set(|set| set.controller = Some("the Etcd a".into()));
    let unpaused = |it: Scenario| owned(it).with(|it| it.journal.stateful_set.as_mut().unwrap().owner = None);
    expect_refusals(unpaused(in_set("dLh")), &[("unknown-owner", "the Etcd a controls")]);
    expect_refusals(owned(in_set("dLh")), &[]);
    expect_refusals(unpaused(with_launcher("dLh")), &[]);
    let applied_by = |manager: &str| {
        in_set("dLh").set(|set| set.field_managers = vec!["kube-controller-manager".into(), manager.into()])
    };
    expect_refusals(applied_by("argocd-controller"), &[("unknown-owner", "argocd-controller controls")]);
    expect_refusals(applied_by("helm"), &[]);
}

#[test]
fn a_member_that_diverges_is_not_healthy() {
    let diverges = Preflight { old_diverges: true, ..Preflight::default() };
    assert_eq!(on_node("hLh").refusals_after(&diverges), []);
    assert_eq!(on_node("hLh").alarm(2, AlarmKind::NoSpace).refusals_after(&diverges).len(), 1);
}

#[test]
fn a_member_is_probed_only_where_that_could_lift_the_refusal() {
    let probed =
        |it: Scenario, waived| to_probe(Replacement { journal: &it.journal, seen: &it.observed() }, waived);
    assert_eq!(probed(on_node("hLh"), &[ReplaceReason::Alarm]), Some(OLD));
    assert_eq!(probed(on_node("hLh"), &[ReplaceReason::MemberHealthy]), None);
    let learner = on_node("hLh").member(1, |view| view.member.is_learner = true);
    for scenario in [on_node("dLh"), on_node("hLd"), on_node("Lhh"), learner] {
        assert_eq!(probed(scenario, &[]), None);
    }
}

#[test]
fn a_member_diverges_if_it_serves_no_reads_is_behind_or_has_another_member_list() {
    let answer = |revision, members: &[u64]| {
        let members = members.iter().copied().map(MemberId).collect();
        divergence::in_answers(&Probe { others_revision: 5, revision, members }, &on_node("hLh").seen.view)
    };
    assert_eq!([answer(Ok(5), &[1, 2, 3]), answer(Ok(6), &[3, 2, 1])], [None, None]);
    assert_eq!(answer(Ok(4), &[1, 2, 3]).unwrap(), "is at revision 4, and the others at 5");
    assert_eq!(answer(Err("timed out".into()), &[1, 2, 3]).unwrap(), "serves no reads (timed out)");
    assert_eq!(answer(Ok(5), &[1]).unwrap(), "has another member list (1)");
}

fn hashes(by_member: &[u32]) -> Hashes {
    Hashes { revision: 7, by_member: (1..).map(MemberId).zip(by_member.iter().copied()).collect() }
}

#[test]
fn a_members_data_diverges_only_against_a_majority() {
    assert!(divergence::in_data(OLD, &hashes(&[1, 2, 2])).unwrap().starts_with("holds other data"));
    for undecided in [&[2, 2, 2][..], &[1, 2], &[1, 2, 3], &[1, 1, 2]] {
        assert_eq!(divergence::in_data(OLD, &hashes(undecided)), None, "{undecided:?}");
    }
}

#[test]
fn different_data_is_refused_before_and_reported_after() {
    assert_eq!(survivors_differ(&hashes(&[1, 1])), None);
    assert!(survivors_differ(&hashes(&[1, 2])).unwrap().is(ReplaceReason::SurvivorsDiffer));

    let mut journal = on_node("dLh").journal;
    journal.comparison = Some(Comparison::of(&hashes(&[1, 1, 1])));
    assert_eq!(journal.comparison, Some(Comparison { revision: 7, mismatch: None }));
    assert_eq!(data_mismatch(&journal), None);
    journal.comparison = Some(Comparison::of(&hashes(&[1, 1, 2])));
    assert!(data_mismatch(&journal).unwrap().observed.ends_with("3 has 00000002"));
}
