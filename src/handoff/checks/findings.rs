//! What the checks have found.

use crate::handoff::model::reason::Check;
use crate::refusal::{Refusal, Refused};
use crate::report::Report;

#[derive(Debug, Default)]
pub struct Findings {
    pub(super) refusals: Vec<Refusal>,
    pub(super) warnings: Vec<String>,
}

impl Findings {
    pub(super) fn refuse(&mut self, check: Check, observed: impl Into<String>, fix: impl Into<String>) {
        self.refusals.push(check.refuse(observed, fix));
    }

    pub fn add(&mut self, refusal: Option<Refusal>) {
        self.refusals.extend(refusal);
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.refusals.extend(other.refusals);
        self.warnings.extend(other.warnings);
    }

    /// Logs the warnings, and fails with every refusal that is not waived.
    pub fn conclude(self, waived: &[Check], report: &Report) -> Result<(), Refused> {
        self.warnings.into_iter().for_each(|warning| report.warn(warning));
        Refused::unless_waived(self.refusals, waived, report)
    }
}
