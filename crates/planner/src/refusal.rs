//! Refusals: the reasons for which a command declines to go on.

use std::fmt;

use serde::Serialize;

/// A family of refusal names: an enum that derives `IntoStaticStr` in kebab case.
/// The names are stable, since programs match on them.
pub trait Reason: Copy + Into<&'static str> {}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Refusal {
    pub name: &'static str,
    /// What was found, with its values.
    pub observed: String,
    /// What the operator should do about it.
    pub fix: String,
}

impl Refusal {
    pub fn new(reason: impl Reason, observed: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name: reason.into(), observed: observed.into(), fix: fix.into() }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub fn is(&self, reason: impl Reason) -> bool {
        self.name == reason.into()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused ({}): {}\n  fix: {}", self.name, self.observed, self.fix)
    }
}

/// The error that ends a command with exit status 3.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refused(pub Vec<Refusal>);

impl Refused {
    /// Fails with all of `refusals` together, if there are any.
    pub fn unless_empty(refusals: Vec<Refusal>) -> Result<(), Self> {
        if refusals.is_empty() { Ok(()) } else { Err(Self(refusals)) }
    }

    /// Whether `error` is a refusal, for no other reason than this.
    pub fn is_only(error: &anyhow::Error, reason: impl Reason) -> bool {
        error.downcast_ref::<Self>().is_some_and(|all| all.0.iter().all(|it| it.is(reason)))
    }

    /// Every value; or the first error that is no refusal; or else all refusals together.
    pub fn all_or<T>(outcomes: impl IntoIterator<Item = anyhow::Result<T>>) -> anyhow::Result<Vec<T>> {
        let (mut values, mut refusals) = (Vec::new(), Vec::new());
        for outcome in outcomes {
            match outcome {
                Ok(value) => values.push(value),
                Err(error) => refusals.extend(error.downcast::<Self>()?.0),
            }
        }
        refusals.dedup();
        Self::unless_empty(refusals)?;
        Ok(values)
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::text::joined(&self.0, "\n"))
    }
}

impl std::error::Error for Refused {}

impl From<Refusal> for anyhow::Error {
    fn from(refusal: Refusal) -> Self {
        Refused(vec![refusal]).into()
    }
}

/// A mistake on the command line that the argument parser cannot see. Exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);
