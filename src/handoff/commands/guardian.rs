//! The guardian: runs the loop on the first machine whenever no command does.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::handoff::cluster::presence::Presence;
use crate::handoff::cluster::store;
use crate::handoff::engine;
use crate::handoff::engine::{Run, Turn};
use crate::handoff::model::state::State;
use crate::handoff::plan::Goal;
use crate::node::lock;
use crate::node::lock::Lock;
use crate::node::service::Service;
use crate::report::{Outcome, Output, Report};

const WHILE_A_COMMAND_RUNS: Duration = Duration::from_millis(100);
/// A refusal needs the operator, and asking again may mean hashing the database.
const AFTER_A_FAILURE: Duration = Duration::from_secs(30);

pub async fn run(_: &Report) -> Result<Outcome> {
    let Some(claim) = Service::Guardian.claim().await else { return Ok(Outcome::NothingToDo) };
    while let Some(state) = live_state()? {
        guard(state).await?;
    }
    drop(claim);
    Service::Guardian.sign_off().await;
    Ok(Outcome::Done)
}

/// The state of an attempt under way. Without one, the guardian removes itself.
fn live_state() -> Result<Option<State>> {
    let load = || anyhow::Ok(State::load()?.filter(|state| !state.intent.has_ended()));
    let state = load()?;
    // Only under the lock, or a new prekubeadm could lose its guardian.
    if state.is_none()
        && let Some(_lock) = Lock::try_take(lock::RUN)?
        && load()?.is_none()
    {
        Service::Guardian.uninstall()?;
    }
    Ok(state)
}

/// Returns when this attempt has ended, or another has taken its place.
async fn guard(state: State) -> Result<()> {
    tracing::info!("guarding the handoff to {}", state.node.name);
    let attempt = state.attempt;
    let mut presence = None;
    // Nobody reads the guardian's result.
    let report = Report::new("guardian", Output::Text);
    let mut run = Run::new(&report, Goal::Guard, engine::cluster_of(&state, None)?, Some(state))?;
    let mut resume_at = Instant::now();
    loop {
        let (began, lock) = (Instant::now(), Lock::try_take(lock::RUN)?);
        let Some(state) = live_state()?.filter(|state| state.attempt == attempt) else { break };
        let changed = run.state.as_ref().context("the guardian has no state")? != &state;
        if presence.is_none() && began >= resume_at {
            let (key, name) = (store::GUARDIAN.into(), state.node.name.clone().into());
            presence = Some(Presence::sign_in(engine::cluster_of(&state, None)?, key, name));
        }
        if changed || lock.is_none() {
            run.start_over(state);
            resume_at = began;
        }
        if lock.is_none() || began < resume_at {
            drop(lock);
            tokio::time::sleep(WHILE_A_COMMAND_RUNS).await;
            continue;
        }

        let turn = run.turn().await;
        drop(lock);
        let outcome = match turn {
            Ok(Turn::Waiting(wait, detail)) => run.pause(wait, &detail, began).await,
            other => other.map(drop),
        };
        if let Err(error) = outcome {
            tracing::error!("{error:#}");
            // An abort on a legacy node must not wait for a guardian that cannot go on.
            sign_out(&mut presence).await;
            resume_at = Instant::now() + AFTER_A_FAILURE;
            run.state.clone().into_iter().for_each(|state| run.start_over(state));
        }
    }
    sign_out(&mut presence).await;
    Ok(())
}

async fn sign_out(presence: &mut Option<Presence>) {
    if let Some(presence) = presence.take() {
        presence.sign_out().await;
    }
}
