//! What a recovery leaves in etcd: its note, and the record of a handoff, changed to fit the new cluster.

use serde::{Deserialize, Serialize};

use super::Journal;
use crate::etcd::{ClusterId, Member};
use crate::handoff::model::{AttemptId, Phase, Record};
use crate::stored_format::Stored;

/// Tells the hosts of the old cluster that this one has succeeded it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Note {
    format: u32,
    pub cluster: ClusterId,
    /// The clusters that it succeeds, oldest first.
    pub succeeds: Vec<ClusterId>,
    pub left_behind: Vec<Member>,
    /// Those of them that were the new machines of a handoff which the recovery aborted.
    pub discarded: Vec<Member>,
    pub aborted_attempt: Option<AttemptId>,
}

impl Stored for Note {
    const FORMAT: u32 = 1;
}

/// The cluster that a recovery has founded, and what its data holds.
pub struct Founding<'a> {
    pub journal: &'a Journal,
    pub cluster: ClusterId,
    pub member: &'a Member,
    pub earlier: Option<Note>,
    pub record: Option<Record>,
}

impl Founding<'_> {
    pub fn conclude(self) -> (Note, Option<Record>) {
        let Self { journal, cluster, member, earlier, mut record } = self;
        let (mut succeeds, mut left_behind) =
            earlier.map(|it| ([it.succeeds, vec![it.cluster]].concat(), it.left_behind)).unwrap_or_default();
        succeeds.extend(journal.old.map(|old| old.cluster).filter(|old| !succeeds.contains(old)));
        left_behind.retain(|old| !journal.lost.iter().chain([member]).any(|it| it.may_replace(old)));
        left_behind.extend_from_slice(&journal.lost);
        let mut note = Note {
            format: Note::FORMAT,
            cluster,
            succeeds,
            left_behind,
            discarded: Vec::new(),
            aborted_attempt: None,
        };

        if let Some(record) = &mut record {
            record.cluster_id = cluster;
            if is_on_the_legacy_side(record, journal, member) {
                let new_machines = journal.lost.iter().filter(|it| !record.legacy.hosts(it));
                (note.discarded, note.aborted_attempt) =
                    (new_machines.cloned().collect(), Some(record.attempt));
                abort(record, member);
            }
            for place in record.group.places.iter_mut().filter(|place| place.node.owns(member)) {
                place.verified_member = place.verified_member.and(Some(member.id));
            }
        }
        (note, record)
    }
}

/// Once a handoff is complete, a legacy host's name and address may pass to a Machine. Only the ID tells then.
fn is_on_the_legacy_side(record: &Record, journal: &Journal, member: &Member) -> bool {
    journal.old.is_some_and(|old| record.legacy.has_member(old.member))
        || (record.phase != Phase::Complete && record.group.place_of(member).is_none())
}

fn abort(record: &mut Record, member: &Member) {
    record.legacy.members.retain(|old| !member.may_replace(old));
    record.legacy.members.push(member.clone());
    record.phase = Phase::Aborting;
    record.abort_reason = Some(format!("etcd was recovered on {}", member.name));
    // The vital signs could not hold before the other legacy hosts have rejoined.
    (record.switch, record.stopped) = Default::default();
}

impl Note {
    /// Whether a host belongs to a cluster that this one succeeds. `cluster` is that of its data, if it has any.
    pub fn supersedes(&self, cluster: Option<ClusterId>, own: &Member) -> bool {
        match cluster {
            Some(cluster) => {
                self.succeeds.contains(&cluster) || self.left_behind.iter().any(|it| it.id == own.id)
            }
            None => self.left_behind.iter().any(|it| own.may_replace(it)),
        }
    }
}
