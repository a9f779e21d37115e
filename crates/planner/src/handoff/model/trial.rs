//! What a trial of the new API server showed.

/// Only what the new API server failed at.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trial {
    /// Why it would not admit the handoff's result.
    pub result_rejected: Option<String>,
    /// Each with its machine, among several.
    pub failures: Vec<(Option<String>, Failure)>,
}

impl Trial {
    pub fn new(result_rejected: Option<String>, failures: Vec<Failure>) -> Self {
        Self { result_rejected, failures: failures.into_iter().map(|failure| (None, failure)).collect() }
    }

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
        self.failures.extend(other.failures.into_iter().map(|(_, failure)| (Some(machine.into()), failure)));
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    /// Completes "the new API server cannot ...". It is the same in every trial, since a switch records it.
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

impl Failure {
    pub fn describe(&self, machine: Option<&str>) -> String {
        let legacy = match self.legacy {
            LegacyOutcome::Succeeds => "a legacy API server can",
            LegacyOutcome::Fails => "neither can a legacy API server",
            LegacyOutcome::Unknown => "not compared with a legacy API server",
        };
        let from = machine.map(|machine| format!(" from {machine}")).unwrap_or_default();
        format!("it cannot {}{from} ({legacy}): {}", self.task, self.cause)
    }
}
