//! The flags that several commands share.

use clap::Args;
use clients::etcd::MemberId;
use planner::handoff::model::{Check, FinishFlags, Subject, Waivers};
use planner::text;
use strum::VariantArray;

#[derive(Debug, Clone, Default, Args)]
pub struct ApiServerFlags {
    /// Never bind an API server's socket to loopback, and never pause its process. Some requests then fail
    #[arg(long, help_heading = "API server")]
    pub no_drain_or_pause: bool,
}

#[derive(Debug, Clone, Default, Args, serde::Serialize, serde::Deserialize)]
pub struct SkipChecks {
    /// Go on although this check refuses; may be repeated
    #[arg(long = "skip-check", value_name = "NAME", value_delimiter = ',', value_parser = waivable)]
    checks: Vec<Check>,
}

impl SkipChecks {
    pub fn waivers(&self) -> Waivers {
        Waivers(self.checks.iter().copied().collect())
    }
}

fn waivable(name: &str) -> Result<Check, String> {
    match name.parse::<Check>() {
        Ok(check) if check.is_waivable() => Ok(check),
        Ok(_) => Err("this check cannot be skipped".into()),
        Err(_) => {
            Err(format!("use one of {}", text::list(Check::VARIANTS.iter().filter(|it| it.is_waivable()))))
        }
    }
}

/// The flags with which `switch`, `finish` and `abort` override a refusal.
#[derive(Debug, Clone, Default, Args)]
pub struct Overrides {
    /// Count this voter, which was added by hand since the handoff began, as a legacy member; may be repeated
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = member_id)]
    take_as_legacy: Vec<MemberId>,
    #[command(flatten)]
    skip: SkipChecks,
    /// Leave this Node out of the vital signs; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = node)]
    skip_node: Vec<Subject>,
    /// Leave this Lease out of the vital signs; may be repeated
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', value_parser = lease)]
    skip_lease: Vec<Subject>,
}

impl Overrides {
    pub fn with(&self, api_server: &ApiServerFlags) -> FinishFlags {
        FinishFlags {
            waived: self.skip.waivers(),
            no_drain_or_pause: api_server.no_drain_or_pause,
            take_as_legacy: self.take_as_legacy.iter().copied().collect(),
            skipped: self.skip_node.iter().chain(&self.skip_lease).cloned().collect(),
            ..FinishFlags::default()
        }
    }
}

fn is_a_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(|character: char| character == '/' || character.is_whitespace())
}

fn node(text: &str) -> Result<Subject, &'static str> {
    is_a_name(text)
        .then(|| Subject::Node(text.into()))
        .ok_or("write the Node's name alone, as the refusal shows it")
}

fn lease(text: &str) -> Result<Subject, &'static str> {
    let parts = text.split_once('/').filter(|(namespace, name)| is_a_name(namespace) && is_a_name(name));
    parts.map(|_| Subject::Lease(text.into())).ok_or("write NAMESPACE/NAME, as the refusal shows it")
}

fn member_id(text: &str) -> Result<MemberId, &'static str> {
    text.parse().map_err(|_| "write the member's hexadecimal ID, as `etcd-handoff status` shows it")
}
