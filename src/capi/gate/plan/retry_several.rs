//! `open-gate --retry` in a handoff to several machines: the Machines that hold no place go, which after an
//! abort is all of them.

use super::deletion::Retrying;
use super::draft::{Decision, Draft, Rule, require};
use super::seating::{Holder, holders_in};
use crate::capi::gate::machine::Machine;
use crate::capi::gate::sight::{AtEndpoint, Keys, Published};
use crate::capi::gate::step::{End, Step};
use crate::capi::gate::{refusals, twin_refusals};
use crate::handoff::model::record::Phase;
use crate::rule::answer;
use crate::text;

impl<'a> Draft<'a> {
    pub fn retry_among_several(&mut self, goal: Retrying) -> Decision {
        if let AtEndpoint::Published(published) = self.endpoint()?
            && self.is_about_these_machines(published)
        {
            let strays = self.strays(published)?;
            return self.replace(&strays, None);
        }
        let (unneeded, keys) = match &self.etcd()?.keys {
            Ok(keys) => (self.unneeded_by_the_record(keys)?, Some(keys)),
            Err(cause) => (self.unneeded_without_etcd(cause, goal)?, None),
        };
        self.replace(&unneeded, keys)
    }

    /// Those that a complete handoff did not go to. No further machine can begin one, so admission stays as it is.
    fn strays(&self, published: &'a Published) -> Rule<Vec<&'a Machine>> {
        let complete = || refusals::handoff_complete(&published.node_names());
        let strays = self.left_out_of(published).map_err(|_| complete())?;
        let may_be_an_heir = strays.iter().any(|machine| published.heirs.iter().any(|heir| heir.is(machine)));
        require(!strays.is_empty() && !may_be_an_heir, complete())?;
        Ok(strays)
    }

    fn unneeded_by_the_record(&self, keys: &'a Keys) -> Rule<Vec<&'a Machine>> {
        let Some(group) = keys.group_under_way() else {
            // Once the last Machine is gone the next one boots, so none goes while etcd needs any.
            let machines = &self.sight.objects.machines;
            machines.iter().try_for_each(|machine| self.is_outside_etcd(machine))?;
            return Ok(machines.iter().collect());
        };
        require(keys.phase() != Some(Phase::Aborting), twin_refusals::abort_under_way())?;
        let holders: Vec<_> =
            group.places.iter().map(|it| (it.node.name.as_str(), it.node.address)).collect();
        self.placeless(&holders)
    }

    fn unneeded_without_etcd(&mut self, cause: &str, goal: Retrying) -> Rule<Vec<&'a Machine>> {
        let machines = &self.sight.objects.machines;
        self.endpoint_answers(cause)?;
        let unneeded = match self.bulletin() {
            Some(bulletin) => {
                require(bulletin.phase != Phase::Aborting, twin_refusals::abort_under_way())?;
                let placeless = self.placeless(&holders_in(bulletin))?;
                require(goal.without_etcd, twin_refusals::admission_out_of_reach(cause))?;
                placeless
            }
            None => {
                self.cannot_have_completed(cause)?;
                machines.iter().try_for_each(|machine| self.may_do_without_etcd(machine, cause, goal))?;
                machines.iter().collect()
            }
        };
        self.warn_of_open_admission(cause);
        Ok(unneeded)
    }

    fn placeless(&self, holders: &[Holder<'_>]) -> Rule<Vec<&'a Machine>> {
        let placeless = self.seating(holders)?.placeless;
        let names = text::list(holders.iter().map(|(name, _)| name));
        require(!placeless.is_empty(), twin_refusals::all_hold_places(&names))?;
        Ok(placeless)
    }

    /// Admission is closed in the name of the Machine that goes last, so that any rerun knows when to reopen it.
    fn replace(&mut self, unneeded: &[&Machine], keys: Option<&Keys>) -> Decision {
        let Some((last, others)) = unneeded.split_first() else { return answer(refusals::machine_missing()) };
        unneeded.iter().try_for_each(|machine| self.is_no_member(machine))?;
        if let Some(keys) = keys {
            self.steps.push(Step::CloseAdmission { machine: last.name().into(), seen: keys.version() });
        }
        for batch in [others, &[last]] {
            for machine in batch {
                self.delete(machine);
                self.steps.push(Step::SkipCleanup((*machine).clone()));
            }
            self.steps.extend(batch.iter().map(|machine| Step::AwaitDeletion((*machine).clone())));
        }
        self.steps.extend(keys.map(|_| Step::OpenAdmission { machine: last.name().into() }));
        Err(End::Retried(unneeded.iter().map(|machine| machine.name().into()).collect()))
    }
}
