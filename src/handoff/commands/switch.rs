//! `switch` and `switch --undo`: only the new side serves, or both do again.

use std::time::Duration;

use anyhow::Result;
use planner::handoff::model::{AttemptId, Check, Command, Phase};
use planner::handoff::plan::start;

use super::finish;
use super::switch_status::{LegacyClients, SwitchStatus};
use crate::handoff::engine::{self, Run};
use crate::handoff::machine::state_file;
use crate::output::report::{Outcome, Report};

#[derive(Debug, clap::Args)]
#[group(id = "switch")]
pub struct Options {
    /// Bring the legacy control planes back, and hold. Also runs on a legacy control plane
    #[arg(long, conflicts_with_all = ["timeout", "endpoint_kind", "endpoint_timeout", "snapshot_dir"])]
    pub undo: bool,
    /// How long to wait for the machines of a hold [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub finish: finish::Options,
}

pub async fn run(options: &Options, attempt: Option<AttemptId>, report: &Report) -> Result<Outcome> {
    if options.undo {
        return undo(&options.finish, attempt, report).await;
    }
    let timeout = options.timeout.unwrap_or(finish::PLACES_TIMEOUT);
    finish::run(Command::Switch, &options.finish, timeout, attempt, report).await
}

/// It takes no lock, since a `finish` that waits for a machine may hold that for an hour.
async fn undo(options: &finish::Options, attempt: Option<AttemptId>, report: &Report) -> Result<Outcome> {
    let mut state = state_file::load()?;
    let mut run = Run::new(report, Command::Undo, options.etcd_flags.cluster(state.as_mut())?, None)?;
    state.into_iter().for_each(|state| run.host.pki = state.kubeadm.pki);
    run.options.set_flags(options.flags());
    run.wait_for_a_quorum().await?;
    run.observe_or_refuse().await?;
    let Some((found, before)) = run.record().map(|record| (record.attempt, record.phase)) else {
        return Err(Check::NoHandoff.refuse("no handoff is in progress", "see `etcd-handoff status`").into());
    };
    start::require_attempt(attempt, found)?;
    if options.dry_run {
        return engine::dry_run(&mut run).await;
    }
    run.until_ended().await?;
    super::endings::set_places(&run, report);
    if !matches!(before, Phase::Retiring | Phase::Switched | Phase::Returning)
        && !run.state.has_stated_the_goal
    {
        tracing::info!("nothing to do: the handoff is not switched");
        return Ok(Outcome::NothingToDo);
    }
    match run.record().filter(|record| record.phase.is_undecided()) {
        Some(record) => {
            report.say("The legacy control planes serve again, and the handoff holds.");
            let setback = record.group.setback.iter();
            setback.for_each(|it| report.warn(format!("the switch had ended by itself: {}", it.observed)));
        }
        None => report.say("The handoff is being aborted, which brings the legacy control planes back."),
    }
    Ok(Outcome::Done)
}

/// The closing message of `switch`. `before` is the phase that it found.
pub fn conclude(run: &Run, before: Option<Phase>, report: &Report) -> Outcome {
    let switch = run.record().and_then(|record| record.switch.as_ref());
    if let Some((switch, etcd)) = switch.zip(run.etcd()) {
        report.say(match switch.proven_at {
            Some(_) => {
                "Only the new control planes serve, and the vital signs have held without the legacy ones."
            }
            None => "Someone has removed the legacy members, so the vital signs are not proven.",
        });
        let status = SwitchStatus::of(switch, &etcd.keys.agents);
        let clients = LegacyClients::lines(&LegacyClients::of(&etcd.keys.agents));
        status.lines().into_iter().chain(clients).for_each(|line| report.say(line));
        report.say("Stay so for as long as you like. `etcd-handoff finish` goes on, and `etcd-handoff switch --undo` goes back.");
        report.set("switch", status);
    }
    if before == Some(Phase::Switched) { Outcome::NothingToDo } else { Outcome::Done }
}
