//! What a run tells its caller: text or one JSON object on standard output, and the exit status.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::{Map, Value, json};

pub use planner::refusal::UsageError;
use planner::refusal::{Reason, Refusal, Refused};

/// The version of the JSON output. Fields may be added within one version.
pub const FORMAT: u32 = 1;
/// The fields that every command's JSON has.
pub const ENVELOPE: [&str; 10] =
    ["format", "command", "outcome", "seconds", "error", "refusals", "warnings", "advice", "steps", "waits"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Text,
    Json,
    /// For the workstation, which prints it: the JSON, with the text and the exit status in it.
    Relayed,
}

/// How a successful command ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    Done,
    NothingToDo,
    Holding,
}

/// What a run is for, which decides whether it can succeed without its output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Change,
    Print,
    /// The report only gathers fields and warnings for another report, and prints nothing.
    Gather,
}

#[derive(Debug)]
pub struct Report {
    command: String,
    output: Output,
    purpose: Purpose,
    started: Instant,
    gathered: Mutex<Gathered>,
}

#[derive(Debug, Default)]
struct Gathered {
    warnings: Vec<String>,
    steps: Vec<Value>,
    waits: BTreeMap<&'static str, Duration>,
    fields: Map<String, Value>,
    advice: Vec<String>,
    text: Vec<String>,
    membership_changed: bool,
    exits_with_zero: bool,
    output_error: Option<io::Error>,
    /// The exit status and the output of the same command on another machine.
    relayed: Option<(u8, String)>,
}

impl Report {
    pub fn new(command: impl Into<String>, output: Output) -> Self {
        Self {
            command: command.into(),
            output,
            purpose: Purpose::Change,
            started: Instant::now(),
            gathered: Mutex::default(),
        }
    }

    pub(crate) fn with_purpose(self, purpose: Purpose) -> Self {
        Self { purpose, ..self }
    }

    pub(crate) fn gathering() -> Self {
        Self::new("", Output::Json).with_purpose(Purpose::Gather)
    }

    /// The fields that were set, and `warnings`.
    pub(crate) fn into_fields(self) -> Map<String, Value> {
        self.set("warnings", self.warnings());
        std::mem::take(&mut self.gathered().fields)
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.gathered().warnings.clone()
    }

    /// Makes this run end as the command on another machine did.
    pub(crate) fn relay(&self, status: u8, output: String) {
        self.gathered().relayed = Some((status, output));
    }

    pub fn output(&self) -> Output {
        self.output
    }

    /// Prints a result for people. JSON output carries results through [`Self::set`] instead.
    pub fn say(&self, text: impl Display) {
        match self.output {
            Output::Text => super::screen::above(|| self.print_line(text)),
            Output::Relayed => self.gathered().text.push(text.to_string()),
            Output::Json => {}
        }
    }

    /// A failed write must not stop a handoff half-way, as `println!` would. It counts at the end.
    fn print_line(&self, text: impl Display) {
        self.printed(writeln!(io::stdout(), "{text}"));
    }

