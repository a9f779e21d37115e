use super::checks::{ReplaceReason, before_starting, select};
use super::forecast::assume;
use super::stateful_set::{Claims, Pod, Switch};
use super::*;
use crate::etcd::{AlarmKind, ClusterId, Member};
use crate::repair::member::journal::Seat;
use crate::version::Version;

const OLD: MemberId = MemberId(1);

/// One letter for each member, of which the first is to be replaced: Leader, healthy or down.
fn cluster(members: &str, site: SiteState) -> (Journal, Observation) {
    let leader = members.find('L').map(|index| MemberId(index as u64 + 1));
    let member = |(state, number)| {
        let (id, name) = (MemberId(number), format!("etcd-{number}"));
        let status = Status {
            cluster: ClusterId(9),
            member: id,
            version: Version::new(3, 5, 16),
            leader,
            term: 2,
            committed_index: 100,
            applied_index: 100,
            revision: 50,
            db_bytes: 0,
            db_bytes_in_use: 0,
            is_learner: false,
            errors: Vec::new(),
        };
        let peer_urls = vec![format!("https://{name}:2380")];
        let member = Member { id, name, peer_urls, client_urls: Vec::new(), is_learner: false };
        MemberView { member, status: if state == 'd' { Err("refused".into()) } else { Ok(status) } }
    };
    let members: Vec<_> = members.chars().zip(1..).map(member).collect();
    let seat = Seat { name: "etcd-1".into(), peer_urls: members[0].member.peer_urls.clone() };
    let view =
        View { cluster: ClusterId(9), has_quorum: leader.is_some(), source: leader.unwrap_or(OLD), members };
    (
        Journal::new(&view, Some(OLD), seat),
        Observation { view, alarms: Vec::new(), committed_before: None, site },
    )
}

fn on_node() -> SiteState {
    SiteState::StaticPod(static_pod::State {
        in_service: true,
        written_for: None,
        initial_cluster: String::new(),
        is_running: true,
        answers_as: None,
        has_data: true,
    })
}

fn in_set(adjust: impl FnOnce(&mut stateful_set::State)) -> SiteState {
    let pod = Pod {
        is_scheduled: true,
        is_terminating: false,
        is_ready: false,
        joins: false,
        is_on_template: true,
        condition: String::new(),
    };
    let mut state = stateful_set::State {
        has_launcher: false,
        owner_pause: Some(Switch { found: false, now: false }),
        on_delete: Switch { found: false, now: false },
        template_joins: false,
        template_is_edited: false,
        is_observed: true,
        rollout_is_pending: false,
        ready_pods: 2,
        claims: Claims::Old,
        pod: Some(pod),
    };
    adjust(&mut state);
    SiteState::StatefulSet(state)
}

fn steps((journal, seen): (Journal, Observation)) -> String {
    let name = |next| match next {
        Next::Do(step) => step.name(),
        Next::Wait(_) => "WAIT",
        Next::Done => "DONE",
    };
    text::joined(forecast(journal, seen).into_iter().map(name), " ")
}

/// The same cluster once the step of this name has been taken.
fn after(name: &str, (mut journal, mut seen): (Journal, Observation)) -> (Journal, Observation) {
    while let Next::Do(step) = next(&journal, &seen) {
        assume(step, &mut journal, &mut seen);
        if step.name() == name {
            return (journal, seen);
        }
    }
    panic!("{name} is never taken");
}

fn refusals((journal, seen): &(Journal, Observation)) -> Vec<&'static str> {
    before_starting(Situation { journal, seen }).iter().map(|refusal| refusal.name()).collect()
}

fn set_of(seen: &mut Observation) -> &mut stateful_set::State {
    let SiteState::StatefulSet(state) = &mut seen.site else { panic!("it is no StatefulSet") };
    state
}

#[test]
fn a_static_pod_stops_after_its_removal_and_before_its_data_moves() {
    let rest = "remove-member stop-pod set-data-aside add-learner start-pod promote verify DONE";
    assert_eq!(steps(cluster("dLh", on_node())), rest);
    assert_eq!(steps(cluster("Lh", on_node())), format!("move-leader {rest}"));
}

#[test]
fn a_template_is_edited_only_while_updates_are_held_and_restored_before_the_vote() {
    assert_eq!(
        steps(cluster("dLh", in_set(|_| {}))),
        "pause-owner hold-updates edit-template remove-member add-learner delete-claims delete-pod \
         restore-template restart-learner promote verify resume-updates resume-owner DONE"
    );
}

#[test]
fn what_was_found_paused_or_held_stays_so() {
    let on = Switch { found: true, now: true };
    let site =
        in_set(|state| (state.owner_pause, state.on_delete, state.template_joins) = (Some(on), on, true));
    assert_eq!(
        steps(cluster("dLh", site)),
        "remove-member add-learner delete-claims delete-pod promote verify DONE"
    );
}

