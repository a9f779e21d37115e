//! Matches Machines to the machines of a handoff. Host names and addresses are reused, so times are compared too.

use super::{Planner, Rule};
use crate::gate::{End, Machine, Participant, Published, refusals};
use crate::handoff::model::{Phase, ProgressConfigMap};

/// How a published result relates to a Machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    Own,
    /// The handoff was complete before the Machine existed.
    Earlier,
    Foreign,
}

pub fn relation(published: &Published, machine: &Machine) -> Relation {
    if !machine.was_created_after(published.at) {
        return published.recipient_that_is(machine).map_or(Relation::Foreign, |_| Relation::Own);
    }
    // `clusterctl move` recreates a Machine for the same Node. A Node newer than the result is another machine.
    let mut nodes = published.recipients.iter().map(|recipient| &recipient.node);
    let was_moved =
        nodes.any(|node| machine.shares_provider_id(node) && !node.was_created_after(published.at));
    if was_moved { Relation::Own } else { Relation::Earlier }
}

/// The Machines that the result does not name. Each machine that it names must have a Machine of its own.
pub fn left_out_of<'a>(published: &Published, machines: &[&'a Machine]) -> Rule<Vec<&'a Machine>> {
    let mut left = machines.to_vec();
    for recipient in &published.recipients {
        let found = left.iter().position(|machine| recipient.is(machine));
        left.remove(found.ok_or_else(|| refusals::other_machine(&recipient.member, machines))?);
    }
    Ok(left)
}

pub fn participants_in(progress: &ProgressConfigMap) -> Vec<Participant> {
    progress.machines.iter().map(|it| (it.name.clone(), it.address)).collect()
}

pub struct Assignment<'a> {
    /// The Machines that hold a place, in the order of the places.
    pub placed: Vec<&'a Machine>,
    pub unplaced: Vec<&'a Machine>,
}

impl<'a> Planner<'a> {
    /// Whether more than one Machine is expected while the gate is closed.
    pub(super) fn expects_several(&self) -> bool {
        self.objects.members.is_several() || self.objects.has_twins()
    }

    pub(super) fn has_several(&self) -> bool {
        self.expects_several() && self.objects.machines.len() > 1
    }

    pub(super) fn staying_machines(&self) -> Vec<&'a Machine> {
        self.objects.machines.iter().filter(|machine| !machine.is_deleting()).collect()
    }

    /// Awaits exactly one Machine that is not being deleted.
    pub(super) fn only_machine(&self) -> Rule<&'a Machine> {
        Err(End::Await(match (self.staying_machines().as_slice(), self.objects.machines.first()) {
            (&[only], _) => return Ok(only),
            ([], None) => refusals::machine_missing(),
            ([], Some(leaving)) => refusals::machine_deleting(leaving),
            (staying, _) => refusals::several_machines(staying),
        }))
    }

    /// Matches each place to a Machine. Waits if a place has no match, since any Machine might then hold it.
    pub(super) fn assign(&self, participants: &[Participant]) -> Rule<Assignment<'a>> {
        let machines = &self.objects.machines;
        let mut placed: Vec<&Machine> = Vec::new();
        for participant in participants {
            let is_free = |machine: &Machine| placed.iter().all(|other| other.name() != machine.name());
            let found = machines.iter().find(|machine| self.is(machine, participant) && is_free(machine));
            placed.push(
                found.ok_or_else(|| End::Await(refusals::place_without_machine(participant, machines)))?,
            );
        }
        let unplaced = machines.iter().filter(|machine| !participants.iter().any(|it| self.is(machine, it)));
        Ok(Assignment { placed, unplaced: unplaced.collect() })
    }

    /// Whether a complete handoff went to any of these Machines, as far as the progress ConfigMap tells.
    pub(super) fn may_have_completed(&self) -> bool {
        let mut participants =
            self.seen.progress.iter().filter(|it| it.phase == Phase::Complete).flat_map(participants_in);
        participants
            .any(|participant| self.objects.machines.iter().any(|machine| self.is(machine, &participant)))
    }

    fn is(&self, machine: &Machine, (name, address): &Participant) -> bool {
        self.seen.is_known_as(machine, name, Some(*address))
    }
}
