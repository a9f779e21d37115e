//! What a run has yet to add to the attempt's log.

use std::time::SystemTime;

use crate::etcd::View;
use crate::handoff::model::history::{Entry, FORMAT, News, Proof};
use crate::handoff::model::record::{AttemptId, Phase};
use crate::handoff::model::run::{RunOptions, RunState};

/// What this run has written.
#[derive(Default)]
pub struct Logged {
    written: News,
}

impl Logged {
    /// The rest.
    pub fn news(&self, warnings: Vec<String>, options: &RunOptions, run: &RunState, view: &View) -> News {
        let waived = options.waived.names();
        let proof = run.hashes.as_ref().map(|(_, hashes)| Proof::of(hashes, view));
        let written = &self.written;
        News {
            waived: waived.filter(|name| !written.waived.contains(*name)).map(Into::into).collect(),
            warnings: warnings.into_iter().filter(|warning| !written.warnings.contains(warning)).collect(),
            proof: proof
                .filter(|proof| written.proof.as_ref().is_none_or(|it| it.revision != proof.revision)),
        }
    }

    pub fn add(&mut self, News { waived, warnings, proof }: News) {
        self.written.waived.extend(waived);
        self.written.warnings.extend(warnings);
        self.written.proof = proof.or(self.written.proof.take());
    }
}

pub fn entry(attempt: AttemptId, node: String, phase: Option<Phase>, news: News) -> Entry {
    let at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    Entry { format: FORMAT, attempt, at, node, phase, news }
}
