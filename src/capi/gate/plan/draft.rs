//! A plan in the making, and the rules that opening and retrying share.

use serde_json::Value;

use crate::capi::gate::machine::Machine;
use crate::capi::gate::refusals;
use crate::capi::gate::sight::{AtEndpoint, InEtcd, Probe, Published, Sight, is_younger};
use crate::capi::gate::step::{End, Plan, Step};
use crate::capi::template::hooks;
use crate::handoff::model::progress::ProgressConfigMap;
use crate::handoff::model::size::Size;
use crate::refusal::Refusal;
use crate::rule::{answer, decided};

crate::rule::rules_for!(End);

pub struct Draft<'a> {
    pub sight: &'a Sight,
    pub steps: Vec<Step>,
    pub warnings: Vec<String>,
}

/// Whose handoff a published result describes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Whose {
    ThisMachines,
    /// It was complete before the Machine existed.
    Earlier,
    Another,
}

impl<'a> Draft<'a> {
    pub fn new(sight: &'a Sight) -> Self {
        Self { sight, steps: Vec::new(), warnings: Vec::new() }
    }

    pub fn ending_with(self, decision: Decision) -> Plan {
        Plan { warnings: self.warnings, steps: self.steps, end: decided(decision) }
    }

    pub fn endpoint(&self) -> Rule<&'a AtEndpoint> {
        self.sight.endpoint.as_ref().ok_or(Probe::Endpoint.into())
    }

    pub fn etcd(&self) -> Rule<&'a InEtcd> {
        self.sight.etcd.as_ref().ok_or(Probe::Etcd.into())
    }

    pub fn bulletin(&self) -> Option<&'a ProgressConfigMap> {
        self.sight.bulletin()
    }

    /// A run that waits shows only what it waits for, so the fix goes into a warning.
    pub fn call_attention_to(&mut self, trouble: &Refusal) {
        self.warnings.push(format!("{}; fix: {}", trouble.observed, trouble.fix));
    }

    pub fn size_asked_for(&self) -> Size {
        hooks::size_asked_for(self.sight.objects.config_spec())
    }

    /// Whether more than one Machine belongs behind the gate.
    pub fn expects_several(&self) -> bool {
        self.size_asked_for().is_several() || self.sight.objects.has_twins()
    }

    /// Whether the result can be that of the Machines that are there now.
    pub fn is_about_these_machines(&self, published: &Published) -> bool {
        self.sight.objects.machines.iter().any(|machine| whose(published, machine) != Whose::Earlier)
    }

    /// The Machines that a result about them does not name. Every machine that it names must have one of its own.
    pub fn left_out_of(&self, published: &Published) -> Rule<Vec<&'a Machine>> {
        let all: Vec<_> = self.sight.objects.machines.iter().collect();
        let mut left = all.clone();
        for heir in &published.heirs {
            let found = left.iter().position(|machine| heir.is(machine));
            left.remove(found.ok_or_else(|| refusals::other_machine(&heir.member, &all))?);
        }
        Ok(left)
    }

    /// The gate while it is closed, and `None` once it has been opened.
    pub fn gate(&self) -> Rule<Option<&'a Value>> {
        let objects = &self.sight.objects;
        if let Some(gate) = objects.gate() {
            require(!objects.has_returned_gate(), End::Await(refusals::gate_returned(objects)))?;
            return Ok(Some(gate));
        }
        if let Some(secret) = objects.kubeconfig.as_ref().filter(|secret| secret["type"] == "Opaque") {
            require(objects.machines.iter().any(Machine::has_node), refusals::foreign_secret(secret))?;
        }
        if !objects.is_marked_as_opened() {
            self.needs_no_gate()?;
        }
        Ok(None)
    }

    /// There is no gate and no mark. The gate was deleted by hand or by a run that then died, or it never existed.
    fn needs_no_gate(&self) -> Rule {
        let objects = &self.sight.objects;
        let is_adopted = objects.machines.iter().any(Machine::has_node);
        let endpoint = self.endpoint()?;
        if let AtEndpoint::Published(published) = endpoint
            && (is_adopted || objects.machines.iter().any(|it| whose(published, it) == Whose::ThisMachines))
        {
            return Ok(());
        }
        if objects.ca.is_none() || objects.has_generated_ca() {
            let elsewhere = self.sight.gates_elsewhere.as_ref().ok_or(Probe::GatesElsewhere)?;
            return answer(refusals::secrets_missing(objects, elsewhere));
        }
        // With Secrets of the operator's own making, a handoff works without the gate.
        let is_past_the_handoff = objects.shortfall().is_none()
            || (is_adopted && matches!(endpoint, AtEndpoint::Unreachable(_) | AtEndpoint::Unconfirmed));
        require(is_past_the_handoff, End::Await(refusals::gate_missing(objects, endpoint)))
    }

    /// The one Machine behind the gate.
    pub fn first_machine(&self) -> Rule<&'a Machine> {
        let machines = &self.sight.objects.machines;
        let staying: Vec<_> = machines.iter().filter(|machine| !machine.is_deleting()).collect();
        let refusal = match (staying.as_slice(), machines.first()) {
            (&[only], _) => return Ok(only),
            ([], None) => refusals::machine_missing(),
            ([], Some(leaving)) => refusals::machine_deleting(leaving),
            _ => refusals::several_machines(&staying),
        };
        Err(End::Await(refusal))
    }
}

/// Names and addresses are reused, so they count only for a result that the Machine can have written.
pub fn whose(published: &Published, machine: &Machine) -> Whose {
    let Published { at, heirs, .. } = published;
    if !is_younger(&machine.0, *at) {
        return if heirs.iter().any(|heir| heir.is(machine)) { Whose::ThisMachines } else { Whose::Another };
    }
    // `clusterctl move` creates a Machine anew for the same Node. A Node registered since is another machine.
    let was_moved =
        heirs.iter().any(|heir| machine.shares_provider_id(&heir.node) && !is_younger(&heir.node, *at));
    if was_moved { Whose::ThisMachines } else { Whose::Earlier }
}
