use super::super::world::time;
use super::{Case, HOLD, TWO_OF_THREE, record};
use crate::etcd::{Alarm, AlarmKind, Hashes, MemberId};
use crate::handoff::model::{
    Change, Check, ClaimId, Command, FinishFlags, Goal, Next, Phase, Probe, Step, Wait, Warning,
};
use crate::handoff::plan::context::Context;
use crate::handoff::plan::details::{self, WhoPauses};
use crate::handoff::plan::entry::{self, Entry};

const CORRUPT: Alarm = Alarm { member: MemberId(0), kind: AlarmKind::Corrupt };

#[test]
fn a_corrupt_alarm_is_disarmed_without_a_comparison_only_if_one_member_stays() {
    let abort = Step::Amend(Change::Abort(String::new()), vec![CORRUPT]);
    for (events, step, expected) in [
        (HOLD, &abort, Ok(())),
        ("cluster 2; given bootstrap hold", &abort, Err(Step::CompareData.into())),
        (HOLD, &Step::DisarmAlarm(CORRUPT), Err(Step::CompareData.into())),
    ] {
        assert_eq!(Case::after(events).ask(|it| it.may_disarm(step)), expected, "{events}: {step}");
    }
}

#[test]
fn a_corrupt_alarm_is_disarmed_if_the_machine_that_leaves_is_the_one_that_differs() {
    let mut case = Case::after(TWO_OF_THREE);
    let places = record(&mut case.shared).group.places.clone();
    let hash = |id| (id, u32::from(Some(id) == places[0].verified_member));
    let by_member = case.shared.view.members.iter().map(|view| hash(view.member.id)).collect();
    case.run.hashes = Some((time(case.world.etcd.now), Hashes { revision: 1, by_member }));
    let may_leave = places.iter().map(|place| {
        let step = Step::Amend(Change::LeavePlace(place.clone().into(), String::new()), vec![CORRUPT]);
        case.ask(|it| it.may_disarm(&step)).is_ok()
    });
    assert_eq!(Vec::from_iter(may_leave), [true, false]);
}

#[test]
fn guardians_pause_their_api_servers_only_among_several_and_while_etcd_takes_writes() {
    let who = |case: &Case| {
        let (record, to) = (case.shared.keys.record.as_ref().unwrap(), &case.world.own().unwrap().member);
        details::pause(&case.shared, record, to, Some(&case.local.node), &FinishFlags::default())
    };
    assert!(matches!(who(&Case::after(HOLD)), WhoPauses::Own));
    let mut several = Case::after(TWO_OF_THREE);
    assert!(matches!(who(&several), WhoPauses::Guardians(2)));
    several.shared.alarms.push(CORRUPT);
    assert!(matches!(who(&several), WhoPauses::Own));
}

#[test]
fn only_a_finish_that_skips_an_alarm_in_removing_goes_on_without_the_drivers_key() {
    for (has_alarm, command, phase, goes_on) in [
        (true, Command::Finish, Phase::Removing, true),
        (false, Command::Finish, Phase::Removing, false),
        (true, Command::Guardian, Phase::Removing, false),
        (true, Command::Finish, Phase::Verified, false),
    ] {
        let mut case = Case::after(TWO_OF_THREE);
        case.options.waived.0.insert(Check::Alarm);
        case.shared.alarms.extend(has_alarm.then_some(CORRUPT));
        (case.options.command, record(&mut case.shared).phase) = (command, phase);
        assert_eq!(case.ask(|it| it.become_driver()).is_ok(), goes_on, "{has_alarm} {command:?} {phase}");
    }
}

#[test]
fn a_machine_waits_for_a_place_that_the_driver_is_about_to_open() {
    let mut case = Case::after(TWO_OF_THREE);
    record(&mut case.shared).group.stated.as_mut().unwrap().goal = Goal::Finish;
    let entry = entry::entry(case.local.claim.wanted, &case.shared.keys, None);
    assert_eq!(entry, Ok(Entry::Wait("the next place is not open yet".into())));
}

#[test]
fn a_machine_with_the_name_or_the_address_of_another_gets_no_place() {
    for shares_the_name in [true, false] {
        let mut case = Case::after("cluster 3 members=3; given on 1 bootstrap hold");
        case.local.claim.id = ClaimId(99);
        match shares_the_name {
            true => case.local.node.address = [10, 0, 0, 99].into(),
            false => case.local.node.name = "other".into(),
        }
        let next = case.ask(|it| it.claim_a_place(&case.local).map(drop));
        assert!(matches!(&next, Err(Next::Refuse(refusal)) if refusal.is(Check::MemberName)), "{next:?}");
    }
}

#[test]
fn a_finish_that_gives_up_beyond_the_hold_notes_that_so_that_the_guardians_shrink_it() {
    let mut case =
        Case::after("cluster 2 members=3; given arm all; given on 1 bootstrap; given on 2 bootstrap");
    (case.run.has_stated_the_goal, case.run.expired) = (true, [(Wait::Places, String::new())].into());
    let next = case.plan(Command::Finish);
    assert!(matches!(next, Next::Do(Step::Amend(Change::NoteSetback(_), _))), "{next:?}");
}

#[test]
fn a_hold_shrinks_only_while_there_are_legacy_members_to_leave_the_quorum_to() {
    let mut case = Case::after(TWO_OF_THREE);
    case.run.expired.insert(Wait::Tie, String::new());
    case.shared.view.members.retain(|view| view.member.id != MemberId(3));
    record(&mut case.shared).group.open = 1;
    let next = case.plan(Command::Guardian);
    assert!(matches!(next, Next::Do(Step::Amend(Change::Shrink(..), _))), "{next:?}");
    // As if both had been replaced by hand.
    record(&mut case.shared).legacy.members.clear();
    assert_eq!(case.plan(Command::Guardian), Next::Wait(Wait::Operator, String::new()));
}

#[test]
fn a_balancer_that_cannot_route_the_driver_to_itself_passes_only_if_a_switch_will_prove_it() {
    let next = |case: &Case, to_the_others: Result<(), String>| {
        let mut observation = case.observation();
        observation.answers.insert(Probe::EndpointLeadsToEvery, Err("it misses this one".into()));
        observation.answers.insert(Probe::EndpointLeadsToTheOthers, to_the_others);
        let context = Context::new(&observation, &case.run, &case.options).unwrap();
        context.handoff().unwrap().balancer_leads_to_every_machine()
    };
    let waits = Err(Next::Wait(Wait::Endpoint, "it misses this one".into()));
    let mut armed = Case::after(TWO_OF_THREE);
    assert_eq!(next(&armed, Err("all are answered".into())), waits);
    assert!(matches!(next(&armed, Ok(())), Err(Next::Warn(Warning::OwnRoute, Some(_)))));
    armed.run.considered.insert(Warning::OwnRoute);
    assert_eq!(next(&armed, Ok(())), Ok(()));
    assert_eq!(next(&armed, Err("all are answered".into())), waits);
    assert_eq!(next(&Case::after(HOLD), Ok(())), waits);
}
