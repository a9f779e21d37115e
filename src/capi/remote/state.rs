//! Which attempt is under way, and whether a command should be sent to it.

use anyhow::Result;
use planner::gate::Objects;
use planner::handoff::model::request::RequestedCommand;
use planner::handoff::model::{AttemptId, Check, HandoffResult, Phase, ProgressConfigMap, reason};
use planner::handoff::plan::start;
use planner::refusal::Refusal;

use super::etcd_status::{self, Depth, EtcdStatus};
use crate::capi::LEGACY_ENDPOINT_ANNOTATION;
use crate::capi::gate::management::Management;
use crate::capi::gate::workload::WorkloadCluster;
use crate::handoff::cluster::config_map;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HandoffState {
    NoHandoff,
    UnderWay(AttemptId, Phase),
    Complete,
    /// The state cannot be read, for this reason.
    Unknown(String),
}

/// Fails if the cluster's API does not answer, since then no request can be sent.
pub async fn read(
    management: &Management,
    workload: &mut WorkloadCluster,
    objects: &Objects,
) -> Result<HandoffState> {
    if let Some(result) = workload.read::<HandoffResult>(config_map::RESULT).await?
        && !objects.came_after(result.completed_at.parse().ok())
    {
        return Ok(HandoffState::Complete);
    }
    let progress: Option<ProgressConfigMap> = workload.read(config_map::PROGRESS).await?;
    let by_progress = progress
        .filter(|it| it.phase != Phase::Complete)
        .map(|it| HandoffState::UnderWay(it.attempt, it.phase));
    // After an abort only the legacy endpoint answers. Unless the Cluster names it, it is read from etcd below.
    if let Some(state) =
        by_progress.clone().filter(|_| objects.cluster.annotation(LEGACY_ENDPOINT_ANNOTATION).is_some())
    {
        return Ok(state);
    }
    Ok(match etcd_status::read(management, objects, Some(workload), Depth::Brief).await {
        Ok(etcd) => {
            workload.learn_legacy_endpoint(etcd.legacy_endpoint.as_deref());
            HandoffState::of(&etcd, objects)
        }
        // The gate was opened, so the handoff is complete. An earlier release's result is unsigned, and is not found
        // above.
        Err(_) if objects.is_marked_as_opened() => HandoffState::Complete,
        Err(error) => by_progress.unwrap_or_else(|| HandoffState::Unknown(format!("{error:#}"))),
    })
}

impl HandoffState {
    pub fn of(etcd: &EtcdStatus, objects: &Objects) -> Self {
        match etcd.attempt.zip(etcd.phase) {
            None => Self::NoHandoff,
            Some((_, Phase::Complete))
                if objects.came_after(etcd.started_at.as_deref().and_then(|it| it.parse().ok())) =>
            {
                Self::NoHandoff
            }
            Some((_, Phase::Complete)) => Self::Complete,
            Some((attempt, phase)) => Self::UnderWay(attempt, phase),
        }
    }

    /// `None` if the command should be sent, or else a message that says why there is nothing to do.
    pub fn judge(&self, command: &RequestedCommand) -> Result<Option<&'static str>, Refusal> {
        match (self, command) {
            (Self::UnderWay(found, _), _) => start::require_attempt(command.attempt(), *found).map(|()| None),
            (Self::Unknown(cause), _) => Err(unclaimed(command, Some(cause))),
            (
                Self::Complete,
                RequestedCommand::Abort { .. } | RequestedCommand::Switch { undo: true, .. },
            ) => Err(reason::nothing_left_to_abort("the handoff is complete")),
            (Self::Complete, _) => Ok(Some("nothing to do: the handoff is complete")),
            (Self::NoHandoff, RequestedCommand::Abort { .. }) => {
                Ok(Some("nothing to do: no handoff is in progress"))
            }
            (Self::NoHandoff, _) => Err(Check::NoHandoff.refuse(
                "no handoff is in progress",
                "`etcd-handoff status --cluster NAME` shows the next step",
            )),
        }
    }
}

pub fn unclaimed(command: &RequestedCommand, cause: Option<&str>) -> Refusal {
    let observed = cause.unwrap_or("no machine has picked the request up, so it is withdrawn");
    let fix = format!(
        "the machines may be down, lack the cluster CA's key, or have a release that takes no requests; {}",
        manual_command_advice(command)
    );
    Check::NotPickedUp.refuse(observed, fix)
}

pub fn manual_command_advice(command: &RequestedCommand) -> String {
    let place = if command.needs_a_new_machine() {
        "a new machine"
    } else {
        "a new machine or a legacy control plane"
    };
    let words = command.arguments();
    let command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_else(|_| command.name().into());
    format!("as root on {place}, run `etcd-handoff {command}`")
}
