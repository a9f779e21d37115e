//! The readings of the vital signs, and what a run remembers from one to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use super::{RecordVersion, Standby, Subject};

/// After a longer pause between two readings, a Lease's silence has to be seen anew.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// A time that is further ahead comes from a wrong clock, and says nothing.
const CLOCKS_AGREE_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Default)]
pub struct Reading {
    /// etcd's revision when the Leases were listed.
    pub revision: i64,
    /// The Nodes' Leases, and the leader-election Leases that have a holder.
    pub leases: Vec<(Subject, Lease)>,
    /// Those of [`Watch::late_nodes`] that are deleted, or about to be.
    pub departing: Vec<String>,
    /// Each APIService that is unavailable, and each new machine that lacks something, with the cause.
    pub faults: BTreeMap<Subject, String>,
    /// The controllers that have handled their probe. They are read before the Leases.
    pub have_worked: BTreeSet<Standby>,
}

#[derive(Debug, Clone)]
pub struct Lease {
    pub holder: String,
    pub duration: Duration,
    /// The revision of its last renewal. Unlike a time, it orders the renewal and the stop of an API server exactly.
    pub revision: i64,
    /// By the API servers' clocks.
    pub created_at: SystemTime,
    pub written_at: SystemTime,
}

#[derive(Debug, Clone)]
pub struct WatchedLease {
    pub lease: Lease,
    /// By this machine's clock.
    renewed_at: SystemTime,
    /// A renewal has been seen, and not only its time.
    pub has_changed: bool,
    pub is_departing: bool,
}

/// The objects that the controller manager and the scheduler are given to work on.
#[derive(Debug, Clone)]
pub struct Probes {
    pub created_at: SystemTime,
    /// They prove nothing under a later record, or about a stop after this revision.
    pub version: Option<RecordVersion>,
    pub revision: i64,
    /// Why the cluster did not admit the probe of this controller.
    pub rejected: BTreeMap<Standby, String>,
    /// When each controller was first seen to have worked, and who then held its Lease.
    pub worked: BTreeMap<Standby, (SystemTime, Option<String>)>,
    /// They replace earlier ones under the same record.
    pub is_repeated: bool,
    pub are_deleted: bool,
}

#[derive(Debug, Clone)]
pub struct Watch {
    /// Since when the readings have come without a gap.
    since: SystemTime,
    pub read_at: SystemTime,
    revision: i64,
    pub leases: BTreeMap<Subject, WatchedLease>,
    pub faults: BTreeMap<Subject, String>,
    pub probes: Option<Probes>,
}

impl Default for Watch {
    fn default() -> Self {
        let (leases, faults, probes) = Default::default();
        Self {
            since: SystemTime::UNIX_EPOCH,
            read_at: SystemTime::UNIX_EPOCH,
            revision: 0,
            leases,
            faults,
            probes,
        }
    }
}

impl Watch {
    pub fn saw(&mut self, reading: Reading, now: SystemTime) {
        let (previous, mut before) = (self.read_at.min(now), std::mem::take(&mut self.leases));
        if !now.duration_since(self.read_at).is_ok_and(|gap| gap <= LONGEST_GAP) {
            self.since = now;
        }
        for (subject, lease) in reading.leases {
            let is_plausible = lease.written_at <= now + CLOCKS_AGREE_WITHIN;
            let written_at = if is_plausible { lease.written_at.min(now) } else { SystemTime::UNIX_EPOCH };
            let watched = match before.remove(&subject) {
                Some(known) if known.lease.revision == lease.revision => known,
                // Whatever the clocks say, it was renewed between the two readings.
                Some(known) => {
                    WatchedLease { lease, renewed_at: written_at.max(previous), has_changed: true, ..known }
                }
                None => {
                    WatchedLease { lease, renewed_at: written_at, has_changed: false, is_departing: false }
                }
            };
            self.leases.insert(subject, watched);
        }
        for name in reading.departing {
            self.leases.get_mut(&Subject::Node(name)).into_iter().for_each(|it| it.is_departing = true);
        }
        (self.read_at, self.revision, self.faults) = (now, reading.revision, reading.faults);
        for controller in Standby::CONTROLLERS {
            self.note_work(controller, reading.have_worked.contains(&controller));
        }
    }

    /// Without its probe, a controller can show only that it leads.
    fn note_work(&mut self, controller: Standby, has_worked: bool) {
        let Some(probes) = &mut self.probes else { return };
        let lease = self.leases.get(&controller.lease()).map(|it| &it.lease);
        let leads = lease.is_some_and(|lease| lease.revision > probes.revision);
        if has_worked || (leads && probes.rejected.contains_key(&controller)) {
            probes.worked.entry(controller).or_insert((self.read_at, lease.map(|it| it.holder.clone())));
        }
    }

    pub fn created_probes(&mut self, version: Option<RecordVersion>, rejected: BTreeMap<Standby, String>) {
        let (created_at, revision, worked) = (self.read_at, self.revision, BTreeMap::new());
        let is_repeated = self.probes.as_ref().is_some_and(|earlier| earlier.version == version);
        self.probes =
            Some(Probes { created_at, version, revision, rejected, worked, is_repeated, are_deleted: false });
    }

    /// How long ago `then` was, at the latest reading.
    pub fn age(&self, then: SystemTime) -> Duration {
        self.read_at.duration_since(then).unwrap_or_default()
    }

    pub fn silence(&self, watched: &WatchedLease) -> Duration {
        self.age(watched.renewed_at)
    }

    /// Whether it has missed a renewal. A kubelet renews after a quarter of the duration, and client-go sooner.
    pub fn is_late(&self, watched: &WatchedLease) -> bool {
        self.silence(watched) > watched.lease.duration / 3
    }

    /// Whether a renewal would have been seen by now, so that a wrong clock cannot be why it seems silent.
    pub fn has_been_watched(&self, watched: &WatchedLease) -> bool {
        self.age(self.since) > (watched.lease.duration / 3).min(Duration::from_secs(15))
    }

    /// The Nodes of which the next reading is to say whether they are being deleted.
    pub fn late_nodes(&self) -> impl Iterator<Item = &str> {
        self.leases.iter().filter_map(|(subject, watched)| match subject {
            Subject::Node(name) if self.is_late(watched) && !watched.is_departing => Some(name.as_str()),
            _ => None,
        })
    }

    /// For `--dry-run`: whatever is not late goes on, and the controllers work.
    pub fn assume_renewed(&mut self) {
        let late: BTreeSet<_> =
            self.leases.iter().filter(|(_, it)| self.is_late(it)).map(|(it, _)| it.clone()).collect();
        self.leases.retain(|subject, _| late.contains(subject));
        for controller in Standby::CONTROLLERS {
            self.leases.remove(&controller.lease());
            self.probes
                .iter_mut()
                .for_each(|it| _ = it.worked.insert(controller, (SystemTime::UNIX_EPOCH, None)));
        }
        self.probes.iter_mut().for_each(|probes| probes.revision = i64::MAX);
    }
}
