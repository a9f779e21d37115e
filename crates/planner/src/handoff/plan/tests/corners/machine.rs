use super::super::world::time;
use super::{Case, HOLD, record, seen};
use crate::etcd::{ClusterId, Hashes, MemberId, Status};
use crate::handoff::model::{
    AttemptId, Change, Check, ClaimId, Command, EndpointKind, Intent, Kubeadm, Next, Probe, Step, Wait,
};

const LEARNER: &str = "cluster 1; given prekubeadm until joined";

fn abort_because(reason: &str) -> Next {
    Step::BeginAbort(reason.into()).into()
}

#[test]
fn only_a_prekubeadm_that_has_never_seen_its_record_writes_one() {
    let mut case = Case::after("cluster 1; given prekubeadm until save-snapshot");
    assert_eq!(case.plan(Command::Prekubeadm), Step::WriteRecord.into());
    assert_eq!(case.plan(Command::Guardian), abort_because("prekubeadm did not finish"));
    case.local.was_recorded = true;
    assert_eq!(case.plan(Command::Prekubeadm), abort_because("the handoff was aborted from another node"));
}

#[test]
fn a_member_that_was_removed_is_added_again_only_if_it_never_ran() {
    let removed = abort_because("this node's member was removed");
    let mut case = Case::after(&format!("{LEARNER}; remove new"));
    assert_eq!(case.plan(Command::Prekubeadm), Step::AddLearner.into());
    case.local.etcd_in_place = true;
    assert_eq!(case.plan(Command::Prekubeadm), removed);
    // The operator has said that the data was there before.
    case.options.waived.0.insert(Check::DataDirectory);
    assert_eq!(case.plan(Command::Prekubeadm), Step::AddLearner.into());
    record(&mut case.shared).group.places[0].verified_member = Some(MemberId(2));
    assert_eq!(case.plan(Command::Prekubeadm), abort_because("its member was removed"));
}

#[test]
fn a_voter_that_joined_after_the_comparison_is_compared_too() {
    let mut case = Case::after(HOLD);
    let hashes = Hashes { revision: 1, by_member: vec![(MemberId(1), 0), (MemberId(2), 0)] };
    (case.run.hashes, case.local.intent) = (Some((time(case.world.etcd.now), hashes)), Intent::Finish);
    record(&mut case.shared).group.places[0].verified_member = None;
    assert!(matches!(case.plan(Command::Guardian), Next::Do(Step::Amend(Change::VerifyPlace(..), _))));
    case.world.etcd.add_voter("late", 7);
    case.shared.view = seen(&case.world).view;
    assert_eq!(case.plan(Command::Guardian), Step::CompareData.into());
}

#[test]
fn the_guardian_calls_off_a_retirement_that_nobody_finishes() {
    let case = Case::after(&format!("{HOLD}; given finish until enter-retiring"));
    assert!(matches!(case.plan(Command::Guardian), Next::Do(Step::Amend(Change::Halt(_), _))));
}

#[test]
fn with_no_way_back_the_refusal_says_why_the_machine_wanted_one() {
    let mut case = Case::after(&format!("{HOLD}; elect 2; remove 1"));
    record(&mut case.shared).group.places[0].verified_member = None;
    case.world.raise_alarm(MemberId(2));
    case.shared.alarms = case.world.etcd.alarms.clone();
    let Next::Refuse(refusal) = case.plan(Command::Guardian) else { panic!("it must refuse") };
    let beginning = "this node's member raised a NOSPACE alarm, but someone else has removed every legacy";
    assert!(refusal.observed.starts_with(beginning), "{refusal:?}");
}

#[test]
fn an_abort_waits_for_the_endpoint_only_if_a_balancer_has_clients_here() {
    let mut voter = Case::aborting(HOLD);
    voter.failing = Some(Probe::EndpointLeadsElsewhere);
    assert_eq!(voter.plan(Command::Abort), Next::Wait(Wait::LegacyBackend, "no".into()));
    voter.options.endpoint_kind = EndpointKind::Vip;
    assert_eq!(voter.plan(Command::Abort), Step::StopApiServer.into());

    let mut learner = Case::aborting(LEARNER);
    (learner.failing, learner.local.api_server_in_service) = (Some(Probe::EndpointLeadsElsewhere), true);
    assert_eq!(learner.plan(Command::Abort), Step::StopApiServer.into());
}

#[test]
fn the_member_stays_until_its_api_server_has_closed() {
    let mut case = Case::aborting(HOLD);
    (case.local.api_server_in_service, case.local.api_server_set_aside) = (false, true);
    assert_eq!(case.plan(Command::Abort), Next::Wait(Wait::ApiServerStop, "it still listens".into()));
}

#[test]
fn without_a_record_etcd_is_left_running_while_it_takes_itself_for_a_voter_of_this_cluster() {
    let mut case = Case::aborting(HOLD);
    let voting = case.local.etcd.clone().unwrap();
    case.shared.keys.record = None;
    case.shared.view.members.retain(|view| view.member.id != voting.member);
    assert_eq!(case.plan(Command::Abort), Next::Wait(Wait::Members, "this node's member still votes".into()));
    for status in [
        Status { is_learner: true, ..voting.clone() },
        Status { leader: None, ..voting.clone() },
        Status { cluster: ClusterId(0xbad), ..voting },
    ] {
        case.local.etcd = Some(status);
        assert_eq!(case.plan(Command::Abort), Step::StopApiServer.into(), "{:?}", case.local.etcd);
    }
}

