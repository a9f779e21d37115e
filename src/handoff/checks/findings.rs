//! What the checks have found.

use std::collections::BTreeSet;

use planner::refusal::{Reason, Refusal, Refused};

use crate::output::report::{self, Report};

#[derive(Debug, Default)]
pub struct Findings {
    pub refusals: Vec<Refusal>,
    /// Each warning with the name of its check.
    pub warnings: Vec<(&'static str, String)>,
    /// The checks that have run. Only those can have passed.
    pub judged: BTreeSet<&'static str>,
    /// The checks that `--skip-check` has turned into a warning.
    pub skipped: BTreeSet<&'static str>,
    /// The revision at which the members' data was found equal.
    pub verified_revision: Option<i64>,
}

impl Findings {
    /// Records that these checks have run.
    pub fn judges<R: Reason>(&mut self, checks: impl IntoIterator<Item = R>) {
        self.judged.extend(checks.into_iter().map(Into::into));
    }

    pub fn refuse(&mut self, check: impl Reason, observed: impl Into<String>, fix: impl Into<String>) {
        self.refusals.push(Refusal::new(check, observed, fix));
    }

    pub fn add(&mut self, refusal: Option<Refusal>) {
        self.refusals.extend(refusal);
    }

    pub fn warn(&mut self, check: impl Reason, warning: impl Into<String>) {
        self.warnings.push((check.into(), warning.into()));
    }

    pub fn absorb(&mut self, other: Self) {
        self.refusals.extend(other.refusals);
        self.warnings.extend(other.warnings);
        self.judged.extend(other.judged);
        self.verified_revision = self.verified_revision.or(other.verified_revision);
    }

    pub fn waive(&mut self, waived: &[&'static str]) {
        for refusal in self.refusals.extract_if(.., |refusal| waived.contains(&refusal.name())) {
            self.skipped.insert(refusal.name());
            self.warnings.push((refusal.name(), report::skipping(&refusal)));
        }
    }

    /// Logs the warnings, and fails with every refusal.
    pub fn conclude(self, report: &Report) -> Result<(), Refused> {
        self.verified_revision.into_iter().for_each(|revision| report.set("verifiedRevision", revision));
        self.warnings.into_iter().for_each(|(_, warning)| report.warn(warning));
        Refused::unless_empty(self.refusals)
    }
}
