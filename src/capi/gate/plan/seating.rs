//! Which Machine holds which place of a handoff to several machines.

use std::net::IpAddr;

use super::draft::{Draft, Rule};
use crate::capi::gate::machine::Machine;
use crate::capi::gate::step::End;
use crate::capi::gate::twin_refusals;
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::record::Phase;

/// A place's machine, as it names itself.
pub type Holder<'a> = (&'a str, IpAddr);

pub struct Seating<'a> {
    /// In the order of the places.
    pub placed: Vec<&'a Machine>,
    pub placeless: Vec<&'a Machine>,
}

impl<'a> Draft<'a> {
    /// A place that has no Machine of its own may be any Machine's, so then none counts as placeless.
    pub fn seating(&self, holders: &[Holder<'_>]) -> Rule<Seating<'a>> {
        let machines = &self.sight.objects.machines;
        let mut placed: Vec<&Machine> = Vec::new();
        for holder @ (name, address) in holders {
            let is_free = |machine: &Machine| placed.iter().all(|other| other.name() != machine.name());
            let found = machines.iter().find(|machine| self.is(machine, *holder) && is_free(machine));
            placed.push(
                found.ok_or_else(|| {
                    End::Await(twin_refusals::place_without_machine(name, *address, machines))
                })?,
            );
        }
        let placeless =
            machines.iter().filter(|machine| !holders.iter().any(|it| self.is(machine, *it))).collect();
        Ok(Seating { placed, placeless })
    }

    /// Whether a complete handoff went to any of these Machines, as far as its progress tells.
    pub fn may_have_completed(&self) -> bool {
        let complete = self.sight.progress.iter().filter(|it| it.bulletin.phase == Phase::Complete);
        let mut holders = complete.flat_map(|it| holders_in(&it.bulletin));
        holders.any(|holder| self.sight.objects.machines.iter().any(|machine| self.is(machine, holder)))
    }

    fn is(&self, machine: &Machine, (name, address): Holder<'_>) -> bool {
        self.sight.is_known_as(machine, name, Some(address))
    }
}

pub fn holders_in(bulletin: &ProgressConfigMap) -> Vec<Holder<'_>> {
    bulletin.machines.iter().map(|it| (it.name.as_str(), it.address)).collect()
}
