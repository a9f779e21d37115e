//! What a run has yet to add to the attempt's log.

use std::time::SystemTime;

use clients::etcd::View;
use planner::handoff::model::history::{Additions, Entry, Proof};
use planner::handoff::model::{AttemptId, Phase, RunOptions, RunState};
use planner::stored_format::Stored;

/// What this run has written to the log, so that it writes nothing twice.
#[derive(Default)]
pub struct WrittenLog {
    written: Additions,
}

impl WrittenLog {
    /// The waivers, warnings and proof that are not in the log yet.
    pub fn additions(
        &self,
        warnings: Vec<String>,
        options: &RunOptions,
        run: &RunState,
        view: &View,
    ) -> Additions {
        let waived = options.waived.names();
        let proof = run.hashes.as_ref().map(|(_, hashes)| Proof::of(hashes, view));
        let written = &self.written;
        Additions {
            waived: waived.filter(|name| !written.waived.contains(*name)).map(Into::into).collect(),
            warnings: warnings.into_iter().filter(|warning| !written.warnings.contains(warning)).collect(),
            proof: proof
                .filter(|proof| written.proof.as_ref().is_none_or(|it| it.revision != proof.revision)),
        }
    }

    pub fn add(&mut self, Additions { waived, warnings, proof }: Additions) {
        self.written.waived.extend(waived);
        self.written.warnings.extend(warnings);
        self.written.proof = proof.or(self.written.proof.take());
    }
}

pub fn entry(attempt: AttemptId, node: String, phase: Option<Phase>, additions: Additions) -> Entry {
    let at = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    Entry { format: Entry::FORMAT, attempt, at, node, phase, additions }
}
