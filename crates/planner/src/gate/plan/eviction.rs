//! The drain of one Node, step by step. Its pods are checked again before each step.

use std::collections::BTreeSet;

use k8s_openapi::api::storage::v1::VolumeAttachment;

use super::drain::{has_a_new_worker, remaining};
use crate::gate::{Drain, Node, Nodes, PersistentVolume, Pod};

/// A Node annotation with the UIDs of the evicted pods' controllers, so that a rerun also awaits their new pods.
pub const OWNERS_ANNOTATION: &str = "etcd-handoff/evicted-owners";

#[derive(Default)]
pub struct DrainObservation {
    pub nodes: Nodes,
    /// The pods on the Node, and the unscheduled pods.
    pub pods: Vec<Pod>,
    /// `None` until the planner asks for them.
    pub attachments: Option<Vec<VolumeAttachment>>,
    /// `None` until this run has cordoned the Node.
    pub cordoned: Option<Cordoned>,
}

/// What was on the Node when it was cordoned.
#[derive(Debug)]
pub struct Cordoned {
    /// The UIDs of the pods.
    pub pods: BTreeSet<String>,
    /// The UIDs of their controllers.
    pub owners: BTreeSet<String>,
}

#[derive(Debug)]
pub enum DrainStep<'a> {
    /// The plan that asked for this drain no longer holds.
    Cancel,
    Cordon(Cordoned),
    /// Evicts the pods that are not terminating yet, and waits for all of them.
    Evict(Vec<&'a Pod>),
    /// Waits for the replacement pods to be scheduled. If the new Nodes are full, no further Node is drained.
    AwaitScheduling(Vec<&'a Pod>),
    ReadAttachments,
    /// Waits for these volumes. Some CSI drivers, such as vSphere's, cannot detach one once the Node is deleted.
    AwaitDetachment(BTreeSet<String>),
    DeleteNode,
}

pub fn next<'a>(drain: &Drain, seen: &'a DrainObservation) -> DrainStep<'a> {
    let Some(node) = seen.nodes.with_uid(&drain.node.uid) else { return DrainStep::Cancel };
    let remaining = remaining(&seen.nodes, &drain.going);
    let is_stranded = |pod: &Pod| pod.stranded_by(&[node], &remaining).is_some();
    let would_strand = !drain.may_strand && seen.pods.iter().any(is_stranded);
    if would_strand || (drain.is_worker && !has_a_new_worker(&seen.nodes)) {
        return DrainStep::Cancel;
    }
    let (here, mut unscheduled): (Vec<_>, Vec<_>) = seen.pods.iter().partition(|pod| pod.node.is_some());
    let (staying, mut leaving): (Vec<_>, Vec<_>) = here.into_iter().partition(|pod| pod.belongs_to_node);
    let Some(cordoned) = &seen.cordoned else {
        let noted = node.annotation(OWNERS_ANNOTATION).unwrap_or_default().split_terminator(',');
        let owners = leaving.iter().filter_map(|pod| pod.controller.as_deref()).chain(noted).map(Into::into);
        let pods = leaving.iter().map(|pod| pod.uid.clone()).collect();
        return DrainStep::Cordon(Cordoned { pods, owners: owners.collect() });
    };

    let is_successor = |pod: &Pod| pod.controller.as_ref().is_some_and(|uid| cordoned.owners.contains(uid));
    // A replacement pod that is stranded, or tolerates the cordon, returns to this Node after every eviction.
    let comes_back =
        |pod: &Pod| is_stranded(pod) || (is_successor(pod) && pod.unschedulable_on(&[node]).is_none());
    leaving.retain(|pod| cordoned.pods.contains(&pod.uid) || !comes_back(pod));
    if !leaving.is_empty() {
        return DrainStep::Evict(leaving);
    }
    unscheduled.retain(|pod| is_successor(pod) && !drain.may_strand);
    if !unscheduled.is_empty() {
        return DrainStep::AwaitScheduling(unscheduled);
    }
    let Some(attachments) = &seen.attachments else { return DrainStep::ReadAttachments };
    let mut attached = attached_to(node, attachments);
    attached.retain(|name| !staying.iter().flat_map(|pod| &pod.volumes).any(|volume| has_name(volume, name)));
    if attached.is_empty() { DrainStep::DeleteNode } else { DrainStep::AwaitDetachment(attached) }
}

/// Reads both sources: the Node's status drops a volume when detaching begins, the VolumeAttachment when it ends.
fn attached_to(node: &Node, attachments: &[VolumeAttachment]) -> BTreeSet<String> {
    let in_status = node.status.volumes_attached.iter().flatten().map(|volume| &volume.name);
    let in_attachments = attachments
        .iter()
        .filter(|it| {
            it.spec.node_name == node.name() && it.status.as_ref().is_some_and(|status| status.attached)
        })
        .filter_map(|it| it.spec.source.persistent_volume_name.as_ref().or(it.metadata.name.as_ref()));
    in_status.chain(in_attachments).cloned().collect()
}

/// A VolumeAttachment uses the volume's name, and a Node's status uses its CSI driver and handle.
fn has_name(volume: &PersistentVolume, name: &str) -> bool {
    let csi =
        volume.spec.csi.as_ref().map(|it| format!("kubernetes.io/csi/{}^{}", it.driver, it.volume_handle));
    volume.name() == name || csi.as_deref() == Some(name)
}
