//! Which legacy Nodes go, in which order, and whether their pods can do without them.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde_json::Value;

use super::draft::{Draft, Rule, require};
use crate::capi::gate::drain::departure::{self, Departure};
use crate::capi::gate::refusals;
use crate::capi::gate::sight::{Probe, Published};
use crate::capi::gate::step::{End, Step};
use crate::kube::{name_of, uid_of};

#[derive(Debug, Clone, Copy, Default)]
pub struct Draining {
    pub control_planes: bool,
    pub workers: bool,
    /// The operator has waived `stranded-pod`.
    pub may_strand: bool,
}

impl Draining {
    pub fn is_asked_for(self) -> bool {
        self.control_planes || self.workers
    }
}

impl<'a> Draft<'a> {
    pub fn drain(&mut self, published: &'a Published, goal: Draining, waits: bool) -> Rule {
        let control_planes = self.legacy_control_planes(published, goal.control_planes);
        let workers = if goal.workers { self.legacy_workers(published)? } else { Vec::new() };
        // Their hosts are retired, so the legacy control planes take no pod even if they stay for now.
        let going = control_planes.iter().chain(&workers).map(|node| uid_of(node).to_owned());
        let going: Rc<BTreeSet<_>> = Rc::new(going.collect());
        let control_planes = if goal.control_planes { control_planes } else { Vec::new() };
        let leaving = [control_planes.as_slice(), &workers].concat();
        if leaving.is_empty() {
            return Ok(());
        }

        let cluster = self.sight.workers.as_ref().ok_or(Probe::Workers)?;
        let names = || Probe::Pods(leaving.iter().map(|node| name_of(node).into()).collect());
        let (pods, remaining) = (self.sight.pods.as_ref().ok_or_else(names)?, cluster.remaining(&going));
        let stranded_by = |nodes: &[&Value]| -> Vec<_> {
            pods.iter().filter_map(|pod| Some((pod, pod.stranded_by(nodes, &remaining)?))).collect()
        };
        let stranded = stranded_by(&leaving);
        let refusal = (!stranded.is_empty()).then(|| departure::refusal(&stranded));
        if let Some(refusal) = refusal.as_ref().filter(|_| goal.may_strand) {
            self.warnings.push(format!("skipping the check {}: {}", refusal.name(), refusal.observed));
        }
        let refusal = refusal.filter(|_| !goal.may_strand);
        let departure = |node: &&Value| Departure {
            node: (*node).clone(),
            going: going.clone(),
            may_strand: goal.may_strand,
        };

        if goal.may_strand || stranded_by(&control_planes).is_empty() {
            self.steps.extend(control_planes.iter().map(departure).map(Step::DeleteNode));
        }
        if let Some(next) = workers.first() {
            require(cluster.has_room(), End::Await(refusals::no_new_worker(next)))?;
        }
        if let Some(refusal) = refusal {
            if waits {
                self.call_attention_to(&refusal);
            }
            return Err(End::Await(refusal));
        }
        self.steps.extend(workers.iter().map(departure).map(Step::ReplaceWorker));
        Ok(())
    }

    fn legacy_workers(&self, published: &'a Published) -> Rule<Vec<&'a Value>> {
        let uids = published.result.legacy_workers.as_ref().ok_or_else(refusals::workers_unknown)?;
        let workers = self.sight.workers.as_ref().ok_or(Probe::Workers)?;
        let is_a_control_plane =
            |node: &Value| self.sight.objects.machines.iter().any(|it| it.runs_node(node));
        let mut legacy: Vec<_> = workers.legacy_ones(uids).filter(|node| !is_a_control_plane(node)).collect();
        // An interrupted run goes on with the Node that it has cordoned.
        legacy.sort_by_key(|node| (node["spec"]["unschedulable"] != true, name_of(node)));
        Ok(legacy)
    }

    fn legacy_control_planes(&mut self, published: &'a Published, are_to_go: bool) -> Vec<&'a Value> {
        let Published { result, heirs, legacy_nodes, .. } = published;
        let mut legacy = Vec::new();
        for node in
            legacy_nodes.iter().filter(|node| heirs.iter().all(|it| it.member.node_name != name_of(node)))
        {
            let why_it_stays = if !result.legacy_nodes.iter().any(|it| it.uid == uid_of(node)) {
                "it was registered anew since the handoff".into()
            } else if let Some(machine) = self.sight.objects.machines.iter().find(|it| it.runs_node(node)) {
                format!("the Machine {} runs it", machine.name())
            } else {
                legacy.push(node);
                continue;
            };
            self.warnings
                .extend(are_to_go.then(|| format!("leaving the Node {}: {why_it_stays}", name_of(node))));
        }
        legacy
    }
}
