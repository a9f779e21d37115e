//! Records an Event for each phase of the handoff, while `open-gate --wait` runs.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use planner::gate::Observation;
use planner::handoff::model::Phase;
use tokio::sync::watch;

use super::events::EventRecorder;
use super::management::Management;
use super::workload::WorkloadCluster;
use crate::capi::remote::state::{self, HandoffState};

/// Without a progress ConfigMap, reading the phase may cost a request to a machine.
const READ_EVERY: Duration = Duration::from_secs(15);
const READ_A_HOLD_EVERY: Duration = Duration::from_secs(60);

/// Runs concurrently with the main loop, which sends `observations`, because reading the phase can take seconds.
pub async fn record(
    management: &Management,
    events: &EventRecorder<'_>,
    mut observations: watch::Receiver<Observation>,
) -> Infallible {
    let (mut last_attempt, mut next_read) = (None, Instant::now() + READ_EVERY);
    let mut phases = Vec::new();
    while observations.changed().await.is_ok() {
        let seen = observations.borrow_and_update().clone();
        let objects = &seen.objects;
        let under_way = match seen.under_way() {
            Some(progress) => {
                next_read = Instant::now();
                Some((progress.attempt, progress.phase))
            }
            None if Instant::now() < next_read || (objects.machines.is_empty() && last_attempt.is_none()) => {
                continue;
            }
            None => {
                let state = match WorkloadCluster::of(management, &objects.cluster).await {
                    Ok(mut workload) => state::read(management, &mut workload, objects).await,
                    Err(error) => Err(error),
                };
                let holds = matches!(state, Ok(HandoffState::UnderWay(_, phase)) if phase.is_a_hold());
                next_read = Instant::now() + if holds { READ_A_HOLD_EVERY } else { READ_EVERY };
                match state {
                    Ok(HandoffState::UnderWay(attempt, phase)) => Some((attempt, phase)),
                    Ok(HandoffState::NoHandoff) => None,
                    _ => continue,
                }
            }
        };
        if let Some(ended) =
            last_attempt.take_if(|last| under_way.is_none_or(|(attempt, _)| attempt != *last))
        {
            events.abort(objects, ended).await;
        }
        if let Some((attempt, phase)) = under_way {
            if last_attempt.replace(attempt).is_none() {
                phases.clear();
            }
            let unseen = passed_unseen(phases.last().copied(), phase);
            for phase in unseen.into_iter().chain([phase]) {
                if phases.last() != Some(&phase) {
                    phases.push(phase);
                }
                let times = phases.iter().filter(|it| **it == phase).count();
                events.phase(&objects.cluster, attempt, phase, times).await;
            }
        }
    }
    std::future::pending().await
}

/// A phase that must have come between two readings.
fn passed_unseen(last: Option<Phase>, now: Phase) -> Option<Phase> {
    match (last, now) {
        (None, _) => Some(Phase::Joining),
        (Some(Phase::Switched), Phase::Verified) => Some(Phase::Returning),
        _ => None,
    }
}
