//! The ConfigMap `kube-system/etcd-handoff-progress`: how far a handoff to several machines has come.
//!
//! `open-gate` reads it, since a Machine's own status says nothing of its boot. It exists from when the first
//! machine is verified. An abort deletes it, and a complete handoff leaves it in the phase `complete`.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{AttemptId, FailedMachine, Goal, Phase, Place, PlaceState, Record, Setback, Size, StoredKeys};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgressConfigMap {
    pub format: u32,
    pub attempt: AttemptId,
    /// RFC 3339.
    pub started_at: String,
    pub phase: Phase,
    pub goal: Option<Goal>,
    pub places_wanted: Size,
    /// How many may be taken so far, with those that are.
    pub places_open: usize,
    pub machines: Vec<PlaceProgress>,
    /// Those that hold no place.
    pub failures: Vec<FailedMachine>,
    pub setback: Option<Setback>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PlaceProgress {
    pub place: usize,
    pub name: String,
    pub address: IpAddr,
    pub state: PlaceState,
    /// Why it is leaving.
    pub cause: Option<String>,
    /// Its guardian is not signed in, as when the machine is down.
    pub is_silent: bool,
}

impl ProgressConfigMap {
    pub fn of(record: &Record, keys: &StoredKeys) -> Self {
        let group = &record.group;
        let progress = |place: &Place| PlaceProgress {
            place: place.number,
            name: place.node.name.clone(),
            address: place.node.address,
            state: if record.phase == Phase::Aborting { PlaceState::Leaving } else { place.state() },
            cause: place.leaving.clone().or(record.abort_reason.clone()),
            is_silent: record.phase != Phase::Complete && !keys.guardians.contains(&place.claim),
        };
        let mut machines: Vec<_> = group.places.iter().map(progress).collect();
        machines.sort_by_key(|machine| machine.place);
        Self {
            format: record.needed_format(),
            attempt: record.attempt,
            started_at: record.started_at.clone(),
            phase: record.phase,
            goal: group.goal(),
            places_wanted: group.wanted,
            places_open: group.open,
            machines,
            failures: keys.failures.clone(),
            setback: group.setback.clone(),
        }
    }
}
