//! Every decision of `open-gate`: when a twin is made, when the gate opens, which Machines may be deleted, and
//! which Nodes and pods may go.

mod deletion;
mod drain;
pub mod eviction;
mod gate_secret;
mod give_up;
mod grow;
pub mod kept;
pub mod leftovers;
mod machines;
mod open;
mod retry;
#[cfg(test)]
mod tests;
pub mod unsigned_result;

use super::{AtEndpoint, End, InEtcd, Nodes, Objects, Observation, Plan, Probe, Step};
use crate::refusal::Refusal;

crate::rule::rules_for!(End);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Open,
    Retry,
    GiveUp,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Goal {
    pub action: Action,
    pub wait: bool,
    pub drain_control_planes: bool,
    pub drain_workers: bool,
    /// The operator has waived `stranded-pod`.
    pub may_strand: bool,
    /// The operator has waived `membership-unknown`, so Machines may be deleted although etcd does not answer.
    pub without_etcd: bool,
}

struct Planner<'a> {
    seen: &'a Observation,
    objects: &'a Objects,
    goal: Goal,
    steps: Vec<Step>,
    warnings: Vec<String>,
}

pub fn plan(seen: &Observation, goal: Goal) -> Plan {
    let mut planner = Planner { seen, objects: &seen.objects, goal, steps: Vec::new(), warnings: Vec::new() };
    let Err(end) = match goal.action {
        Action::Open => planner.open(),
        Action::Retry => planner.retry(),
        Action::GiveUp => planner.give_up(),
    };
    Plan { warnings: planner.warnings, steps: planner.steps, end }
}

impl<'a> Planner<'a> {
    fn endpoint(&self) -> Rule<&'a AtEndpoint> {
        self.seen.endpoint.as_ref().ok_or(Probe::Endpoint.into())
    }

    fn etcd(&self) -> Rule<&'a InEtcd> {
        self.seen.etcd.as_ref().ok_or(Probe::Etcd.into())
    }

    fn nodes(&self) -> Rule<&'a Nodes> {
        self.seen.nodes.as_ref().ok_or(Probe::Nodes.into())
    }

    /// `--wait` logs a refusal without its fix, so a fix that needs the operator is repeated as a warning.
    fn warn_of(&mut self, problem: &Refusal) {
        self.warnings.push(format!("{}; fix: {}", problem.observed, problem.fix));
    }
}
