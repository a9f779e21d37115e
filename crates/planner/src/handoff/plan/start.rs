//! What a command sets out to do, given what this machine remembers of a handoff.

use crate::handoff::model::{
    AttemptId, Check, ClosedAdmission, Command, EndpointKind, Intent, Observation, Phase, Place, Record,
    StoredKeys, reason,
};
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Joining {
    /// Run the checks, and begin or go on with an attempt that has not started etcd.
    Begin,
    /// Run the loop as this command. If that ends in an abort, begin anew.
    Resume(Command),
    AlreadyDone,
}

/// For `prekubeadm`.
pub fn joining(intent: Option<Intent>, rebooted: bool, etcd_in_service: bool) -> Result<Joining, Refusal> {
    Ok(match intent {
        None | Some(Intent::Aborted) => Joining::Begin,
        Some(Intent::Completed) if etcd_in_service => Joining::AlreadyDone,
        Some(Intent::Completed) => {
            let observed = "the handoff to this machine is complete, but its etcd is gone; kubeadm init would found an empty cluster";
            let fix = "let this machine join instead; to begin another handoff, delete /var/lib/etcd-handoff/state.json";
            return Err(Check::HandoffComplete.refuse(observed, fix));
        }
        Some(Intent::Abort) => Joining::Resume(Command::Abort),
        // kubeadm cannot go on from where a reboot left it.
        Some(Intent::Join) if rebooted => Joining::Resume(Command::Abort),
        Some(_) if etcd_in_service => Joining::Resume(Command::Prekubeadm),
        Some(_) => Joining::Begin,
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finishing {
    /// Remember this intent, and run the loop.
    Run(Intent),
    AlreadyDone,
    WasAborted,
}

/// For `postkubeadm`, `switch` and `finish`.
pub fn finishing(command: Command, intent: Intent) -> Result<Finishing, Refusal> {
    Ok(match (intent, command) {
        (Intent::Completed, _) => Finishing::AlreadyDone,
        (Intent::Aborted, _) => Finishing::WasAborted,
        (Intent::Join, Command::Finish | Command::Switch) => {
            let fix = "let kubeadm init end and run `etcd-handoff postkubeadm`, or run `etcd-handoff abort`";
            return Err(Check::NoHandoff.refuse("there is no hold yet, since postkubeadm has not run", fix));
        }
        // Also if the abort has not reached the record yet.
        (Intent::Abort, _) => Finishing::Run(Intent::Abort),
        (_, Command::Postkubeadm { hold: true } | Command::Switch) => Finishing::Run(Intent::Hold),
        _ => Finishing::Run(Intent::Finish),
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Aborting {
    AsNewMachine,
    AsLegacyNode,
    AlreadyDone,
}

/// For `abort` on a machine on which a handoff began. `current` is the record, if it could be read.
pub fn aborting(attempt: AttemptId, intent: Intent, current: Option<&Record>) -> Result<Aborting, Refusal> {
    match intent {
        // A record by now is another machine's, and no business of this one.
        Intent::Aborted => Ok(Aborting::AlreadyDone),
        Intent::Completed if current.is_some_and(|record| record.attempt != attempt) => {
            Ok(Aborting::AsLegacyNode)
        }
        Intent::Completed => Err(reason::nothing_left_to_abort("the handoff to this machine is complete")),
        _ => Ok(Aborting::AsNewMachine),
    }
}

/// Whether an abort that was refused in this way can be recorded later, once etcd is mended.
pub fn abort_stays_pending(refusal: &Refusal) -> bool {
    [Check::Alarm, Check::Quorum, Check::DataEquality].into_iter().any(|check| refusal.is(check))
}

/// The attempt that an `abort` is left pending for, if any. `last_known` is the record as any member has it, if one answers.
pub fn pending_attempt(asked: Option<AttemptId>, last_known: Option<Option<&Record>>) -> Option<AttemptId> {
    let Some(record) = last_known else { return asked };
    let found = record.filter(|record| record.phase.is_undecided())?.attempt;
    asked.is_none_or(|asked| asked == found).then_some(found)
}

/// For `abort --machine`: taking out the machine of a handoff to one aborts it, and so can be left pending.
pub fn is_the_only_machine(machine: &str, record: &Record) -> bool {
    !record.group.wanted.is_several() && record.new_node.goes_by(machine)
}

/// For `abort --machine`.
pub fn leaver<'a>(machine: &str, record: Option<&'a Record>) -> Result<&'a Place, Refusal> {
    let fix = "there is nothing to abort; `etcd-handoff status` lists the members";
    record.ok_or(Check::NoSuchMachine.refuse("no handoff is in progress", fix))?.group.named(machine)
}

/// For an `abort` that has seen the handoff in `aborted` end. If that had begun to go back by itself, it has left
/// admission open, which an operator's abort must not.
pub fn admission_to_close(aborted: &Record, now: &StoredKeys) -> Option<ClosedAdmission> {
    let is_over = now.record.as_ref().is_none_or(|record| record.phase == Phase::Complete);
    (is_over && now.closed().is_none()).then(|| ClosedAdmission::by_abort_of(aborted))
}

/// For `abort --reopen`, after the abort was refused in this way. An aborted second handoff has put the first one's
/// complete record back.
pub fn may_reopen_after(refusals: &[Refusal]) -> bool {
    refusals.iter().all(|refusal| refusal.is(Check::TooLateToAbort))
}

/// Whether the record has this new machine leave, or has no place for it any more. Its guardian then need not wait
/// for the machine's lock.
pub fn is_dismissed(observation: &Observation) -> bool {
    let Some((local, etcd)) = observation.local.as_ref().zip(observation.with_quorum()) else { return false };
    let own = etcd.keys.record.as_ref().and_then(|it| Some((it, it.place_in(local.attempt, local.claim)?)));
    own.map_or(local.was_recorded, |(record, own)| record.dismisses(own))
}

/// After an abort, only a machine that took part in it may begin again. `retries` is this machine's last handoff.
pub fn require_no_abort(closed: &ClosedAdmission, retries: Option<AttemptId>) -> Result<(), Refusal> {
    if closed.aborted_attempt.is_none() || closed.aborted_attempt == retries {
        return Ok(());
    }
    let observed =
        format!("the handoff to {} was aborted, and no other machine may begin one", closed.machine);
    Err(Check::AdmissionClosed.refuse(observed, format!("to try again, {HOW_TO_REOPEN}")))
}

pub const HOW_TO_REOPEN: &str = "run `etcd-handoff open-gate --retry` for this Cluster; or, without Cluster API, \
    `etcd-handoff abort --reopen` on a legacy control plane";

/// For `--attempt`.
pub fn require_attempt(asked: Option<AttemptId>, found: AttemptId) -> Result<(), Refusal> {
    let Some(asked) = asked.filter(|asked| *asked != found) else { return Ok(()) };
    let observed =
        format!("this was asked of attempt {}, and the handoff here is attempt {}", asked.0, found.0);
    Err(Check::OtherAttempt.refuse(observed, "see `etcd-handoff status`, and ask again if you mean this one"))
}

pub fn endpoint_kind(chosen: Option<EndpointKind>, has_kube_vip: bool) -> EndpointKind {
    chosen.unwrap_or(if has_kube_vip { EndpointKind::Vip } else { EndpointKind::Balancer })
}
