//! How a call has ended on another host.

use anyhow::{Result, anyhow};
use planner::handoff::model::Setback;
use planner::refusal::{Refusal, Refused, UsageError};
use planner::text;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::wording::Wording;
use crate::host;
use crate::output::report::{ENVELOPE, Outcome, Report};

/// The JSON output of the run there. It has no `Debug`, since it may hold keys.
#[derive(Deserialize)]
pub struct Answer {
    status: u8,
    outcome: String,
    error: Option<String>,
    refusals: Vec<Setback>,
    advice: Vec<String>,
    /// What it would have printed for people.
    pub text: Vec<String>,
    #[serde(flatten)]
    pub fields: Map<String, Value>,
}

impl Answer {
    pub(super) fn reworded(mut self, host: &str, wording: &Wording) -> Self {
        let fixes = self.refusals.iter_mut().flat_map(|it| [&mut it.observed, &mut it.fix]);
        for words in self.text.iter_mut().chain(&mut self.advice).chain(&mut self.error).chain(fixes) {
            *words = wording.of(words);
        }
        if let Some(Value::String(next)) = self.fields.get_mut("nextStep") {
            *next = wording.of(next);
        }
        self.error = self.error.map(|error| format!("on {host}: {error}"));
        self
    }

    pub fn has_succeeded(&self) -> bool {
        self.status == 0
    }

    pub fn value<T: DeserializeOwned>(mut self, report: &Report) -> Result<T> {
        let value = self.fields.remove(host::VALUE).unwrap_or_default();
        self.outcome(report)?;
        clients::kube::read_secret(&value)
    }

    /// Ends this run as that one has ended.
    pub fn relay(mut self, report: &Report) -> Result<Outcome> {
        self.text.iter().for_each(|line| report.say(line));
        self.fields.retain(|field, _| !ENVELOPE.contains(&field.as_str()));
        self.fields.iter().for_each(|(field, value)| report.set(field, value));
        self.outcome(report)
    }

    pub fn outcome(self, report: &Report) -> Result<Outcome> {
        self.advice.into_iter().for_each(|advice| report.advise(advice));
        // The name may be of any family of refusals.
        let refusal = |Setback { name, observed, fix }| Refusal { name: name.leak(), observed, fix };
        let refusals = Vec::from_iter(self.refusals.into_iter().map(refusal));
        if self.status == 1 && !refusals.is_empty() {
            report.membership_may_change();
        }
        Refused::unless_empty(refusals)?;
        match self.error.map(|error| text::printable(&error)) {
            Some(error) if self.status == 2 => Err(UsageError(error).into()),
            Some(error) => Err(anyhow!(error)),
            None => Ok(self.outcome.parse().unwrap_or(Outcome::Done)),
        }
    }
}
