use super::{Case, HOLD, TWO_OF_THREE, after, record, seen};
use crate::handoff::model::{AttemptId, Check, ClosedAdmission, Command, Intent, Phase, Size, Waivers};
use crate::handoff::plan::entry::{self, Entry};
use crate::handoff::plan::start::{self, Aborting, Finishing, Joining};

#[test]
fn a_rerun_goes_through_the_checks_again_unless_etcd_has_started() {
    assert_eq!(start::joining(Some(Intent::Join), false, false), Ok(Joining::Begin));
}

#[test]
fn the_first_machine_of_a_complete_handoff_is_a_legacy_node_of_the_next() {
    let mut shared = seen(&after("cluster 1; given bootstrap hold"));
    let aborting = start::aborting(AttemptId(99), Intent::Completed, Some(record(&mut shared)));
    assert_eq!(aborting, Ok(Aborting::AsLegacyNode));
}

#[test]
fn a_hook_that_holds_does_not_leave_the_intent_to_finish() {
    let finishing = start::finishing(Command::Postkubeadm { hold: true }, Intent::Join);
    assert_eq!(finishing, Ok(Finishing::Run(Intent::Hold)));
}

#[test]
fn a_command_for_another_attempt_is_refused() {
    let verdicts = [None, Some(1), Some(2)].map(|it| start::require_attempt(it.map(AttemptId), AttemptId(1)));
    assert_eq!(verdicts.map(|verdict| verdict.is_ok()), [true, true, false]);
}

#[test]
fn an_abort_stays_pending_only_for_the_undecided_attempt_that_it_was_meant_for() {
    let mut record = record(&mut seen(&after(HOLD))).clone();
    let (own, other) = (Some(record.attempt), Some(AttemptId(99)));
    for (asked, expected) in [(None, own), (own, own), (other, None)] {
        assert_eq!(start::pending_attempt(asked, Some(Some(&record))), expected);
    }
    assert_eq!(start::pending_attempt(other, None), other, "no member answers");
    record.phase = Phase::Removing;
    assert_eq!(start::pending_attempt(own, Some(Some(&record))), None);
}

#[test]
fn only_the_machine_of_a_handoff_to_one_is_the_only_machine() {
    for (events, name, expected) in
        [(HOLD, "new-1", true), (HOLD, "other", false), (TWO_OF_THREE, "new-1", false)]
    {
        assert_eq!(start::is_the_only_machine(name, record(&mut seen(&after(events)))), expected);
    }
}

#[test]
fn an_abort_closes_admission_once_the_handoff_is_over_and_unless_it_is_closed() {
    let mut now = seen(&after(HOLD));
    let aborted = record(&mut now).clone();
    let closed = ClosedAdmission::by_abort_of(&aborted);
    assert_eq!(start::admission_to_close(&aborted, &now.keys), None);
    record(&mut now).phase = Phase::Complete;
    assert_eq!(start::admission_to_close(&aborted, &now.keys), Some(closed.clone()));
    now.keys.closed_admission = Some((closed, 1));
    assert_eq!(start::admission_to_close(&aborted, &now.keys), None);
}

#[test]
fn after_an_abort_a_new_machine_is_refused_before_the_checks_unless_that_is_skipped() {
    let keys = seen(&after(&format!("{HOLD}; given abort"))).keys;
    let part = entry::part(&Entry::First, Size::ONE, &keys, &[], 99);
    assert!(entry::require_admission(&part, &keys, &Waivers::default()).is_err());
    assert!(entry::require_admission(&part, &keys, &Waivers([Check::AdmissionClosed].into())).is_ok());
}

#[test]
fn admission_reopens_after_no_refusal_but_that_of_a_complete_handoff() {
    assert!(start::may_reopen_after(&[Check::TooLateToAbort.refuse("", "")]));
    assert!(!start::may_reopen_after(&[Check::Quorum.refuse("", "")]));
}

#[test]
fn a_guardian_bypasses_the_lock_only_for_a_machine_that_must_leave() {
    assert!(!start::is_dismissed(&Case::after(HOLD).observation()));
    assert!(start::is_dismissed(&Case::aborting(HOLD).observation()));
}
