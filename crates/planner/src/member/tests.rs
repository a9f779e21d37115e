//! Scenarios, each with the steps that the planner must answer.
//!
//! A cluster is written with one letter for each member, of which the first is to be replaced:
//! `L` leads, `h` is healthy, `d` is down.

mod node;
mod refusals;
mod selection;
mod set;

use std::time::Instant;

use super::checks::{Preflight, before_starting};
use super::forecast::assume;
use super::observation::{Claims, NodeState, Pod, SetState, Toggle};
use super::*;
use crate::etcd::membership::CommitHistory;
use crate::etcd::{Alarm, AlarmKind, ClusterId, Member, MemberId, MemberView, Status, View};
use crate::member::journal::{Identity, Owner, SavedSet};
use crate::text;
use crate::version::Version;

const OLD: MemberId = MemberId(1);
/// The number that the forecast gives to the new member.
const NEW: u64 = 0;

#[derive(Clone)]
struct Scenario {
    journal: Journal,
    seen: Observation,
}

fn on_node(members: &str) -> Scenario {
    let state = NodeState {
        in_service: true,
        written_for: None,
        initial_cluster: String::new(),
        is_running: true,
        answers_as: None,
        has_data: true,
    };
    Scenario::new(members, HostState::StaticPod(state))
}

fn in_set(members: &str) -> Scenario {
    let pod = Pod {
        is_scheduled: true,
        is_terminating: false,
        is_ready: false,
        joins: false,
        is_on_template: true,
        condition: "as found".into(),
    };
    let state = SetState {
        has_launcher: false,
        controller: None,
        field_managers: Vec::new(),
        owner_pause: Some(Toggle { found: false, now: false }),
        on_delete: Toggle { found: false, now: false },
        template_joins: false,
        template_is_edited: false,
        is_observed: true,
        rollout_is_pending: false,
        ready_pods: 2,
        claims: Claims::Old,
        pod: Some(pod),
    };
    let mut scenario = Scenario::new(members, HostState::StatefulSet(state));
    scenario.journal.stateful_set = Some(SavedSet {
        pod: "pod-1".into(),
        container: "etcd".into(),
        has_launcher: false,
        owner: Some(Owner { api_version: String::new(), name: "xyz".into(), pause: false.into() }),
        update_strategy: serde_json::Value::Null,
        start: serde_json::Value::Null,
        claims: vec!["data-pod-1".into()],
        old_claims: Vec::new(),
    });
    scenario
}

fn with_launcher(members: &str) -> Scenario {
    in_set(members).set(|set| set.has_launcher = true)
}

impl Scenario {
    fn new(members: &str, host: HostState) -> Self {
        let leader = members.find('L').map(|index| MemberId(index as u64 + 1));
        let member = |(state, number)| {
            let (id, name) = (MemberId(number), format!("etcd-{number}"));
            let status = Status {
                version: Version::new(3, 5, 16),
                leader,
                committed_index: 100,
                applied_index: 100,
                ..Status::of_follower(ClusterId(9), id, id)
            };
            let peer_urls = vec![format!("https://{name}:2380")];
            let member = Member { id, name, peer_urls, client_urls: Vec::new(), is_learner: false };
            MemberView { member, status: if state == 'd' { Err("refused".into()) } else { Ok(status) } }
        };
        let members: Vec<_> = members.chars().zip(1..).map(member).collect();
        let identity = Identity { name: "etcd-1".into(), peer_urls: members[0].member.peer_urls.clone() };
        let view = View {
            cluster: ClusterId(9),
            has_quorum: leader.is_some(),
            source: leader.unwrap_or(OLD),
            members,
        };
        let journal = Journal::new(&view, Some(OLD), identity);
        Self { journal, seen: Observation { view, alarms: Vec::new(), catch_up_index: None, host } }
    }

