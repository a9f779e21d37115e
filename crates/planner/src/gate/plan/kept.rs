//! Which legacy control planes stay on as workers, and what keeps each.

use std::collections::BTreeSet;

use super::drain::remaining;
use crate::gate::stranded::registration::{CONTROL_PLANE_LABELS, is_control_plane};
use crate::gate::stranded::{self, Cause};
use crate::gate::{Node, Nodes, Observation, Pod};

pub struct Kept<'a> {
    pub node: &'a Node,
    pub by: Vec<(&'a Pod, Cause)>,
}

/// The pods, and then the workloads and volumes without one, that these Nodes' drain would strand.
pub(super) fn stranded_by<'a>(
    seen: &'a Observation,
    leaving: &[&Node],
    remaining: &[&Node],
) -> Vec<(&'a Pod, Cause)> {
    let judge = |pod: &'a Pod| Some((pod, pod.stranded_by(leaving, remaining)?));
    let mut stranded = Vec::from_iter(seen.pods.iter().flatten().filter_map(judge));
    // A stranded pod speaks for its volume, and a DaemonSet's volume goes with its Node.
    let users = stranded
        .iter()
        .map(|(pod, _)| *pod)
        .chain(seen.pods.iter().flatten().filter(|it| it.belongs_to_node));
    let covered = BTreeSet::from_iter(users.flat_map(|pod| &pod.volumes).map(|volume| volume.name()));
    let idle = seen.idle.iter().filter(|pod| pod.volumes.iter().all(|it| !covered.contains(it.name())));
    stranded.extend(idle.filter_map(judge));
    stranded
}

impl<'a> Kept<'a> {
    /// `None` if the Node can go.
    pub(super) fn of(node: &'a Node, seen: &'a Observation, remaining: &[&Node]) -> Option<Self> {
        let by = stranded_by(seen, &[node], remaining);
        (!by.is_empty()).then_some(Self { node, by })
    }

    /// Those of the legacy control planes with these names that `--delete-legacy-nodes` would leave.
    pub fn among(names: &[String], seen: &'a Observation) -> Vec<Self> {
        let Some(nodes) = &seen.nodes else { return Vec::new() };
        let legacy = || nodes.all.iter().filter(|node| names.iter().any(|name| name == node.name()));
        let remaining = remaining(nodes, &legacy().map(|node| node.uid().into()).collect());
        legacy().filter_map(|node| Self::of(node, seen, &remaining)).collect()
    }

    /// Whether the pods may find a Node without the operator, because one is still coming up.
    pub(super) fn may_clear(&self, nodes: &Nodes) -> bool {
        let machines = nodes.worker_machines.iter().filter(|machine| !machine.is_deleting());
        let awaits_a_worker = machines.count() > nodes.new_workers().count();
        self.by.iter().all(|(_, cause)| match cause {
            Cause::Unavailable(_) => true,
            Cause::NoNode | Cause::NodeSelector(_) | Cause::NodeAffinity | Cause::Taints(_) => {
                awaits_a_worker
            }
            Cause::LocalVolume(_) | Cause::HostPath(_) | Cause::NoController | Cause::NodeName(_) => false,
        })
    }

    /// What would no longer fit the Node without its control-plane role. Of the DaemonSets, only those count that
    /// write to the host, since they may serve its volumes.
    pub(super) fn needs_the_role(&self, seen: &'a Observation) -> Option<&'a Pod> {
        let mut worker = self.node.clone();
        worker
            .metadata
            .labels
            .get_or_insert_default()
            .retain(|key, _| !CONTROL_PLANE_LABELS.contains(&key.as_str()));
        let agents = seen.idle.iter().filter(|pod| pod.belongs_to_node && !pod.written_host_paths.is_empty());
        // An idle workload may be the one that uses a volume, if it is in the namespace of the claim.
        let claims =
            Vec::from_iter(self.by.iter().flat_map(|(pod, _)| &pod.volumes).filter_map(|it| it.claim()));
        let is_beside_a_claim =
            |pod: &&Pod| claims.iter().any(|it| it.split('/').next() == Some(&pod.namespace));
        let users = seen.idle.iter().filter(|pod| !pod.belongs_to_node).filter(is_beside_a_claim);
        let mut needed = self.by.iter().map(|(pod, _)| *pod).chain(agents).chain(users);
        needed.find(|pod| pod.fits(self.node) && !pod.fits(&worker))
    }

    pub(super) fn has_the_role(&self) -> bool {
        is_control_plane(self.node)
    }

    pub fn described(&self) -> String {
        format!("{} stays on as a worker, for {}", self.node.name(), stranded::described(&self.by))
    }

    pub fn fix(&self) -> String {
        format!(
            "keep its kubelet running; {}. Then run `open-gate --delete-legacy-nodes` again. To give these up instead, \
             add --skip-check stranded-pod",
            stranded::remedies(&self.by)
        )
    }
}
