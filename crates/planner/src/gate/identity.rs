//! Finds the Node of a Machine whose provider says nothing about it while the gate is closed.
//!
//! `open-gate` makes a twin only once every Machine holds a place. So at most one Machine is unaccounted for, and it
//! is the one machine of the handoff that has no other Machine.

use std::net::IpAddr;

use super::{AtEndpoint, Machine, Node, Observation};

/// `open-gate` notes the Node's name on such a Machine, before it makes the next one.
pub const NODE_ANNOTATION: &str = "etcd-handoff/node";

struct Candidate<'a> {
    name: &'a str,
    address: IpAddr,
    node: Option<&'a Node>,
}

impl Candidate<'_> {
    fn is(&self, machine: &Machine) -> bool {
        machine.is_at(self.name, Some(self.address))
            || self.node.is_some_and(|node| machine.shares_provider_id(node))
    }
}

impl Observation {
    /// Call this once the endpoint has been read.
    pub fn identify_by_elimination(&mut self) {
        if let Some((index, name)) = self.only_pair_left() {
            self.objects.machines[index].status.inferred_node = Some(name);
        }
    }

    /// The index of the only Machine without a machine, and the name of the only machine without a Machine.
    fn only_pair_left(&self) -> Option<(usize, String)> {
        let (machines, candidates) = (&self.objects.machines, self.candidates());
        let is_open = |it: &Machine| it.is_anonymous() && !candidates.iter().any(|other| other.is(it));
        let (index, machine) = only(machines.iter().enumerate().filter(|(_, it)| is_open(it)))?;
        let candidate = only(candidates.iter().filter(|it| !machines.iter().any(|other| it.is(other))))?;
        let node = candidate.node?;
        // A Node that is older than the Machine belongs to a Machine that is gone.
        let is_possible =
            machine.created()? <= node.created()? && machine.provider_id().zip(node.provider_id()).is_none();
        is_possible.then(|| (index, candidate.name.into()))
    }

    fn candidates(&self) -> Vec<Candidate<'_>> {
        match (self.under_way(), &self.endpoint) {
            (Some(progress), _) => Vec::from_iter(progress.machines.iter().map(|it| Candidate {
                name: &it.name,
                address: it.address,
                node: self.progress_nodes.iter().find(|node| node.name() == it.name),
            })),
            (None, Some(AtEndpoint::Published(published))) => {
                Vec::from_iter(published.recipients.iter().map(|it| Candidate {
                    name: &it.member.node_name,
                    address: it.member.node_address,
                    node: Some(&it.node),
                }))
            }
            _ => Vec::new(),
        }
    }
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
