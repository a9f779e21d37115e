//! An abort that etcd could not record waits in the background, and is recorded as soon as etcd takes writes.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result};
use planner::handoff::model::AttemptId;
use planner::handoff::plan::start;
use planner::refusal::Refused;

use super::etcd_flags::EtcdFlags;
use crate::handoff::cluster::store;
use crate::handoff::engine::Run;
use crate::handoff::machine::state_file;
use crate::node::service::Service;
use crate::output::report::{Outcome, Report, UsageError};

const TRY_AGAIN_AFTER: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[arg(long)]
    attempt: u32,
    #[command(flatten)]
    etcd_flags: EtcdFlags,
}

fn may_succeed_later(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<Refused>() {
        Some(Refused(refusals)) => refusals.iter().all(start::abort_stays_pending),
        None => !error.is::<UsageError>(),
    }
}

/// Starts the service after `abort` has failed with `error`, if a retry may succeed. `attempt` is the one to
/// abort, if that is known without etcd.
pub async fn leave(
    error: &anyhow::Error,
    attempt: Option<AttemptId>,
    etcd_flags: &EtcdFlags,
    report: &Report,
) {
    if !may_succeed_later(error) {
        return;
    }
    let last_known =
        async { store::last_known_record(&mut etcd_flags.cluster(state_file::load()?.as_mut())?).await }
            .await;
    let Some(attempt) = start::pending_attempt(attempt, last_known.as_ref().ok().map(Option::as_ref)) else {
        return;
    };
    let start = async {
        let command = ["pending-abort".into(), format!("--attempt={}", attempt.0)].map(OsString::from);
        Service::Abort.start(&[command.into(), etcd_flags.arguments()?].concat()).await
    };
    report.advise(match start.await {
        Ok(()) => format!(
            "the abort stands: {} on this machine records it as soon as etcd can; then run this again to see it through",
            Service::Abort.unit_name()
        ),
        Err(error) => format!("nothing remembers this abort, so run it again once that is mended: {error:#}"),
    });
}

pub async fn run(Options { attempt, etcd_flags }: Options, report: &Report) -> Result<Outcome> {
    let Some(claim) = Service::Abort.claim().await else { return Ok(Outcome::NothingToDo) };
    let (attempt, mut state) = (AttemptId(attempt), state_file::load()?);
    let cluster = etcd_flags.cluster(state.as_mut()).context("cannot find etcd")?;
    let own = state.filter(|state| state.attempt == attempt).map(|state| state.claim());
    let (mut run, mut logged) = (Run::to_record_an_abort(report, cluster, attempt, own)?, String::new());
    while Service::Abort.is_installed() {
        let Err(error) = run.until_ended().await else { break };
        let problem = format!("{error:#}");
        if problem != logged {
            tracing::warn!("{problem}");
            logged = problem;
        }
        if !may_succeed_later(&error) {
            break;
        }
        run.try_again();
        tokio::time::sleep(TRY_AGAIN_AFTER).await;
    }
    Service::Abort.uninstall()?;
    drop(claim);
    Service::Abort.reload_systemd().await;
    Ok(Outcome::Done)
}
