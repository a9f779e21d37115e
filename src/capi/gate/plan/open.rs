//! From the closed gate to a control plane at full size, without the legacy Nodes.

use serde_json::Value;

use super::draft::{Decision, Draft, Rule, Whose, require, whose};
use crate::capi::gate::machine::{Machine, provider_id};
use crate::capi::gate::refusals;
use crate::capi::gate::sight::{Admission, AtEndpoint, Published};
use crate::capi::gate::step::{End, Step};
use crate::kube::{name_of, uid_of};
use crate::rule::answer;

#[derive(Debug, Clone, Copy, Default)]
pub struct Opening {
    pub wait: bool,
    pub delete_legacy_nodes: bool,
}

impl<'a> Draft<'a> {
    pub fn open(&mut self, goal: Opening) -> Decision {
        let objects = &self.sight.objects;
        match self.gate()? {
            Some(gate) => self.open_gate(gate, goal)?,
            // A run died after it deleted the gate, and Cluster API has not noticed.
            None if objects.kubeconfig.is_none() && !objects.is_marked_as_opened() => {
                self.steps.push(Step::WakeControlPlane)
            }
            None => {}
        }

        if let Some(shortfall) = objects.shortfall() {
            require(goal.wait || goal.delete_legacy_nodes, End::Growing(shortfall.clone()))?;
            return Err(End::Await(refusals::not_full_size(shortfall)));
        }
        let protected = objects.machines.iter().filter(|machine| machine.has_our_hook());
        self.steps.extend(protected.cloned().map(Step::Release));
        if goal.delete_legacy_nodes {
            self.delete_legacy_nodes()?;
        }
        Err(End::FullSize)
    }

    fn open_gate(&mut self, gate: &Value, goal: Opening) -> Rule {
        let published = match self.completed_handoff(goal) {
            // The handoff that is awaited cannot begin while admission is closed.
            Err(obstacle @ End::Await(_)) => return self.reopen_admission().and(Err(obstacle)),
            outcome => outcome?,
        };
        if provider_id(&published.node).is_none() {
            self.warnings.push(format!(
                "the Node {} has no providerID yet, and the control plane cannot grow without one; if the provider \
                 does not set it now, run a cloud controller manager or set the kubelet's --provider-id",
                published.result.node_name
            ));
        }
        self.steps.push(Step::DeleteGate { gate: gate.clone(), result: published.result.clone().into() });
        self.steps.push(Step::WakeControlPlane);
        Ok(())
    }

    fn completed_handoff(&mut self, goal: Opening) -> Rule<&'a Published> {
        let machine = self.first_machine()?;
        self.protect(machine, goal);
        require(self.sight.objects.ca.is_some(), End::Await(refusals::ca_missing(&self.sight.objects)))?;
        let published = self.published()?;
        match whose(published, machine) {
            Whose::ThisMachines => Ok(published),
            Whose::Earlier => Err(End::Await(refusals::only_an_earlier_result(&published.result, machine))),
            Whose::Another => answer(refusals::other_machine(&published.result, machine)),
        }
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

    fn delete_legacy_nodes(&mut self) -> Rule {
        let Published { result, legacy_nodes, .. } = self.published()?;
        for node in legacy_nodes.iter().filter(|node| name_of(node) != result.node_name) {
            let name = name_of(node);
            if !result.legacy_nodes.iter().any(|recorded| recorded.uid == uid_of(node)) {
                self.warnings
                    .push(format!("leaving the Node {name}: it was registered anew since the handoff"));
            } else if let Some(machine) = self.sight.objects.machines.iter().find(|it| it.runs_node(node)) {
                self.warnings
                    .push(format!("leaving the Node {name}: the Machine {} runs it", machine.name()));
            } else {
                self.steps.push(Step::DeleteNode(node.clone()));
            }
        }
        Ok(())
    }
}