    fn observed(&self) -> Observation {
        let Observation { view, alarms, host, .. } = self.seen.clone();
        Observation::new(view, alarms, host, &mut CommitHistory::default(), Instant::now())
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn member(mut self, number: u64, change: impl FnOnce(&mut MemberView)) -> Self {
        change(self.seen.view.members.iter_mut().find(|view| view.member.id.0 == number).unwrap());
        self
    }

    fn status(self, number: u64, change: impl FnOnce(&mut Status)) -> Self {
        self.member(number, |view| change(view.status.as_mut().unwrap()))
    }

    fn down(self, number: u64) -> Self {
        self.member(number, |view| view.status = Err("refused".into()))
    }

    fn without(self, number: u64) -> Self {
        self.with(|it| it.seen.view.members.retain(|view| view.member.id.0 != number))
    }

    fn alarm(self, number: u64, kind: AlarmKind) -> Self {
        self.with(|it| it.seen.alarms.push(Alarm { member: MemberId(number), kind }))
    }

    fn node(mut self, change: impl FnOnce(&mut NodeState)) -> Self {
        let HostState::StaticPod(state) = &mut self.seen.host else { panic!("it is no static pod") };
        change(state);
        self
    }

    fn set(mut self, change: impl FnOnce(&mut SetState)) -> Self {
        let HostState::StatefulSet(state) = &mut self.seen.host else { panic!("it is no StatefulSet") };
        change(state);
        self
    }

    fn pod(self, change: impl FnOnce(&mut Pod)) -> Self {
        self.set(|set| change(set.pod.as_mut().unwrap()))
    }

    /// The same cluster once the step of this name has been taken.
    fn after(mut self, name: &str) -> Self {
        for _ in 0..30 {
            let Next::Do(step) = next(&self.journal, &self.observed()) else { break };
            assume(step, &mut self.journal, &mut self.seen);
            if step.name() == name {
                return self;
            }
        }
        panic!("{name} is never taken");
    }

    fn show(&self, next: Next) -> String {
        match next {
            Next::Do(step) => format!("{}: {}", step.name(), step.describe(&self.journal)),
            Next::Wait(what) => format!("wait: {what}"),
            Next::Done => "done".into(),
        }
    }

    /// The planner's answer: its name, or its whole line.
    #[track_caller]
    fn expect(&self, expected: &str) {
        let line = self.show(next(&self.journal, &self.observed()));
        assert_eq!(if expected.contains(':') { &line } else { name_in(&line) }, expected, "{line}");
    }

    fn forecast(&self) -> Vec<String> {
        forecast(self.journal.clone(), self.observed()).into_iter().map(|next| self.show(next)).collect()
    }

    /// The names of all the answers, if each step goes well.
    fn steps(&self) -> String {
        text::joined(self.forecast().iter().map(|line| name_in(line)), " ")
    }

    #[track_caller]
    fn expect_plan(&self, expected: &str) {
        assert_eq!(self.forecast(), expected.trim().lines().map(str::trim).collect::<Vec<_>>());
    }

    fn members(&self) -> String {
        let role = |view: &MemberView| if view.member.is_learner { "learner" } else { "voter" };
        text::list(self.seen.view.members.iter().map(|view| format!("{} {}", role(view), view.member)))
    }

    fn refusals(&self) -> Vec<crate::refusal::Refusal> {
        self.refusals_after(&Preflight::default())
    }

    fn refusals_after(&self, preflight: &Preflight) -> Vec<crate::refusal::Refusal> {
        before_starting(Replacement { journal: &self.journal, seen: &self.observed() }, preflight)
    }
}

fn name_in(line: &str) -> &str {
    line.split(':').next().unwrap()
}

#[test]
fn nothing_is_removed_or_deleted_unless_the_others_are_a_quorum() {
    let quorum = crate::etcd::quorum;
    for size in 2..=5 {
        for down in 0..1 << (size - 1) {
            let others: String =
                (0..size - 1).map(|index| if down >> index & 1 == 1 { 'd' } else { 'h' }).collect();
            let (members, healthy) = (format!("L{others}"), others.matches('h').count());
            assert_eq!(
                on_node(&members).steps().contains("remove"),
                healthy >= quorum(size - 1),
                "{members}"
            );
            assert_eq!(in_set(&members).steps().contains("delete"), healthy >= quorum(size - 1), "{members}");
            assert_eq!(
                with_launcher(&members).steps().contains("delete"),
                healthy >= quorum(size),
                "{members}"
            );
        }
    }
    on_node("hLd").expect("wait: the other members to be a quorum (etcd-3 (3) does not answer (refused))");
}

#[test]
fn nothing_happens_without_quorum_or_a_leader() {
    on_node("dhd")
        .expect("wait: etcd to have quorum (etcd-2 (2) has no leader, etcd-3 (3) does not answer (refused))");
    on_node("dLhh").down(2).expect("wait: an answer from etcd's leader");
    on_node("dLhh").after("start-pod").down(2).expect("wait: an answer from etcd's leader");
}

#[test]
fn a_cluster_that_the_member_founded_alone_is_not_believed() {
    let only_it_answers = on_node("dLh").with(|it| it.seen = on_node("L").seen);
    only_it_answers.expect("wait: an answer from one of the members that stay");

    let claims_to_lead = on_node("hLh").status(1, |it| (it.leader, it.term) = (Some(OLD), 7));
    claims_to_lead.expect("remove-member");
    assert!(claims_to_lead.refusals().is_empty());
}

#[test]
fn the_term_of_a_member_that_is_cut_off_does_not_hide_the_leader() {
    on_node("hLh").status(1, |it| (it.leader, it.term) = (None, 7)).expect("remove-member");
}

#[test]
fn leadership_goes_to_a_voter_that_has_caught_up() {
    let behind = |status: &mut Status| status.applied_index = 99;
    on_node("Lhh").status(2, behind).expect("move-leader: move leadership to 3");
    on_node("Lhh").status(3, behind).expect("move-leader: move leadership to 2");
    let all_behind = on_node("Lhh").status(2, behind).status(3, behind);
    all_behind.expect("wait: another voter to catch up, so that it can lead");
    assert!(all_behind.steps().ends_with("done"), "a dry run takes it that they will");
    on_node("hLh").status(3, behind).expect("remove-member");
}

#[test]
fn a_member_at_a_new_address_is_not_given_its_own_leadership() {
    let moved = on_node("Lhh").with(|it| it.journal.identity.peer_urls = vec!["https://new:2380".into()]);
    moved.expect("move-leader: move leadership to 2");
    assert!(moved.steps().ends_with("promote verify done"));
}

#[test]
fn only_the_old_members_alarms_are_disarmed() {
    let alarmed = on_node("dLh").alarm(2, AlarmKind::NoSpace).alarm(1, AlarmKind::Corrupt);
    alarmed.clone().after("remove-member").expect("disarm-alarm: disarm the CORRUPT alarm of 1");
    let disarmed = alarmed.after("disarm-alarm");
    assert_eq!(disarmed.seen.alarms, [Alarm { member: MemberId(2), kind: AlarmKind::NoSpace }]);
    disarmed.expect("stop-pod");
}

#[test]
fn a_learner_is_promoted_only_with_all_that_the_leader_had_committed() {
    let started = || on_node("dLh").after("start-pod");
    started().status(NEW, |it| it.applied_index = 95).expect("wait: etcd-1 to apply 5 more entries");
    started().status(NEW, |it| it.applied_index = 99).expect("wait");
    started().expect("promote");
}

#[test]
fn under_writes_a_learner_is_held_to_the_previous_observation() {
    let (mut commits, now) = (CommitHistory::default(), Instant::now());
    let before = on_node("dLh").after("start-pod");
    let later = before.clone().status(2, |leader| leader.committed_index = 110);
    let [_, seen] =
        [before.seen, later.seen].map(|it| Observation::new(it.view, it.alarms, it.host, &mut commits, now));
    assert_eq!(next(&later.journal, &seen), Step::Promote(MemberId(NEW)).into());
}

#[test]
fn a_promotion_waits_until_the_larger_cluster_has_quorum() {
    let started = on_node("dLhh").after("start-pod").down(4);
    started.expect("promote");
    started.down(3).expect(
        "wait: enough voters for a larger quorum \
         (etcd-3 (3) does not answer (refused), etcd-4 (4) does not answer (refused))",
    );
}

#[test]
fn the_forecast_changes_no_other_member() {
    let crowded = on_node("dLhh").member(4, |view| view.member.is_learner = true).after("verify");
    assert_eq!(crowded.members(), "voter etcd-2 (2), voter etcd-3 (3), learner etcd-4 (4), voter etcd-1 (0)");
    assert_eq!(
        crowded.seen.view.statuses().map(|status| status.member.0).collect::<Vec<_>>(),
        [2, 3, 4, NEW]
    );
    assert_eq!(
        with_launcher("dLh").after("verify").members(),
        "voter etcd-2 (2), voter etcd-3 (3), voter etcd-1 (0)"
    );
}

#[test]
fn the_survivors_are_compared_before_the_old_data_is_given_up() {
    let to_compare = |members| {
        let Scenario { journal, seen } = on_node(members);
        Replacement { journal: &journal, seen: &seen }.survivors_to_compare()
    };
    assert_eq!(to_compare("hLdh"), Some(vec![MemberId(2), MemberId(4)]));
    assert_eq!(to_compare("dLhh").map(|all| all.len()), Some(3));
    assert_eq!([to_compare("hL"), to_compare("L")], [None, None]);
    assert_eq!(names_of_steps(Step::gives_up_old_data), "remove-member remove-member delete-claims");
}

#[test]
fn every_step_in_a_stateful_set_may_change_the_membership() {
    assert_eq!(
        names_of_steps(|step| !step.may_change_membership()),
        "move-leader stop-pod set-data-aside start-pod verify verify"
    );
}

/// Of a replacement on a node, and then of one in a StatefulSet.
fn names_of_steps(is_wanted: impl Fn(Step) -> bool) -> String {
    let all = [on_node("Lhh"), in_set("dLh")]
        .into_iter()
        .flat_map(|it| forecast(it.journal.clone(), it.observed()));
    let names = all.filter_map(|next| match next {
        Next::Do(step) if is_wanted(step) => Some(step.name()),
        _ => None,
    });
    text::joined(names, " ")
}

#[test]
fn only_healthy_members_that_stay_are_trusted_with_the_member_list() {
    let Scenario { journal, seen } = on_node("hLdh");
    assert_eq!(journal.trusted_voters(&seen.view), [MemberId(2), MemberId(4)]);
}
