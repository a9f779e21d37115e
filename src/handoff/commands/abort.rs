//! `abort`: back to the legacy cluster, from the first machine or from a legacy node.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{Reach, TemporaryCertificate, Waivers, advise_on_membership};
use crate::etcd::{Member, View};
use crate::handoff::engine;
use crate::handoff::engine::Run;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::state::State;
use crate::handoff::plan::{Ending, Goal, Step};
use crate::kubeadm::{block, init_config};
use crate::node::lock;
use crate::node::lock::Lock;
use crate::report::{Outcome, Report};
use crate::text;

/// The guardian holds the lock for moments, and a `postkubeadm` that waits holds it for minutes.
const BRIEF_LOCK: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub waivers: Waivers,
    /// Print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub reach: Reach,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let Some(state) = State::load()? else { return from_elsewhere(&options, report).await };
    if state.intent == Intent::Aborted {
        tracing::info!("nothing to do: this machine's handoff has been aborted already");
        return Ok(Outcome::NothingToDo);
    }
    let _lock = match options.dry_run {
        true => None,
        false => Some(take_over(&state, report).await?),
    };
    let mut state = State::load()?.unwrap_or(state);
    if state.intent == Intent::Completed {
        let fix = "there is nothing to abort; the manual's recovery page shows how to restore a snapshot";
        return Err(Check::TooLateToAbort.refuse("the handoff to this machine is complete", fix).into());
    }
    options.reach.amend(&mut state)?;
    let certificate = (!options.dry_run).then(|| TemporaryCertificate);
    let cluster = engine::cluster_of(&state, certificate.as_ref().and_then(TemporaryCertificate::directory))?;
    let mut run = Run::new(report, Goal::Abort, cluster, Some(state))?;
    let outcome =
        go_back(&mut run, &options, report).await.inspect_err(|_| advise_on_membership(&run, report))?;
    if !options.dry_run {
        report.say(
            "Aborted: the legacy cluster is as it was found. Delete this machine, or run prekubeadm again.",
        );
    }
    Ok(outcome)
}

/// Takes the lock. A run that keeps it is told through the record, and goes back by itself.
async fn take_over(state: &State, report: &Report) -> Result<Lock> {
    if let Ok(lock) = Lock::take(lock::RUN, BRIEF_LOCK).await {
        return Ok(lock);
    }
    let mut outsider = Run::new(report, Goal::Abort, engine::cluster_of(state, None)?, None)?;
    while outsider.forecast().await?.0.first() == Some(&Step::Enter(Phase::Aborting))
        && outsider.record().is_some_and(|record| record.attempt == state.attempt)
        && matches!(outsider.turn().await?, engine::Turn::Acted)
    {}
    Lock::take(lock::RUN, lock::PATIENCE).await
}

async fn from_elsewhere(options: &Options, report: &Report) -> Result<Outcome> {
    if options.reach.endpoints.is_empty()
        && init_config::locate(None).is_ok_and(|config| block::is_set(&config))
    {
        tracing::info!("nothing to do: prekubeadm stopped on this machine before it changed the cluster");
        return Ok(Outcome::NothingToDo);
    }
    let (mut cluster, _) = options.reach.find()?;
    // Dead endpoints are an error of their own, and no reason to wait for a quorum.
    cluster.view().await?;
    let mut run = Run::new(report, Goal::Abort, cluster, None)?;
    run.forecast().await?;
    let machine = run.record().map(|record| record.new_node.name.clone());
    if machine.is_none() && run.view().is_some() {
        tracing::info!("nothing to do: no handoff is in progress");
        return Ok(Outcome::NothingToDo);
    }
    let gone =
        run.record().zip(run.view()).map(|(record, view)| missing_members(record, view)).unwrap_or_default();
    let outcome = go_back(&mut run, options, report).await?;
    if !options.dry_run {
        let machine = machine.unwrap_or("the new machine".into());
        report.say(match gone.is_empty() {
            true => format!("Aborted: the legacy cluster is as it was found, and {machine} can be deleted."),
            false => format!(
                "Aborted, and {machine} can be deleted. etcd is without {}: reset each, and join it again.",
                text::list(gone)
            ),
        });
    }
    Ok(outcome)
}

/// By address, since a restore gives a member a new ID.
fn missing_members(record: &Record, view: &View) -> Vec<String> {
    let is_back = |member: &Member| {
        view.members.iter().any(|now| now.member.peer_urls.iter().any(|url| member.peer_urls.contains(url)))
    };
    record.legacy.members.iter().filter(|member| !is_back(member)).map(|member| member.name.clone()).collect()
}

async fn go_back(run: &mut Run<'_>, options: &Options, report: &Report) -> Result<Outcome> {
    run.policy.waived.extend(&options.waivers.checks);
    if options.dry_run {
        return run.rehearse().await.map(|()| Outcome::Done);
    }
    if run.until_ended().await? != Ending::Aborted {
        bail!("the handoff completed before it could be aborted");
    }
    if run.policy.waived.contains(&Check::LegacyApiServer) {
        report.warn("unless a legacy API server answered, the ConfigMaps that kubeadm init overwrote are not restored");
    }
    Ok(Outcome::Done)
}
