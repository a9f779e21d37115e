//! `open-gate --retry`. cloud-init runs once, so a second attempt needs a new Machine.

use super::deletion::Retrying;
use super::draft::{Decision, Draft, Rule, Whose, require, whose};
use crate::capi::gate::machine::Machine;
use crate::capi::gate::refusals;
use crate::capi::gate::sight::{Admission, AtEndpoint, Keys};
use crate::capi::gate::step::{End, Step};

impl<'a> Draft<'a> {
    pub fn retry(&mut self, goal: Retrying) -> Decision {
        require(self.gate()?.is_some(), refusals::gate_open())?;
        require(!self.sight.objects.is_being_deleted(), refusals::cluster_deleting(&self.sight.objects))?;
        let etcd = self.etcd()?;
        // The Machine that is there now is the new attempt, and must be left to make it.
        if let Ok(Keys { admission: Admission::Closed { machine, machine_exists: false }, .. }) = &etcd.keys {
            self.steps.push(Step::OpenAdmission { machine: machine.clone() });
            return Err(End::RetryResumed(machine.clone()));
        }
        let is_shared = match &etcd.keys {
            Ok(keys) => keys.group_under_way().is_some(),
            Err(_) => self.endpoint().map(|_| self.bulletin().is_some())?,
        };
        if is_shared || (self.expects_several() && self.sight.objects.machines.len() > 1) {
            return self.retry_among_several(goal);
        }
        let machine = self.machine_to_replace()?;
        self.has_no_result(machine)?;
        self.is_outside_etcd(machine)?;

        let name = || machine.name().to_owned();
        match &etcd.keys {
            // A machine that is still booting could join etcd at any moment until it is destroyed.
            Ok(keys) => {
                self.steps.push(Step::CloseAdmission { machine: name(), seen: keys.version() });
                self.delete(machine);
                self.steps.push(Step::AwaitDeletion(machine.clone()));
                self.steps.push(Step::OpenAdmission { machine: name() });
            }
            Err(cause) => {
                self.may_do_without_etcd(machine, cause, goal)?;
                self.warn_of_open_admission(cause);
                self.delete(machine);
            }
        }
        Err(End::Retried(vec![name()]))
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

    pub fn has_no_result(&self, machine: &Machine) -> Rule {
        let AtEndpoint::Published(published) = self.endpoint()? else { return Ok(()) };
        let is_earlier = whose(published, machine) == Whose::Earlier;
        require(is_earlier, refusals::handoff_complete(&published.node_names()))
    }
}
