//! A request that a command be run on a machine, and the answer: one ConfigMap in `kube-system`.

use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{AttemptId, FinishFlags, Subject};

/// How every such ConfigMap's name begins.
pub const NAME_START: &str = "etcd-handoff-request-";
pub const LABEL: &str = "etcd-handoff/request";
/// After this nobody may pick a request up, since whoever sent it has given up or died.
pub const LIFETIME: Duration = Duration::from_secs(120);
/// How often a machine shows that it is still at work.
pub const BEAT_EVERY: Duration = Duration::from_secs(5);
const MOST_LOG_BYTES: usize = 200_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub format: u32,
    #[serde(flatten)]
    pub command: RequestedCommand,
    pub as_json: bool,
    pub verbose: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(tag = "command", rename_all = "kebab-case", rename_all_fields = "camelCase")]
#[strum(serialize_all = "kebab-case")]
pub enum RequestedCommand {
    Status {
        brief: bool,
    },
    Finish {
        attempt: AttemptId,
        timeout_seconds: Option<u64>,
        #[serde(rename = "wishes")]
        flags: FinishFlags,
        dry_run: bool,
    },
    Switch {
        attempt: AttemptId,
        undo: bool,
        timeout_seconds: Option<u64>,
        flags: FinishFlags,
        dry_run: bool,
    },
    Abort {
        attempt: AttemptId,
        machine: Option<String>,
        #[serde(rename = "wishes")]
        flags: FinishFlags,
        dry_run: bool,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub format: u32,
    /// The machine that has picked the request up.
    pub node: String,
    /// It grows with each write.
    pub beat: u64,
    /// The latest lines of standard error.
    pub log: Vec<String>,
    pub lines_dropped: usize,
    pub end: Option<End>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub status: u8,
    pub output: String,
}

/// `None` if the API server's clock is ahead of `now`.
pub fn age(config_map: &Value, now: SystemTime) -> Option<Duration> {
    now.duration_since(humantime::parse_rfc3339(config_map["metadata"]["creationTimestamp"].as_str()?).ok()?)
        .ok()
}

impl Request {
    /// The command line, without the program.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = self.command.arguments();
        words.extend(self.command.attempt().map(|attempt| format!("--attempt={}", attempt.0)));
        words.extend(self.as_json.then(|| "--output=json".into()));
        words.extend(self.verbose.then(|| "--verbose".into()));
        words
    }
}

impl RequestedCommand {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    pub fn attempt(&self) -> Option<AttemptId> {
        match self {
            Self::Status { .. } => None,
            Self::Finish { attempt, .. } | Self::Switch { attempt, .. } | Self::Abort { attempt, .. } => {
                Some(*attempt)
            }
        }
    }

    /// A legacy control plane can take any command but those that go on.
    pub fn needs_a_new_machine(&self) -> bool {
        matches!(self, Self::Finish { .. } | Self::Switch { undo: false, .. })
    }

    /// As an operator would type it on a node. Each value is joined to its flag, so that it cannot become one.
    pub fn arguments(&self) -> Vec<String> {
        let mut words = vec![self.name().to_owned()];
        let (flags, dry_run) = match self {
            Self::Status { brief } => {
                return words.into_iter().chain(brief.then(|| "--brief".into())).collect();
            }
            Self::Finish { timeout_seconds, flags, dry_run, .. }
            | Self::Switch { timeout_seconds, flags, dry_run, .. } => {
                words.extend(matches!(self, Self::Switch { undo: true, .. }).then(|| "--undo".into()));
                words.extend(timeout_seconds.map(|it| format!("--timeout={it}s")));
                let kind = flags.endpoint_kind.and_then(|kind| kind.to_possible_value());
                words.extend(kind.map(|kind| format!("--endpoint-kind={}", kind.get_name())));
                words.extend(flags.endpoint_timeout_seconds.map(|it| format!("--endpoint-timeout={it}s")));
                words.extend(
                    flags.snapshot_directory.iter().map(|it| format!("--snapshot-dir={}", it.display())),
                );
                (flags, dry_run)
            }
            Self::Abort { machine, flags, dry_run, .. } => {
                words.extend(machine.iter().map(|name| format!("--machine={name}")));
                (flags, dry_run)
            }
        };
        words.extend(flags.waived.names().map(|name| format!("--skip-check={name}")));
        words.extend(flags.take_as_legacy.iter().map(|id| format!("--take-as-legacy={id}")));
        words.extend(flags.skipped.iter().filter_map(|subject| match subject {
            Subject::Node(name) => Some(format!("--skip-node={name}")),
            Subject::Lease(path) => Some(format!("--skip-lease={path}")),
            _ => None,
        }));
        words.extend(flags.no_drain_or_pause.then(|| "--no-drain-or-pause".into()));
        words.extend(dry_run.then(|| "--dry-run".into()));
        words
    }
}

impl Answer {
    pub fn add_line(&mut self, line: String) {
        self.log.push(line);
        while self.log.iter().map(String::len).sum::<usize>() > MOST_LOG_BYTES {
            self.log.remove(0);
            self.lines_dropped += 1;
        }
    }

    /// The lines after the first `seen`, as far as they are kept.
    pub fn lines_after(&self, seen: usize) -> &[String] {
        self.log.get(seen.saturating_sub(self.lines_dropped)..).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_loses_its_oldest_lines_and_no_reader_sees_one_twice() {
        let mut answer = Answer::default();
        (0..30).for_each(|number| answer.add_line(format!("{number:>10000}")));
        assert_eq!((answer.lines_dropped, answer.log.len()), (10, 20));
        for (seen, next) in [(0, Some("10")), (12, Some("12")), (30, None)] {
            assert_eq!(answer.lines_after(seen).first().map(|line| line.trim()), next);
        }
    }
}
