//! The particulars of a step: which member serves it, and what it writes.

use std::collections::BTreeSet;

use crate::etcd::{MemberId, MemberView, View};
use crate::handoff::model::annex::{ClosedAdmission, Found};
use crate::handoff::model::facts::Progress;
use crate::handoff::model::group::{FORMAT, FailedMachine, FullRecord, Group, Place};
use crate::handoff::model::observation::Shared;
use crate::handoff::model::record::{Legacy, NewNode, Phase, Record};
use crate::handoff::model::result::{HandoffResult, NewMember, SnapshotCopy};
use crate::handoff::plan::machine::ABORT_WAS_ASKED;

/// The member that `is_local`, which needs no network; else a follower, to spare the leader.
pub fn snapshot_source(shared: &Shared, is_local: impl Fn(&MemberView) -> bool) -> MemberId {
    let leader = shared.view.leader().map(|leader| leader.member);
    let cost = |view: &&MemberView| (!is_local(view), Some(view.member.id) == leader);
    let source = shared.view.voters().filter(|voter| voter.is_healthy()).min_by_key(cost);
    source.map_or(shared.view.source, |view| view.member.id)
}

/// A member that is over its quota turns down every write that is sent to it, so an abort avoids the new ones.
pub fn member_to_abort_through(shared: &Shared, legacy: &Legacy) -> MemberId {
    let other = shared.view.voters().find(|voter| voter.is_healthy() && legacy.has_member(voter.member.id));
    other.map_or(shared.view.source, |view| view.member.id)
}

/// Those that must lead to the new machine: the new one, and the legacy one if workers use it.
pub fn required_endpoints(record: &Record) -> BTreeSet<&String> {
    let for_workers = record.legacy.endpoint.iter().filter(|_| record.legacy.has_workers);
    record.new_node.endpoint.iter().chain(for_workers).collect()
}

/// What the first machine adds to the record.
#[derive(Debug, Clone, Default)]
pub struct OwnPart {
    pub snapshot: Option<SnapshotCopy>,
    pub abort_reason: Option<String>,
}

pub fn record_in(
    phase: Phase,
    record: &Record,
    shared: &Shared,
    progress: &Progress,
    own: OwnPart,
) -> Record {
    let mut record = Record { phase, ..record.clone() };
    if let Some((_, hashes)) = progress.hashes.as_ref().filter(|(_, hashes)| hashes.are_equal()) {
        record.verified_revision = Some(hashes.revision);
    }
    record.abort_reason =
        (phase == Phase::Aborting).then(|| own.abort_reason.unwrap_or(ABORT_WAS_ASKED.into()));
    if phase == Phase::Removing {
        let copies = shared.retirers.iter().filter_map(|retirer| {
            Some(SnapshotCopy { node: retirer.node.clone(), snapshot: retirer.snapshot.clone()? })
        });
        record.snapshots = copies.collect();
    }
    // A resumed removal has saved a newer one.
    if let Some(own) = own.snapshot.filter(|own| !phase.is_reversible() && !record.snapshots.contains(own)) {
        record.snapshots.insert(0, own);
    }
    record
}

/// What takes the place of an aborted record: that of the complete handoff before it, or none.
pub fn record_after_abort<'a>(record: &Record, found: Option<&'a Found>) -> Option<&'a FullRecord> {
    found.filter(|found| found.attempt == record.attempt)?.earlier_record.as_ref()
}

fn was_asked_for(reason: &str) -> bool {
    reason.starts_with("`etcd-handoff abort")
}

/// An operator's abort keeps out the machines that are still booting. After one that nobody asked for, the next may try.
pub fn admission_after_abort(record: &Record) -> Option<ClosedAdmission> {
    record.abort_reason.as_deref().is_some_and(was_asked_for).then(|| ClosedAdmission::by_abort_of(record))
}

/// `None` if the operator asked for the abort.
pub fn failure_behind_abort(record: &Record, at: String) -> Option<FailedMachine> {
    let reason = record.abort_reason.as_ref().filter(|reason| !was_asked_for(reason))?;
    let NewNode { name, address, .. } = record.new_node.clone();
    let cause = format!("the handoff was aborted, because {reason}");
    Some(FailedMachine { format: FORMAT, name, address: Some(address), cause, at, refusals: Vec::new() })
}

/// `None` while no new machine has a member.
pub fn result_of(
    record: &Record,
    group: Option<&Group>,
    view: &View,
    completed_at: String,
) -> Option<HandoffResult> {
    let member_at =
        |node: &NewNode| view.members.iter().find(|it| node.owns(&it.member)).map(|it| it.member.id);
    let entry = |place: &Place| {
        let member_id = place.verified_member.or(member_at(&place.node))?;
        Some(NewMember {
            place: place.number,
            node_name: place.node.name.clone(),
            node_address: place.node.address,
            member_id,
        })
    };
    let machines: Vec<_> = group.iter().flat_map(|group| &group.places).filter_map(entry).collect();
    Some(HandoffResult {
        format: record.format,
        cluster_id: record.cluster_id,
        completed_at,
        node_name: record.new_node.name.clone(),
        node_address: record.new_node.address,
        member_id: machines.first().map(|oldest| oldest.member_id).or(member_at(&record.new_node))?,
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
