//! `open-gate --retry`. cloud-init runs once, so a second attempt needs a new Machine. The Machines that hold no
//! place in a handoff go, which after an abort is all of them.

use super::machines::{Relation, left_out_of, participants_in, relation};
use super::{Decision, Planner, Rule, require};
use crate::gate::{AtEndpoint, ClosedFor, End, Keys, Machine, Participant, Published, Step, refusals};
use crate::handoff::model::Phase;

impl<'a> Planner<'a> {
    pub(super) fn retry(&mut self) -> Decision {
        require(self.gate()?.is_some(), refusals::too_late_to_retry())?;
        require(!self.objects.is_being_deleted(), refusals::cluster_deleting(self.objects))?;
        let keys = self.etcd()?.keys.as_ref();
        let closed_for = keys.ok().and_then(|keys| keys.closed_admission.as_ref());
        // An earlier `--retry` deleted its Machine. The present one is the replacement, and must not be deleted.
        if let Some(ClosedFor { machine, is_gone: true }) = closed_for {
            self.steps.push(Step::OpenAdmission { machine: machine.clone() });
            return Err(End::RetryResumed(machine.clone()));
        }
        let places = self.places()?;
        let candidates = match places.is_some() || self.has_several() {
            true => self.objects.machines.iter().collect(),
            false => vec![self.single_machine(closed_for)?],
        };
        if let AtEndpoint::Published(published) = self.endpoint()?
            && candidates.iter().any(|machine| relation(published, machine) != Relation::Earlier)
        {
            // The handoff is complete and no other can begin, so admission need not be closed.
            return self.replace(&unused_machines(published, &candidates)?, None, false);
        }

        let is_single = places.is_none() && candidates.len() == 1;
        let unneeded = match places {
            Some((phase, participants)) => self.unplaced(phase, &participants)?,
            // Deleting the last Machine boots a new one, so none is deleted while etcd needs any of them.
            None => self.needs_none_of(&candidates).and(Ok(candidates))?,
        };
        keys.err().into_iter().for_each(|cause| self.warn_of_open_admission(cause));
        self.replace(&unneeded, keys.ok(), is_single)
    }

    /// The phase and the places of a handoff to several machines, if one is under way.
    fn places(&self) -> Rule<Option<(Phase, Vec<Participant>)>> {
        let Ok(keys) = &self.etcd()?.keys else {
            self.endpoint()?;
            return Ok(self.seen.under_way().map(|progress| (progress.phase, participants_in(progress))));
        };
        let record = keys.record.as_ref().filter(|record| record.phase != Phase::Complete);
        Ok(record.and_then(|record| Some((record.phase, record.participants.clone()?))))
    }

    /// The Machine to replace in a handoff to one machine. It may already be terminating, blocked by our hook.
    fn single_machine(&self, closed_for: Option<&ClosedFor>) -> Rule<&'a Machine> {
        let machines = self.objects.machines.as_slice();
        let interrupted =
            closed_for.and_then(|closed| machines.iter().find(|it| it.name() == closed.machine));
        match (interrupted, machines) {
            (Some(machine), _) | (None, [machine]) => Ok(machine),
            _ => self.only_machine(),
        }
    }

    fn unplaced(&self, phase: Phase, participants: &[Participant]) -> Rule<Vec<&'a Machine>> {
        require(phase != Phase::Aborting, refusals::abort_under_way())?;
        let unplaced = self.assign(participants)?.unplaced;
        require(!unplaced.is_empty(), refusals::all_hold_places(participants))?;
        if let Err(cause) = &self.etcd()?.keys {
            require(self.goal.without_etcd, refusals::admission_out_of_reach(cause))?;
        }
        Ok(unplaced)
    }

    fn needs_none_of(&self, machines: &[&Machine]) -> Rule {
        let cause = match &self.etcd()?.keys {
            Ok(keys) => return machines.iter().try_for_each(|machine| self.is_outside_etcd(machine, keys)),
            Err(cause) => cause,
        };
        match machines {
            // If the only machine has failed, a new endpoint never answers, so the waiver must be enough.
            [only] => self.is_no_member(only)?,
            _ => self.cannot_have_completed(cause)?,
        }
        machines.iter().try_for_each(|machine| self.may_delete_without_etcd(machine, cause))
    }

    /// Admission is closed for the Machine that is deleted last, so that a rerun knows when to reopen it.
    /// KubeadmControlPlane removes its own hook from a single Machine, which is awaited only to reopen admission.
    fn replace(&mut self, unneeded: &[&Machine], keys: Option<&Keys>, is_single: bool) -> Decision {
        let (last, others) = unneeded.split_first().ok_or_else(refusals::machine_missing)?;
        unneeded.iter().try_for_each(|machine| self.is_no_member(machine))?;
        keys.into_iter().for_each(|keys| self.close_admission(last.name(), keys));
        for batch in [others, &[last]] {
            for machine in batch {
                // The deletion precedes the release, so that a concurrent `--wait` does not protect the Machine
                // again.
                self.steps.push(Step::DeleteMachine(machine.id()));
                self.steps.extend(machine.has_our_hook().then(|| Step::Release(machine.id())));
                self.steps.extend((!is_single).then(|| Step::SkipCleanup(machine.id())));
            }
            if !is_single || keys.is_some() {
                self.steps.extend(batch.iter().map(|machine| Step::AwaitDeletion(machine.id())));
            }
        }
        self.steps.extend(keys.map(|_| Step::OpenAdmission { machine: last.name().into() }));
        Err(End::Retried(unneeded.iter().map(|machine| machine.name().into()).collect()))
    }
}

/// The Machines that a complete handoff left out. Refuses if there are none, or if any resembles a recipient.
fn unused_machines<'a>(published: &Published, machines: &[&'a Machine]) -> Rule<Vec<&'a Machine>> {
    let unused_machines = left_out_of(published, machines).unwrap_or_default();
    let is_clear = unused_machines.iter().all(|machine| published.recipient_that_is(machine).is_none());
    require(!unused_machines.is_empty() && is_clear, refusals::handoff_complete(&published.node_names()))?;
    Ok(unused_machines)
}
