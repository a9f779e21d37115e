//! Which legacy Nodes are drained, in which order, and whether their pods can run elsewhere.

use std::collections::BTreeSet;
use std::rc::Rc;

use super::kept::{Kept, stranded_by};
use super::{Planner, Rule, require};
use crate::gate::{Drain, End, Node, Nodes, Probe, Published, Step, refusals};

/// The Nodes that evicted pods can move to: all but those in `going` and those whose Machine is being deleted.
pub fn remaining<'a>(nodes: &'a Nodes, going: &BTreeSet<String>) -> Vec<&'a Node> {
    let deleting: Vec<_> = nodes.worker_machines.iter().filter(|machine| machine.is_deleting()).collect();
    let stays = |node: &&Node| !going.contains(node.uid()) && !deleting.iter().any(|it| it.runs_node(node));
    nodes.all.iter().filter(stays).collect()
}

pub fn has_a_new_worker(nodes: &Nodes) -> bool {
    nodes.new_workers().any(|node| node.is_ready() && !node.is_cordoned())
}

impl<'a> Planner<'a> {
    pub(super) fn drain(&mut self, published: &'a Published) -> Rule {
        let goal = self.goal;
        let control_planes = self.legacy_control_planes(published);
        let workers = if goal.drain_workers { self.legacy_workers(published)? } else { Vec::new() };
        // The legacy control planes are retired, so no pod can move there, even if this run does not drain them.
        let going = Rc::new(control_planes.iter().chain(&workers).map(|node| node.uid().into()).collect());
        let control_planes = if goal.drain_control_planes { control_planes } else { Vec::new() };
        let leaving = [control_planes.as_slice(), &workers].concat();
        if leaving.is_empty() {
            return Ok(());
        }

        let nodes = self.nodes()?;
        let names = || Probe::Pods(leaving.iter().map(|node| node.name().into()).collect());
        self.seen.pods.as_ref().ok_or_else(names)?;
        let (seen, remaining) = (self.seen, remaining(nodes, &going));
        let kept = control_planes.iter().filter_map(|node| Kept::of(node, seen, &remaining));
        let kept = Vec::from_iter(kept.filter(|_| !goal.may_strand));
        let (awaited, left): (Vec<_>, Vec<_>) = kept.iter().partition(|it| it.may_clear(nodes));
        let is_among = |node: &Node, kept: &[&Kept]| kept.iter().any(|it| it.node.uid() == node.uid());
        let leaving = Vec::from_iter(leaving.into_iter().filter(|node| !is_among(node, &left)));
        let stranded = stranded_by(seen, &leaving, &remaining);
        let mut refusal = (!stranded.is_empty()).then(|| refusals::stranded_pods(&stranded));
        if let Some(waived) = refusal.take_if(|_| goal.may_strand) {
            self.warnings.push(format!("skipping the check {}: {}", waived.name(), waived.observed));
        }
        let drain = |node: &Node, is_worker| {
            Step::Drain(Drain {
                node: node.id(),
                is_worker,
                going: going.clone(),
                may_strand: goal.may_strand,
            })
        };

        left.iter().for_each(|kept| self.leave(kept));
        let free = control_planes.iter().filter(|node| !is_among(node, &left) && !is_among(node, &awaited));
        self.steps.extend(free.map(|node| drain(node, false)));
        if let Some(next) = workers.first() {
            require(has_a_new_worker(nodes), End::Await(refusals::no_new_worker(next)))?;
        }
        if let Some(refusal) = refusal {
            if goal.wait {
                self.warn_of(&refusal);
            }
            return Err(End::Await(refusal));
        }
        self.steps.extend(workers.iter().map(|node| drain(node, true)));
        Ok(())
    }

    fn leave(&mut self, kept: &Kept<'a>) {
        self.warnings.push(format!("{}; fix: {}", kept.described(), kept.fix()));
        match kept.needs_the_role(self.seen) {
            _ if !kept.has_the_role() => {}
            None => self.steps.push(Step::MakeWorker(kept.node.id())),
            Some(pod) => self.warnings.push(format!(
                "{} keeps its control-plane label, which {} selects; until that label or the Node is gone, \
                 KubeadmControlPlane reports a control plane without a Machine",
                kept.node.name(),
                pod.stands_for.as_ref().map_or(pod.path(), ToString::to_string)
            )),
        }
    }

    fn legacy_workers(&self, published: &'a Published) -> Rule<Vec<&'a Node>> {
        let uids = published.result.legacy_workers.as_ref().ok_or_else(refusals::workers_unknown)?;
        let mut legacy: Vec<_> = self.nodes()?.legacy_workers(uids).collect();
        legacy.retain(|node| self.objects.machine_that_runs(node).is_none());
        // Cordoned Nodes come first, so that a rerun resumes an interrupted drain.
        legacy.sort_by_key(|node| (!node.is_cordoned(), node.name()));
        Ok(legacy)
    }

    fn legacy_control_planes(&mut self, published: &'a Published) -> Vec<&'a Node> {
        let Published { result, recipients, legacy_nodes, .. } = published;
        let mut legacy = Vec::new();
        for node in
            legacy_nodes.iter().filter(|node| recipients.iter().all(|it| it.member.node_name != node.name()))
        {
            let why_it_stays = if !result.legacy_nodes.iter().any(|it| it.uid == node.uid()) {
                "it was registered anew since the handoff".into()
            } else if let Some(machine) = self.objects.machine_that_runs(node) {
                format!("the Machine {} runs it", machine.name())
            } else {
                legacy.push(node);
                continue;
            };
            if self.goal.drain_control_planes {
                self.warnings.push(format!("leaving the Node {}: {why_it_stays}", node.name()));
            }
        }
        legacy
    }
}
