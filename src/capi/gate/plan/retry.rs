//! `open-gate --retry`. cloud-init runs once, so a second attempt needs a new Machine.

use super::draft::{Decision, Draft, Rule, Whose, require, whose};
use crate::capi::gate::machine::Machine;
use crate::capi::gate::refusals;
use crate::capi::gate::sight::{Admission, AtEndpoint, Keys, is_younger, moment};
use crate::capi::gate::step::{End, Step};
use crate::handoff::model::record::{Phase, Record};
use crate::rule::answer;

#[derive(Debug, Clone, Copy, Default)]
pub struct Retrying {
    /// The operator vouches for an etcd that cannot be reached from here.
    pub without_etcd: bool,
}

impl<'a> Draft<'a> {
    pub fn retry(&mut self, goal: Retrying) -> Decision {
        require(self.gate()?.is_some(), refusals::gate_open())?;
        let etcd = self.etcd()?;
        // The Machine that is there now is the new attempt, and must be left to make it.
        if let Ok(Keys { admission: Admission::Closed { machine, machine_exists: false }, .. }) = &etcd.keys {
            self.steps.push(Step::OpenAdmission { machine: machine.clone() });
            return Err(End::RetryResumed(machine.clone()));
        }
        let machine = self.machine_to_replace()?;
        self.has_no_result(machine)?;
        self.is_outside_etcd(machine)?;

        let name = || machine.name().to_owned();
        match &etcd.keys {
            // A machine that is still booting could join etcd at any moment until it is destroyed.
            Ok(keys) => {
                let seen = keys.record.as_ref().map(|(_, version)| *version);
                self.steps.push(Step::CloseAdmission { machine: name(), seen });
                self.delete(machine);
                self.steps.push(Step::AwaitDeletion(machine.clone()));
                self.steps.push(Step::OpenAdmission { machine: name() });
            }
            Err(cause) => {
                self.may_do_without_etcd(machine, cause, goal)?;
                self.warnings
                    .push(format!("skipped the check of etcd's members, and left admission open: {cause}"));
                self.delete(machine);
            }
        }
        Err(End::Retried(name()))
    }

    fn machine_to_replace(&self) -> Rule<&'a Machine> {
        let machines = self.sight.objects.machines.as_slice();
        let interrupted = match &self.etcd()?.keys {
            Ok(Keys { admission: Admission::Closed { machine, .. }, .. }) => {
                machines.iter().find(|it| it.name() == machine)
            }
            _ => None,
        };
        match (interrupted, machines) {
            // Its deletion may have begun, and wait for our hook.
            (Some(machine), _) | (None, [machine]) => Ok(machine),
            _ => self.first_machine(),
        }
    }

    fn has_no_result(&self, machine: &Machine) -> Rule {
        let AtEndpoint::Published(published) = self.endpoint()? else { return Ok(()) };
        let is_earlier = whose(published, machine) == Whose::Earlier;
        require(is_earlier, refusals::handoff_complete(&published.result.node_name))
    }

    fn is_outside_etcd(&self, machine: &Machine) -> Rule {
        let etcd = self.etcd()?;
        let member = etcd.members.iter().find(|member| machine.runs_member(member));
        // The record exists from before the learner is added, whatever addresses the Machine shows.
        if let Ok(Keys { record: Some((record, _)), .. }) = &etcd.keys {
            require(record.phase == Phase::Complete, refusals::handoff_in_progress(record, machine))?;
            let is_its_own = member.is_some_and(|member| record.new_node.owns(member));
            require(
                predates(record, machine) && !is_its_own,
                refusals::handoff_complete(&record.new_node.name),
            )?;
        }
        member.map_or(Ok(()), |member| answer(refusals::still_a_member(member, machine)))
    }

    fn may_do_without_etcd(&self, machine: &Machine, cause: &str, goal: Retrying) -> Rule {
        match self.endpoint()? {
            // Only the clocks say that this result is not the Machine's, which is too little to destroy it.
            AtEndpoint::Published(published)
                if machine.is_behind(&published.node, published.result.node_address) =>
            {
                let doubt = format!(
                    "the last handoff went to a machine with the name or address of {}",
                    machine.name()
                );
                answer(refusals::handoff_may_be_complete(cause, &doubt))
            }
            AtEndpoint::Unreachable(_) => {
                let doubt = "the control-plane endpoint does not answer either";
                require(goal.without_etcd, refusals::handoff_may_be_complete(cause, doubt))
            }
            _ => require(goal.without_etcd, refusals::etcd_unreachable(cause)),
        }
    }

    /// In this order, a `--wait` that still runs elsewhere does not protect the Machine again.
    fn delete(&mut self, machine: &Machine) {
        self.steps.push(Step::DeleteMachine(machine.clone()));
        self.steps.extend(machine.has_our_hook().then(|| Step::Release(machine.clone())));
    }
}

fn predates(record: &Record, machine: &Machine) -> bool {
    is_younger(&machine.0, moment(&record.started_at))
}
