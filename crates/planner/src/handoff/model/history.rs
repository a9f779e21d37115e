//! What happened in an attempt. Each run adds entries to a log beside the record, and the result sums them up.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{AttemptId, Phase};
use crate::etcd::{Hashes, MemberId, View};

/// The result must fit into a ConfigMap, however often `finish` was tried. The latest are kept.
const MOST_WARNINGS: usize = 100;
const MOST_PROOFS: usize = 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub format: u32,
    pub attempt: AttemptId,
    /// RFC 3339, by the writer's clock.
    pub at: String,
    pub node: String,
    /// The phase that the record was written in, if it was.
    pub phase: Option<Phase>,
    #[serde(flatten)]
    pub additions: Additions,
}

/// What a run has to add since its last entry.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Additions {
    pub waived: BTreeSet<String>,
    pub warnings: Vec<String>,
    pub proof: Option<Proof>,
}

/// One comparison of the members' data.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proof {
    pub revision: i64,
    pub members: Vec<MemberHash>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberHash {
    pub id: MemberId,
    pub name: String,
    /// In hexadecimal.
    pub hash: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    pub attempt: AttemptId,
    pub started_at: String,
    pub phases: Vec<PhaseTime>,
    pub waived_checks: BTreeSet<String>,
    pub warnings: Vec<Warning>,
    pub hashes: Vec<Proof>,
}

/// The time in one phase.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhaseTime {
    pub phase: Phase,
    pub at: String,
    /// `None` for the last.
    pub milliseconds: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub node: String,
    pub text: String,
}

impl Proof {
    pub fn of(hashes: &Hashes, view: &View) -> Self {
        let entry = |&(id, hash): &(MemberId, u32)| MemberHash {
            id,
            name: view.member(id).map(|it| it.member.name.clone()).unwrap_or_default(),
            hash: format!("{hash:08x}"),
        };
        Self { revision: hashes.revision, members: hashes.by_member.iter().map(entry).collect() }
    }

    pub fn is_equal(&self) -> bool {
        self.members.windows(2).all(|pair| pair[0].hash == pair[1].hash)
    }
}

impl History {
    /// `log` is in the order of writing.
    pub fn of<'a>(attempt: AttemptId, started_at: &str, log: impl IntoIterator<Item = &'a Entry>) -> Self {
        let (mut phases, mut warnings, mut hashes) = (Vec::<PhaseTime>::new(), Vec::new(), Vec::new());
        let mut waived_checks = BTreeSet::new();
        for Entry { at, node, phase, additions, .. } in log.into_iter().filter(|it| it.attempt == attempt) {
            if let Some(phase) = phase.filter(|phase| phases.last().is_none_or(|last| last.phase != *phase)) {
                phases.last_mut().into_iter().for_each(|last| last.milliseconds = between(&last.at, at));
                phases.push(PhaseTime { phase, at: at.clone(), milliseconds: None });
            }
            waived_checks.extend(additions.waived.iter().cloned());
            for text in &additions.warnings {
                add_once(&mut warnings, Warning { node: node.clone(), text: text.clone() }, MOST_WARNINGS);
            }
            additions.proof.iter().for_each(|proof| add_once(&mut hashes, proof.clone(), MOST_PROOFS));
        }
        Self { attempt, started_at: started_at.into(), phases, waived_checks, warnings, hashes }
    }
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T, most: usize) {
    if !list.contains(&item) {
        list.push(item);
        list.drain(..list.len().saturating_sub(most));
    }
}

/// The two times may come from different machines' clocks.
fn between(earlier: &str, later: &str) -> Option<u64> {
    let [earlier, later] = [earlier, later].map(|at| humantime::parse_rfc3339(at).ok());
    later?.duration_since(earlier?).unwrap_or_default().as_millis().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored_format::Stored;

    #[test]
    fn a_log_gives_each_stay_once_and_leaves_out_other_attempts() {
        let entry = |second: &str, phase, warning: &str| Entry {
            format: Entry::FORMAT,
            attempt: AttemptId(7),
            at: format!("2026-06-01T12:00:{second}Z"),
            node: "new".into(),
            phase,
            additions: Additions { warnings: vec![warning.into()], ..Additions::default() },
        };
        let log = [
            Entry { attempt: AttemptId(0), ..entry("00", Some(Phase::Removing), "earlier") },
            entry("01", Some(Phase::Joining), "first"),
            entry("03.5", Some(Phase::Verified), "first"),
            entry("04", None, "second"),
            entry("05", Some(Phase::Verified), "first"),
            entry("10", Some(Phase::Retiring), "first"),
            // A machine whose clock is behind.
            entry("09", Some(Phase::Verified), "first"),
        ];
        let History { phases, warnings, .. } = History::of(AttemptId(7), "", &log);
        let stays = phases.iter().map(|it| format!("{} {:?}", it.phase, it.milliseconds));
        assert_eq!(
            crate::text::list(stays),
            "joining Some(2500), verified Some(6500), retiring Some(0), verified None"
        );
        assert_eq!(crate::text::list(warnings.iter().map(|it| &it.text)), "first, second");
    }
}
