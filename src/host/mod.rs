//! What the workstation asks of this program on a host, over `ssh`.
//!
//! The call is the JSON on standard input, so no shell reads it and no process list shows it. The answer is the usual
//! JSON output. A call goes on to its end if the connection is lost, and each is safe to repeat.

pub mod identity;
pub mod survey;

use anyhow::{Context, Result, ensure};
use futures::future::LocalBoxFuture;
use serde::{Deserialize, Serialize};

use self::identity::Identity;
use crate::capi::secrets;
use crate::handoff::commands::flags::SkipChecks;
use crate::handoff::commands::{EtcdFlags, abort};
use crate::migrate::{boot, new_hosts, plan, preparation};
use crate::output::report::{Outcome, Report};
use crate::{decommission, endpoint};

/// The only argument of a run that answers a call.
pub const ARGUMENT: &str = "answer-over-ssh";
/// The field of the JSON output with what a call returns.
pub const VALUE: &str = "value";
/// Raise this whenever a call or what it returns changes. A host with another number gets this program's copy.
const PROTOCOL: u32 = 1;

/// It has no `Debug`, since it may hold keys.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// A command line, without the program.
    Command(Vec<String>),
    Identify,
    Install,
    Survey,
    EtcdCaKey,
    Preparation,
    CorrectTheKubeletsCa,
    Check(SkipChecks),
    Plan(plan::Request),
    Reopen,
    /// With the fingerprint of the cluster's CA, as is `Reset`.
    RequireUnused(String),
    Inspect(boot::Demands),
    Boot(new_hosts::NewHosts),
    Reset(String),
    ReadNewHosts,
    WriteNewHosts(Option<new_hosts::NewHosts>),
    Endpoint(endpoint::Part, endpoint::Change),
    LegacyNodes(decommission::nodes::Task),
    Decommission(decommission::host::Task),
}

#[derive(Serialize, Deserialize)]
struct Envelope<C> {
    protocol: u32,
    version: String,
    is_verbose: bool,
    call: C,
}

impl Call {
    pub fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> Self {
        Self::Command(words.into_iter().map(Into::into).collect())
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let (version, is_verbose) =
            (env!("CARGO_PKG_VERSION").into(), tracing::enabled!(tracing::Level::DEBUG));
        Ok(serde_json::to_vec(&Envelope { protocol: PROTOCOL, version, is_verbose, call: self })?)
    }

    /// Also returns whether the caller is verbose.
    pub fn from_standard_input() -> Result<(Self, bool)> {
        // serde's error could quote a key.
        let envelope: Option<Envelope<Self>> = serde_json::from_reader(std::io::stdin().lock()).ok();
        let Envelope { protocol, version, is_verbose, call } = envelope.context("the call is not whole")?;
        ensure!(
            protocol == PROTOCOL && version == env!("CARGO_PKG_VERSION"),
            "it is of another release than the workstation's"
        );
        Ok((call, is_verbose))
    }

    /// Each future is boxed, since together they would overflow the stack of a debug build.
    pub fn run(self, report: &Report) -> LocalBoxFuture<'_, Result<Outcome>> {
        macro_rules! answer {
            ($value:expr) => {
                Box::pin(async move {
                    report.set(VALUE, $value?);
                    Ok(Outcome::Done)
                })
            };
        }
        match self {
            Self::Command(words) => Box::pin(crate::cli::run_relayed(words, report)),
            Self::Identify => answer!(Identity::of_this_host()),
            Self::Install => answer!(identity::install()),
            Self::Survey => answer!(survey::Survey::read().await),
            Self::EtcdCaKey => answer!(secrets::etcd_ca_key_on_this_host().await),
            Self::Preparation => answer!(preparation::Needs::read().await),
            Self::CorrectTheKubeletsCa => answer!(preparation::correct_the_kubelets_ca().await),
            Self::Check(waived) => answer!(plan::check_the_cluster(waived, report).await),
            Self::Plan(request) => answer!(plan::make(request, report).await),
            Self::Reopen => answer!(abort::reopen(&EtcdFlags::default()).await),
            Self::RequireUnused(ca) => answer!(boot::require_unused(&ca)),
            Self::Inspect(demands) => answer!(boot::inspect(&demands).await),
            Self::Boot(hosts) => answer!(boot::run(hosts, report).await),
            Self::Reset(ca) => answer!(boot::reset(&ca, report).await),
            Self::ReadNewHosts => answer!(new_hosts::load()),
            Self::WriteNewHosts(hosts) => answer!(new_hosts::save(hosts.as_ref())),
            Self::Endpoint(part, change) => answer!(part.run(&change).await),
            Self::LegacyNodes(task) => answer!(task.run_on_this_node().await),
            Self::Decommission(task) => answer!(task.run(report).await),
        }
    }
}
