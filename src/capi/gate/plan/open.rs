//! From the closed gate to a control plane at full size, without the legacy Nodes.

use serde_json::Value;

use super::draft::{Decision, Draft, Rule, Whose, require, whose};
use super::drain::Draining;
use crate::capi::Reason;
use crate::capi::gate::machine::{Machine, provider_id};
use crate::capi::gate::sight::{Admission, AtEndpoint, Published};
use crate::capi::gate::step::{End, Step};
use crate::capi::gate::{refusals, twin_refusals};
use crate::etcd::quorum;

#[derive(Debug, Clone, Copy, Default)]
pub struct Opening {
    pub wait: bool,
    pub drain: Draining,
}

impl<'a> Draft<'a> {
    pub fn open(&mut self, goal: Opening) -> Decision {
        let objects = &self.sight.objects;
        if objects.has_returned_gate() {
            self.call_attention_to(&refusals::gate_returned(objects));
        }
        let gate = self.gate()?;
        require(gate.is_none() || !objects.is_being_deleted(), refusals::cluster_deleting(objects))?;
        match gate {
            Some(gate) => self.open_gate(gate, goal)?,
            // A run died after it deleted the gate, and Cluster API has not noticed.
            None if objects.kubeconfig.is_none() && !objects.is_marked_as_opened() => {
                self.steps.push(Step::WakeControlPlane)
            }
            None => {}
        }

        if self.needs_no_protection() {
            let protected = objects.machines.iter().filter(|machine| machine.has_our_hook());
            self.steps.extend(protected.cloned().map(Step::Release));
        }
        if let Some(shortfall) = objects.shortfall() {
            let needs_full_size = goal.wait || goal.drain.is_asked_for();
            require(needs_full_size, End::Growing(shortfall.clone()))?;
            return Err(End::Await(refusals::not_full_size(shortfall)));
        }
        if goal.drain.is_asked_for() {
            self.drain(self.published()?, goal.drain, goal.wait)?;
        }
        Err(End::FullSize)
    }

    /// A dead Machine that stayed protected could not be replaced, and full size would never come. Once
    /// KubeadmControlPlane sees a healthy majority, its own checks guard the quorum.
    fn needs_no_protection(&self) -> bool {
        let objects = &self.sight.objects;
        objects.shortfall().is_none()
            || (objects.has_twins() && objects.healthy_machines() >= quorum(objects.machines.len()))
    }

    fn open_gate(&mut self, gate: &Value, goal: Opening) -> Rule {
        let published = match self.completed_handoff(goal) {
            // The handoff that is awaited cannot begin while admission is closed.
            Err(obstacle @ End::Await(_)) => return self.reopen_admission().and(Err(obstacle)),
            outcome => outcome?,
        };
        for heir in published.heirs.iter().filter(|heir| provider_id(&heir.node).is_none()) {
            self.warnings.push(format!(
                "the Node {} has no providerID yet, and the control plane cannot grow without one; if the provider \
                 does not set it now, run a cloud controller manager or set the kubelet's --provider-id",
                heir.member.node_name
            ));
        }
        self.steps.push(Step::DeleteGate { gate: gate.clone(), result: published.result.clone().into() });
        self.steps.push(Step::WakeControlPlane);
        Ok(())
    }

    fn completed_handoff(&mut self, goal: Opening) -> Rule<&'a Published> {
        let objects = &self.sight.objects;
        let staying: Vec<_> = objects.machines.iter().filter(|machine| !machine.is_deleting()).collect();
        let first = match staying.first() {
            Some(oldest) if self.expects_several() => oldest,
            _ => self.first_machine()?,
        };
        staying.iter().for_each(|machine| self.protect(machine, goal));
        require(objects.ca.is_some(), End::Await(refusals::ca_missing(objects)))?;
        self.can_have_twins(self.size_asked_for())?;

        let endpoint = self.endpoint()?;
        if let AtEndpoint::Published(published) = endpoint
            && whose(published, first) != Whose::Earlier
        {
            return self.names_every_machine(published, first).and(Ok(published));
        }
        let failure = self.sight.failure_of(first).filter(|_| self.bulletin().is_none());
        let failure = failure.map(|it| refusals::machine_failed(Reason::HandoffIncomplete, first, it));
        failure.iter().for_each(|failure| self.call_attention_to(failure));
        let obstacle = match endpoint {
            AtEndpoint::Published(published) => refusals::only_an_earlier_result(published, first),
            AtEndpoint::NoResult(endpoint) => refusals::no_result(endpoint),
            AtEndpoint::Unconfirmed => return Err(End::Await(refusals::unsigned_result())),
            AtEndpoint::Unreachable(cause) => return Err(End::Await(refusals::endpoint_unreachable(cause))),
        };
        if self.expects_several() || self.bulletin().is_some() {
            self.grow(goal.wait)?;
        }
        Err(End::Await(failure.unwrap_or(obstacle)))
    }

    /// KubeadmControlPlane would remove a member that has no Machine, and wait for a Machine that has no member.
    fn names_every_machine(&self, published: &Published, first: &Machine) -> Rule {
        if let ([only], false) = (published.heirs.as_slice(), self.sight.objects.has_twins()) {
            self.first_machine()?;
            return require(
                whose(published, first) == Whose::ThisMachines,
                refusals::other_machine(&only.member, &[first]),
            );
        }
        let strays = self.left_out_of(published)?;
        require(strays.is_empty(), End::Await(twin_refusals::left_out_of_the_result(&strays)))
    }

    fn protect(&mut self, machine: &Machine, goal: Opening) {
        match (machine.is_protected(), goal.wait) {
            (true, _) => {}
            (false, true) => self.steps.push(Step::Protect(machine.clone())),
            (false, false) => self.warnings.push(format!(
                "the Machine {} is not protected from deletion; --wait sees to that",
                machine.name()
            )),
        }
    }

    fn published(&self) -> Rule<&'a Published> {
        match self.endpoint()? {
            AtEndpoint::Published(published) => Ok(published),
            AtEndpoint::NoResult(endpoint) => Err(End::Await(refusals::no_result(endpoint))),
            AtEndpoint::Unconfirmed => Err(End::Await(refusals::unsigned_result())),
            AtEndpoint::Unreachable(cause) => Err(End::Await(refusals::endpoint_unreachable(cause))),
        }
    }

    /// Completes an interrupted `--retry`. Only `--retry` itself must be able to reach etcd.
    fn reopen_admission(&mut self) -> Rule {
        match self.etcd()?.keys.as_ref().map(|keys| &keys.admission) {
            Ok(Admission::Closed { machine, machine_exists: false }) => {
                self.steps.push(Step::OpenAdmission { machine: machine.clone() })
            }
            Ok(Admission::Closed { machine, machine_exists: true }) => self.warnings.push(format!(
                "no handoff can begin until the Machine {machine} is gone; if the `open-gate --retry` that is \
                 deleting it has stopped, run that again"
            )),
            Ok(Admission::Open) | Err(_) => {}
        }
        Ok(())
    }
}
