//! Notices that etcd has taken no writes for a time, in which an operator's `abort` could not be recorded.

use std::time::{Duration, SystemTime};

use super::group::Group;
use super::observation::Shared;
use super::record::RecordVersion;
use super::side::{Side, Sides};

/// Longer than an election, and shorter than `abort` waits for a quorum.
const LASTING: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default)]
pub struct Outage {
    /// The record's, as last seen.
    version: Option<RecordVersion>,
    no_quorum_since: Option<SystemTime>,
    cause: Option<String>,
}

impl Outage {
    pub fn saw(&mut self, shared: Option<&Shared>, group: Option<&Group>, now: SystemTime) {
        let Some(Shared { record, view, alarms, .. }) = shared else {
            let since = *self.no_quorum_since.get_or_insert(now);
            if now.duration_since(since).is_ok_and(|time| time >= LASTING) {
                self.cause = Some("had no quorum".into());
            }
            return;
        };
        let version = record.as_ref().map(|(_, version)| *version);
        // Whoever has written the record since, an operator's `finish` perhaps, knew of the outage.
        let cause = self.cause.take().filter(|_| version == self.version);
        // `abort` gets past a new member's alarm.
        let is_new = |id| {
            let both = record.as_ref().zip(view.member(id));
            both.is_some_and(|((record, _), it)| Sides { record, group, view }.of(&it.member) == Side::New)
        };
        let alarm = alarms.iter().find(|alarm| !is_new(alarm.member));
        let cause = cause.or(alarm.map(|alarm| format!("had a {} alarm", alarm.kind)));
        *self = Self { version, no_quorum_since: None, cause };
    }

    /// Completes "etcd ...", if there has been an outage since the record last changed.
    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }
}