#[test]
fn a_learner_at_this_address_is_removed_unless_a_later_handoff_has_added_it() {
    let mut case = Case::aborting(LEARNER);
    record(&mut case.shared).attempt = AttemptId(99);
    assert_eq!(case.plan(Command::Abort), Step::Tidy(Intent::Aborted).into());
    case.shared.keys.record = None;
    let learner = case.world.own().unwrap().member.clone();
    assert_eq!(case.plan(Command::Abort), Step::RemoveMember(learner).into());
}

#[test]
fn objects_are_put_back_only_if_this_attempt_can_have_changed_them() {
    let mut case = Case::aborting(&format!("{LEARNER}; remove new"));
    case.failing = Some(Probe::ObjectsAsFound);
    record(&mut case.shared).attempt = AttemptId(99);
    assert_eq!(case.plan(Command::Abort), Step::Tidy(Intent::Aborted).into());
    case.shared.keys.record = None;
    assert_eq!(case.plan(Command::Abort), Step::RestoreObjects.into());
    case.local.was_recorded = false;
    assert_eq!(case.plan(Command::Abort), Step::Tidy(Intent::Aborted).into());
}

#[test]
fn a_learner_that_a_later_handoff_lists_as_legacy_stays() {
    let mut case = Case::aborting(LEARNER);
    let later = record(&mut case.shared);
    (later.attempt, later.group.places) = (AttemptId(99), vec![]);
    later.legacy.members.push(case.world.own().unwrap().member.clone());
    assert_eq!(case.plan(Command::Abort), Step::Tidy(Intent::Aborted).into());
}

#[test]
fn an_abort_leaves_another_machines_learner_alone() {
    let mut case = Case::aborting(LEARNER);
    let learner = case.world.own().unwrap().member.clone();
    assert_eq!(case.ask(|it| it.no_trace_in_etcd()), Err(Step::RemoveMember(learner).into()));
    record(&mut case.shared).new_node.peer_urls.clear();
    assert_eq!(case.ask(|it| it.no_trace_in_etcd()), Ok(()));
}

#[test]
fn an_abort_waits_for_kubeadm_unless_this_members_alarm_stops_all_writes() {
    let waiting = Next::Wait(Wait::Kubeadm, String::new());
    for (raiser, expected) in [(MemberId(1), waiting), (MemberId(2), Step::StopApiServer.into())] {
        let mut case = Case::aborting(HOLD);
        case.world.raise_alarm(raiser);
        (case.shared.alarms, case.local.kubeadm) = (case.world.etcd.alarms.clone(), Kubeadm::Running);
        assert_eq!(case.plan(Command::Abort), expected);
    }
}

#[test]
fn a_machine_that_was_taken_out_deletes_its_node_unless_that_may_be_anothers() {
    let taken_out = || {
        let mut case = Case::after(&format!("{LEARNER}; remove new"));
        (case.local.claim.id, case.local.intent) = (ClaimId(99), Intent::Abort);
        case.failing = Some(Probe::OwnNodeIsGone);
        case
    };
    let tidy = Step::Tidy(Intent::Aborted).into();
    assert_eq!(taken_out().plan(Command::Guardian), tidy, "a machine of its name has a place");

    let mut case = taken_out();
    case.local.node.name = "gone".into();
    assert_eq!(case.plan(Command::Guardian), Step::ClearAway("gone".into()).into());
    case.local.was_recorded = false;
    assert_eq!(case.plan(Command::Guardian), tidy);
}

#[test]
fn no_legacy_member_goes_while_the_only_new_one_is_down() {
    let mut case = Case::after("cluster 3; given bootstrap hold; given finish until enter-removing");
    case.shared.view.members[3].status = Err("down".into());
    case.run.expired.insert(Wait::NewMembers, String::new());
    let next = case.ask(|it| it.remove_legacy_members(it.own_place().unwrap()).map(drop));
    let Err(Next::Refuse(refusal)) = next else { panic!("{next:?}") };
    assert!(refusal.observed.starts_with("the new members would be no quorum"), "{refusal}");
}

#[test]
fn a_guardian_holds_after_a_failed_proof_but_not_while_its_member_is_a_learner() {
    let mut case = Case::after("cluster 3; given prekubeadm until joined; kubeadm; kill");
    let [.., legacy, learner] = &mut case.shared.view.members[..] else { panic!("there are four") };
    (learner.status, legacy.status) = (legacy.status.clone(), Err("down".into()));
    case.shared.view.members[1].status = Err("down".into());
    (case.shared.catch_up_index, case.run.expired) = (Some(0), [(Wait::Members, String::new())].into());
    let next = case.plan(Command::Guardian);
    assert!(matches!(&next, Next::Refuse(refusal) if refusal.is(Check::Quorum)), "{next:?}");
}
