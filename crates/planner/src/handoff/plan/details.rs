//! The particulars of a step: which member serves it, and what it writes.

use std::collections::BTreeSet;

use crate::etcd::{Member, MemberId, MemberView, View};
use crate::handoff::model::{
    ClosedAdmission, EtcdState, FailedMachine, FinishFlags, HandoffResult, Legacy, NewMember, NewNode, Phase,
    Place, Record, RunState, SnapshotCopy, StoredKeys, reason,
};
use crate::stored_format::Stored;

/// The member that `is_local`, which needs no network; else a follower, to spare the leader.
pub fn snapshot_source(view: &View, is_local: impl Fn(&MemberView) -> bool) -> MemberId {
    let leader = view.leader().map(|leader| leader.member);
    let cost = |it: &&MemberView| (!is_local(it), Some(it.member.id) == leader);
    view.voters().filter(|voter| voter.is_healthy()).min_by_key(cost).map_or(view.source, |it| it.member.id)
}

/// A member that is over its quota turns down every write that is sent to it, so an abort avoids the new ones.
pub fn member_to_abort_through(view: &View, legacy: &Legacy) -> MemberId {
    let other = view.voters().find(|voter| voter.is_healthy() && legacy.has_member(voter.member.id));
    other.map_or(view.source, |it| it.member.id)
}

/// The control-plane endpoints that must lead to the new machines: the new one, and the legacy one if workers use it.
pub fn required_endpoints(record: &Record) -> BTreeSet<&String> {
    let for_workers = record.legacy.endpoint.iter().filter(|_| record.legacy.has_workers);
    record.new_node.endpoint.iter().chain(for_workers).collect()
}

/// Which new API servers are paused while leadership moves, since etcd drops the writes that are forwarded then.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WhoPauses {
    None,
    /// This run pauses the one on its own machine.
    Own,
    /// So many guardians can answer a request through etcd.
    Guardians(usize),
}

/// `own` is this machine, unless it was told never to pause its API server. `flags` are this command's.
pub fn pause(
    etcd: &EtcdState,
    record: &Record,
    to: &Member,
    own: Option<&NewNode>,
    flags: &FinishFlags,
) -> WhoPauses {
    if [flags].into_iter().chain(record.group.flags()).any(|it| it.no_drain_or_pause) {
        return WhoPauses::None;
    }
    // The request is a write, which an alarm rules out.
    if record.group.policy().has_helping_guardians() && etcd.alarms.is_empty() {
        let places = etcd
            .view
            .voters()
            .filter(|it| it.is_healthy())
            .filter_map(|it| record.group.place_of(&it.member));
        return WhoPauses::Guardians(
            places.filter(|place| etcd.keys.guardians.contains(&place.claim)).count(),
        );
    }
    // While switched, every write comes through this machine, whichever member is to lead.
    if own.is_some_and(|node| node.owns(to) || record.phase == Phase::Switched) {
        WhoPauses::Own
    } else {
        WhoPauses::None
    }
}

/// The record, with the revision of this run's proof.
pub fn proven(record: &Record, run: &RunState) -> Record {
    let proof = run.hashes.as_ref().filter(|(_, hashes)| hashes.are_equal());
    Record {
        verified_revision: proof.map(|(_, it)| it.revision).or(record.verified_revision),
        ..record.clone()
    }
}

/// The record as it enters `phase`. `own` is the driver's snapshot.
pub fn record_in(
    phase: Phase,
    record: &Record,
    keys: &StoredKeys,
    run: &RunState,
    own: Option<SnapshotCopy>,
) -> Record {
    let mut record = Record { phase, ..proven(record, run) };
    if phase == Phase::Removing {
        let copies = keys
            .agents
            .iter()
            .filter_map(|it| Some(SnapshotCopy { node: it.node.clone(), snapshot: it.snapshot.clone()? }));
        record.snapshots = copies.collect();
    }
    // A resumed removal has saved a newer one.
    if let Some(own) = own.filter(|own| !phase.is_reversible() && !record.snapshots.contains(own)) {
        record.snapshots.insert(0, own);
    }
    record
}

/// What takes the place of an aborted record: that of the complete handoff before it, or none.
pub fn record_after_abort(keys: &StoredKeys) -> Option<&Record> {
    keys.found_by_this_attempt()?.earlier_record.as_ref()
}

/// An operator's abort keeps out the machines that are still booting. After one that nobody asked for, the next may try.
pub fn admission_after_abort(record: &Record) -> Option<ClosedAdmission> {
    record
        .abort_reason
        .as_deref()
        .is_some_and(reason::was_asked_for)
        .then(|| ClosedAdmission::by_abort_of(record))
}

/// `None` if the operator asked for the abort.
pub fn failure_behind_abort(record: &Record, at: String) -> Option<FailedMachine> {
    let reason = record.abort_reason.as_ref().filter(|reason| !reason::was_asked_for(reason))?;
    let NewNode { name, address, .. } = record.new_node.clone();
    Some(FailedMachine::new(name, Some(address), format!("the handoff was aborted, because {reason}"), at))
}

/// `None` while no new machine has a member.
pub fn result_of(record: &Record, view: &View, completed_at: String) -> Option<HandoffResult> {
    let entry = |place: &Place| {
        let member_id = place.verified_member.or(place.member(record, view).map(|it| it.member.id))?;
        Some(NewMember {
            place: place.number,
            node_name: place.node.name.clone(),
            node_address: place.node.address,
            member_id,
        })
    };
    let machines: Vec<_> = record.group.places.iter().filter_map(entry).collect();
    let NewMember { node_name, node_address, member_id, .. } = machines.first()?.clone();
    let (format, machines) = if record.group.policy().lists_machines() {
        (HandoffResult::FORMAT, machines)
    } else {
        (HandoffResult::FORMAT_FOR_ONE_MACHINE, vec![])
    };
    Some(HandoffResult {
        format,
        cluster_id: record.cluster_id,
        completed_at,
        node_name,
        node_address,
        member_id,
        removed_members: record.legacy.members.clone(),
        legacy_nodes: record.legacy.nodes.clone(),
        legacy_endpoint: record.legacy.endpoint.clone(),
        verified_revision: record.verified_revision,
        snapshots: record.snapshots.clone(),
        machines,
        history: None,
        legacy_workers: None,
    })
}
