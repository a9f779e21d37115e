//! Which member is meant, and the reasons not to start.

use super::super::checks::{ReplaceReason, located, same_replacement, select, unknown_member};
use super::*;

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
fn a_member_is_selected_by_its_name_or_id() {
    let view = on_node("dLh").member(2, |twin| twin.member.name = "etcd-1".into()).seen.view;
    let id = |wanted| select(&view, wanted).unwrap().map(|member| member.id.0);
    assert_eq!(["1", "etcd-3", "etcd"].map(id), [Some(1), Some(3), None]);

    let ambiguous = select(&view, "etcd-1").unwrap_err();
    assert!(ambiguous.is(ReplaceReason::AmbiguousMember));
    assert!(
        ambiguous
            .observed
            .ends_with("etcd-1 (1) at https://etcd-1:2380 or etcd-1 (2) at https://etcd-2:2380")
    );
    assert!(unknown_member(&view, "etcd").observed.ends_with("etcd-1 (1), etcd-1 (2), etcd-3 (3)"));
}

#[test]
fn a_member_that_never_started_is_shown_by_its_address() {
    let view = on_node("dLh").after("add-learner").seen.view;
    assert_eq!(located(&view.members[2].member), "0 (at https://etcd-1:2380)");
}

#[test]
fn an_unfinished_replacement_is_resumed_by_any_of_its_names_and_blocks_the_rest() {
    let Scenario { journal, seen } = in_set("dLh").after("add-learner");
    for wanted in ["etcd-1", "pod-1", "1", "0"] {
        assert_eq!(same_replacement(&journal, &seen.view, wanted), Ok(()), "{wanted}");
    }
    for wanted in ["etcd-2", "pod-2", "2", "9"] {
        assert!(
            same_replacement(&journal, &seen.view, wanted).unwrap_err().is(ReplaceReason::OtherReplacement)
        );
    }
}
