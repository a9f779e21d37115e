//! Notices that etcd has taken no writes for a time, in which an operator's `abort` could not be recorded.

use std::time::{Duration, SystemTime};

use super::{EtcdState, RecordVersion, Side};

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
    pub fn saw(&mut self, etcd: Option<&EtcdState>, now: SystemTime) {
        let Some(etcd) = etcd else {
            let since = *self.no_quorum_since.get_or_insert(now);
            if now.duration_since(since).is_ok_and(|time| time >= LASTING) {
                self.cause = Some("had no quorum".into());
            }
            return;
        };
        let version = etcd.keys.version;
        // Whoever has written the record since, an operator's `finish` perhaps, knew of the outage.
        let cause = self.cause.take().filter(|_| version == self.version);
        // `abort` gets past a new member's alarm.
        let is_new = |id| {
            let both = etcd.sides().zip(etcd.view.member(id));
            both.is_some_and(|(sides, it)| sides.of(&it.member) == Side::New)
        };
        let alarm = etcd.alarms.iter().find(|alarm| !is_new(alarm.member));
        let cause = cause.or(alarm.map(|alarm| format!("had a {} alarm", alarm.kind)));
        *self = Self { version, no_quorum_since: None, cause };
    }

    /// Completes "etcd ...", if there has been an outage since the record last changed.
    pub fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }
}