#[test]
fn a_launcher_gets_a_new_volume_and_nothing_else() {
    let site = || in_set(|state| state.has_launcher = true);
    assert_eq!(steps(cluster("dLh", site())), "delete-claims delete-pod verify DONE");
    assert_eq!(refusals(&cluster("hL", site())), ["no-quorum"]);
}

#[test]
fn nothing_is_removed_or_deleted_unless_the_others_are_a_quorum() {
    for size in 2..=5 {
        for down in 0..1 << (size - 1) {
            let others: String =
                (0..size - 1).map(|index| if down >> index & 1 == 1 { 'd' } else { 'h' }).collect();
            let healthy = others.matches('h').count();
            let plan = |site| steps(cluster(&format!("L{others}"), site));
            assert_eq!(plan(on_node()).contains("remove"), healthy >= quorum(size - 1), "{others}");
            assert_eq!(plan(in_set(|_| {})).contains("delete"), healthy >= quorum(size - 1), "{others}");
            let with_launcher = plan(in_set(|state| state.has_launcher = true));
            assert_eq!(with_launcher.contains("delete"), healthy >= quorum(size), "{others}");
        }
    }
}

#[test]
fn a_learner_is_promoted_only_with_all_that_the_leader_had_committed() {
    let (journal, mut seen) = after("start-pod", cluster("dLh", on_node()));
    seen.view.members[2].status.as_mut().unwrap().applied_index = 95;
    assert_eq!(next(&journal, &seen), Next::Wait("etcd-1 to apply 5 more entries".into()));
    seen.committed_before = Some(95);
    assert!(matches!(next(&journal, &seen), Next::Do(Step::Promote(_))));
}

#[test]
fn a_learner_that_someone_removed_is_replaced_with_its_data() {
    let (journal, mut seen) = after("delete-pod", cluster("dLh", in_set(|_| {})));
    seen.view.members.pop();
    assert!(steps((journal, seen)).starts_with("condemn-claims add-learner delete-claims delete-pod"));
}

#[test]
fn a_pod_that_came_before_its_claim_went_is_deleted_again() {
    let (journal, mut seen) = after("delete-claims", cluster("dLh", in_set(|_| {})));
    set_of(&mut seen).pod.as_mut().unwrap().is_scheduled = false;
    assert!(matches!(next(&journal, &seen), Next::Wait(_)));
    set_of(&mut seen).claims = Claims::Missing;
    assert_eq!(next(&journal, &seen), Next::Do(stateful_set::Step::DeletePod.into()));
}

#[test]
fn a_pending_rollout_is_not_resumed_while_a_member_is_down() {
    assert!(steps(cluster("dLhhd", in_set(|_| {}))).ends_with("DONE"));
    assert!(
        steps(cluster("dLhhd", in_set(|state| state.rollout_is_pending = true))).ends_with("verify WAIT")
    );
}

#[test]
fn a_cluster_that_the_member_founded_alone_is_not_believed() {
    let (journal, _) = cluster("dLh", on_node());
    assert_eq!(steps((journal, cluster("L", on_node()).1)), "WAIT");
}

#[test]
fn refuses_for_each_reason() {
    for (members, expected) in [
        ("dLh", &[][..]),
        ("hLh", &["member-healthy"]),
        ("L", &["no-quorum"]),
        ("dh", &["no-quorum"]),
        ("hLd", &["no-quorum"]),
        ("dLhhd", &["other-member-down"]),
    ] {
        assert_eq!(refusals(&cluster(members, on_node())), expected, "{members}");
    }
    let mut newer = cluster("dLhhd", on_node());
    newer
        .1
        .view
        .members
        .iter_mut()
        .flat_map(|view| &mut view.status)
        .for_each(|status| status.version.patch = 30);
    assert!(refusals(&newer).is_empty());

    let mut crowded = cluster("dLhh", on_node());
    crowded.1.view.members[3].member.is_learner = true;
    crowded.1.alarms.push(Alarm { member: MemberId(2), kind: AlarmKind::NoSpace });
    assert_eq!(refusals(&crowded), ["other-learner", "alarm"]);

    crowded.1.view.members[1].member.name = "etcd-1".into();
    assert!(select(&crowded.1.view, "etcd-1").unwrap_err().is(ReplaceReason::AmbiguousMember));
    assert_eq!(select(&crowded.1.view, "1").unwrap().unwrap().id, OLD);
}

#[test]
fn a_corrupt_member_is_not_healthy_and_its_alarm_goes_with_it() {
    let mut corrupt = cluster("hLh", on_node());
    corrupt.1.alarms.push(Alarm { member: OLD, kind: AlarmKind::Corrupt });
    assert!(refusals(&corrupt).is_empty());
    assert!(steps(corrupt).starts_with("remove-member disarm-alarm stop-pod"));
}