    /// Records a failed write to standard output. A closed pipe is no failure, since a reader such as `head` chose
    /// it.
    pub(crate) fn printed(&self, written: io::Result<()>) {
        if let Err(error) = written.and_then(|()| io::stdout().flush())
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            self.gathered().output_error.get_or_insert(error);
        }
    }

    /// Sets a top-level field of the JSON output.
    pub fn set(&self, field: &str, value: impl Serialize) {
        let value = serde_json::to_value(value).unwrap_or_else(|error| error.to_string().into());
        self.gathered().fields.insert(field.into(), value);
    }

    /// Adds to a top-level list of the JSON output.
    pub fn append(&self, field: &str, item: impl Serialize) {
        if let Value::Array(list) = self.gathered().fields.entry(field).or_insert(json!([])) {
            list.push(json!(item));
        }
    }

    /// Logs a warning, once however often it is raised.
    pub fn warn(&self, warning: impl Into<String>) {
        let warning = warning.into();
        let mut gathered = self.gathered();
        if !gathered.warnings.contains(&warning) {
            if self.purpose != Purpose::Gather {
                tracing::warn!("{warning}");
            }
            gathered.warnings.push(warning);
        }
    }

    /// Adds a line to follow the error, should there be one, such as the state in which the run left things.
    pub fn advise(&self, advice: impl Into<String>) {
        self.gathered().advice.push(advice.into());
    }

    pub fn step_took(&self, step: &str, time: Duration) {
        self.gathered().steps.push(json!({"step": step, "seconds": seconds(time)}));
    }

    pub async fn timed<T>(&self, step: &str, work: impl Future<Output = T>) -> T {
        let started = Instant::now();
        let result = work.await;
        self.step_took(step, started.elapsed());
        result
    }

    pub fn waited(&self, kind: &'static str, time: Duration) {
        *self.gathered().waits.entry(kind).or_default() += time;
    }

    /// Call this before sending a membership change: from then on a refusal exits with 1, not 3.
    pub fn membership_may_change(&self) {
        self.gathered().membership_changed = true;
    }

    /// A refusal or an error is still printed, but does not show in the exit status.
    pub(crate) fn exit_with_zero(&self) {
        self.gathered().exits_with_zero = true;
    }

    /// Prints the end of the run and gives its exit status.
    pub fn finish(&self, result: anyhow::Result<Outcome>) -> ExitCode {
        let mut gathered = std::mem::take(&mut *self.gathered());
        let error = result.as_ref().err();
        let refusals: &[Refusal] = error.and_then(|e| e.downcast_ref::<Refused>()).map_or(&[], |all| &all.0);
        let (outcome, mut status) = match &result {
            Ok(outcome) => (outcome.into(), 0),
            Err(error) if error.is::<UsageError>() => ("failed", 2),
            Err(_) if !refusals.is_empty() && !gathered.membership_changed => ("refused", 3),
            Err(_) => ("failed", 1),
        };
        if gathered.exits_with_zero {
            status = 0;
        }

        let message =
            error.filter(|_| refusals.is_empty()).map(|error| planner::text::causes(error.as_ref()));
        gathered.advice.retain(|_| error.is_some());
        if self.output == Output::Relayed {
            gathered.fields.extend([("status".into(), json!(status)), ("text".into(), json!(gathered.text))]);
        } else {
            refusals.iter().for_each(|refusal| tracing::error!(refusal = refusal.name(), "{refusal}"));
            message.iter().for_each(|message| tracing::error!("error: {message}"));
            gathered.advice.iter().for_each(|advice| tracing::info!("{advice}"));
        }

        if let Some((theirs, output)) = &gathered.relayed {
            status = *theirs;
            self.printed(io::stdout().write_all(output.as_bytes()));
        } else if self.output != Output::Text {
            let waits: BTreeMap<_, _> =
                gathered.waits.iter().map(|(kind, time)| (kind, seconds(*time))).collect();
            let mut object = json!({
                "format": FORMAT,
                "command": self.command,
                "outcome": outcome,
                "seconds": seconds(self.started.elapsed()),
                "error": message,
                "refusals": refusals,
                "warnings": gathered.warnings,
                "advice": gathered.advice,
                "steps": gathered.steps,
                "waits": waits,
            });
            if let Some(fields) = object.as_object_mut() {
                fields.append(&mut gathered.fields);
            }
            self.print_line(format_args!("{object:#}"));
        }

        match (gathered.output_error.or_else(|| self.gathered().output_error.take()), self.purpose) {
            (None, _) => {}
            (Some(error), Purpose::Change | Purpose::Gather) => {
                tracing::warn!("cannot write to standard output: {error}")
            }
            (Some(error), Purpose::Print) => {
                tracing::error!(
                    "error: cannot write to standard output, so the output is incomplete: {error}"
                );
                return ExitCode::FAILURE;
            }
        }
        ExitCode::from(status)
    }

    /// Fails with `refusals`, but for those that `--skip-check` names, which become warnings.
    pub fn refuse_unless_waived(
        &self,
        refusals: Vec<Refusal>,
        waived: &[impl Reason],
    ) -> Result<(), Refused> {
        let (skipped, remaining): (Vec<_>, _) =
            refusals.into_iter().partition(|refusal| waived.iter().any(|reason| refusal.is(*reason)));
        for refusal in skipped {
            self.warn(skipping(&refusal));
        }
        Refused::unless_empty(remaining)
    }

    fn gathered(&self) -> MutexGuard<'_, Gathered> {
        self.gathered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The warning that stands for a refusal which `--skip-check` has waived.
pub fn skipping(refusal: &Refusal) -> String {
    format!("skipping the check {}: {}", refusal.name, refusal.observed)
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, strum::IntoStaticStr)]
    enum Example {
        Any,
    }
    impl Reason for Example {}

    #[test]
    fn status_3_promises_an_unchanged_membership() {
        let refused =
            || Err(anyhow::Error::from(Refusal::new(Example::Any, "seen", "mend")).context("while testing"));
        assert_eq!(Report::new("x", Output::Text).finish(refused()), ExitCode::from(3));

        let report = Report::new("x", Output::Text);
        report.membership_may_change();
        assert_eq!(report.finish(refused()), ExitCode::from(1));
    }
}
