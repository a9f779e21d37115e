//! Plain `open-gate`: opens the gate, waits for the control plane's full size, and drains the legacy Nodes.

use super::machines::{Relation, left_out_of, relation};
use super::{Decision, Planner, Rule, require};
use crate::etcd::quorum;
use crate::gate::cluster_api::PROTECTION;
use crate::gate::{ClosedFor, End, Keys, Machine, Published, Reason, Secret, Step, refusals};

impl<'a> Planner<'a> {
    pub(super) fn open(&mut self) -> Decision {
        let objects = self.objects;
        if objects.has_returned_gate() {
            self.warn_of(&refusals::gate_returned(objects));
        }
        match self.gate()? {
            Some(gate) => self.open_gate(gate)?,
            // A run died after it deleted the gate, and Cluster API has not noticed.
            None if objects.kubeconfig.is_none() && !objects.is_marked_as_opened() => {
                self.steps.push(Step::WakeControlPlane)
            }
            None => {}
        }

        // A protected Machine cannot be replaced if it dies, so twins are released before full size. Once
        // KubeadmControlPlane sees a healthy majority, its own checks protect the quorum.
        let has_majority =
            objects.has_twins() && objects.healthy_machines() >= quorum(objects.machines.len());
        if objects.shortfall().is_none() || has_majority {
            let protected = objects.machines.iter().filter(|machine| machine.has_our_hook());
            self.steps.extend(protected.map(Machine::id).map(Step::Release));
        }
        let drains = self.goal.drain_control_planes || self.goal.drain_workers;
        if let Some(shortfall) = objects.shortfall() {
            require(self.goal.wait || drains, End::Growing(shortfall.clone()))?;
            return Err(End::Await(refusals::not_full_size(shortfall)));
        }
        if drains {
            self.drain(refusals::result_at(self.endpoint()?).map_err(End::Await)?)?;
        }
        Err(End::FullSize)
    }

    fn open_gate(&mut self, gate: &Secret) -> Rule {
        require(!self.objects.is_being_deleted(), refusals::cluster_deleting(self.objects))?;
        let published = match self.completed_handoff() {
            // The handoff that is awaited cannot begin while admission is closed.
            Err(obstacle @ End::Await(_)) => return self.reopen_admission().and(Err(obstacle)),
            outcome => outcome?,
        };
        for recipient in published.recipients.iter().filter(|it| it.node.provider_id().is_none()) {
            self.warnings.push(format!(
                "the Node {} has no providerID yet, and the control plane cannot grow without one; if the provider \
                 does not set it now, run a cloud controller manager or set the kubelet's --provider-id",
                recipient.member.node_name
            ));
        }
        self.steps.push(Step::DeleteGate { gate: gate.id(), result: published.result.clone().into() });
        self.steps.push(Step::WakeControlPlane);
        Ok(())
    }

    fn completed_handoff(&mut self) -> Rule<&'a Published> {
        let staying = self.staying_machines();
        let first = match staying.first() {
            Some(oldest) if self.expects_several() => oldest,
            _ => self.only_machine()?,
        };
        staying.iter().for_each(|machine| self.protect(machine));
        require(self.objects.ca.is_some(), End::Await(refusals::ca_missing(self.objects)))?;
        self.can_have_twins(self.objects.members)?;

        let endpoint = self.endpoint()?;
        let obstacle = match refusals::result_at(endpoint) {
            Ok(published) if relation(published, first) != Relation::Earlier => {
                return self.names_every_machine(published).and(Ok(published));
            }
            Ok(published) => refusals::only_an_earlier_result(published, first),
            Err(obstacle) => obstacle,
        };
        let failure = self.seen.failure_of(first).filter(|_| self.seen.under_way().is_none());
        let failure = failure.map(|it| refusals::machine_failed(Reason::HandoffIncomplete, first, it));
        failure.iter().for_each(|failure| self.warn_of(failure));
        require(!endpoint.is_inconclusive(), End::Await(obstacle.clone()))?;
        self.grow()?;
        Err(End::Await(failure.unwrap_or(obstacle)))
    }

    /// Requires the result to name exactly these Machines. KubeadmControlPlane would remove a member that has no
    /// Machine, and wait for a Machine that has no member.
    fn names_every_machine(&self, published: &Published) -> Rule {
        // `--retry` without etcd does not wait for a single Machine's deletion, so that Machine may still be listed.
        let machines = match published.recipients.len() == 1 && !self.objects.has_twins() {
            true => vec![self.only_machine()?],
            false => self.objects.machines.iter().collect(),
        };
        let unused_machines = left_out_of(published, &machines)?;
        require(unused_machines.is_empty(), End::Await(refusals::left_out_of_the_result(&unused_machines)))
    }

    fn protect(&mut self, machine: &Machine) {
        match (PROTECTION.iter().all(|key| machine.annotation(key).is_some()), self.goal.wait) {
            (true, _) => {}
            (false, true) => self.steps.push(Step::Protect(machine.id())),
            (false, false) => self.warnings.push(format!(
                "the Machine {} is not protected from deletion; --wait sees to that",
                machine.name()
            )),
        }
    }

    /// Completes an interrupted `--retry`, if etcd can be reached.
    fn reopen_admission(&mut self) -> Rule {
        // With every open place taken, no machine needs admission.
        if self.seen.under_way().is_some_and(|it| it.machines.len() >= it.places_open) {
            return Ok(());
        }
        let Ok(Keys { closed_admission: Some(closed), .. }) = &self.etcd()?.keys else { return Ok(()) };
        match closed.clone() {
            ClosedFor { machine, is_gone: true } => self.steps.push(Step::OpenAdmission { machine }),
            ClosedFor { machine, is_gone: false } => self.warnings.push(format!(
                "no handoff can begin until the Machine {machine} is gone; if the `open-gate --retry` that is \
                 deleting it has stopped, run that again"
            )),
        }
        Ok(())
    }
}
