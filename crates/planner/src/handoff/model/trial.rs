//! What a trial of the new API server showed.

use std::fmt;

/// Only what the new API server failed at.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trial {
    /// Why it would not admit the handoff's result.
    pub result_rejected: Option<String>,
    pub failures: Vec<Failure>,
}

impl Trial {
    /// Of all these machines. Among several, each failure names its own.
    pub fn of_all(mut trials: Vec<(&str, Self)>) -> Self {
        let mut all = Self::default();
        match &mut trials[..] {
            [(_, only)] => all = std::mem::take(only),
            _ => trials.into_iter().for_each(|(machine, trial)| all.absorb(machine, trial)),
        }
        all
    }

    fn absorb(&mut self, machine: &str, other: Self) {
        let rejected = other.result_rejected.map(|cause| format!("on {machine}: {cause}"));
        self.result_rejected = self.result_rejected.take().or(rejected);
        let named =
            |failure: Failure| Failure { task: format!("{} from {machine}", failure.task), ..failure };
        self.failures.extend(other.failures.into_iter().map(named));
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// Completes "the new API server cannot ...".
    pub task: String,
    pub cause: String,
    /// It is a webhook with `failurePolicy: Ignore`, so requests succeed without it.
    pub is_optional: bool,
    pub legacy: LegacyOutcome,
}

/// How a legacy API server did at the same task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LegacyOutcome {
    Succeeds,
    Fails,
    Unknown,
}

impl LegacyOutcome {
    pub fn of<T, E>(answer: &Result<T, E>) -> Self {
        if answer.is_ok() { Self::Succeeds } else { Self::Fails }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let legacy = match self.legacy {
            LegacyOutcome::Succeeds => "a legacy API server can",
            LegacyOutcome::Fails => "neither can a legacy API server",
            LegacyOutcome::Unknown => "not compared with a legacy API server",
        };
        write!(f, "it cannot {} ({legacy}): {}", self.task, self.cause)
    }
}
