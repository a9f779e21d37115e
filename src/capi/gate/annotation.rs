//! The annotation by which a Cluster asks `open-gate --wait` to switch, undo, finish, abort or retry.
//!
//! GitOps reapplies an annotation indefinitely, so each value names the attempt or the Machine that it is for. A
//! restart loses nothing: the request ConfigMap's name is derived from the value, so a new run finds it, and the
//! answer is recorded on the KubeadmControlPlane before the request is deleted.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use planner::gate::{Cluster, Objects};
use planner::handoff::model::request::{Request, RequestedCommand};
use planner::handoff::model::{AttemptId, Phase};
use planner::stored_format::Stored;
use planner::text;
use serde_json::json;
use tokio::time::sleep;

use super::changes::Changes;
use super::events::{EventReason, EventRecorder, fingerprint};
use super::management::Management;
use super::workload::WorkloadCluster;
use crate::capi::remote::request::{self, Reply, SentRequest};
use crate::capi::remote::state::{self, HandoffState};

pub const ANNOTATION: &str = "etcd-handoff/request";
/// On the KubeadmControlPlane: the last value that was answered, and the value of a retry that has begun.
const ANSWERED: &str = "etcd-handoff/answered";
const RETRYING: &str = "etcd-handoff/retrying";

const POLL_EVERY: Duration = Duration::from_millis(1500);
const AFTER_A_FAILURE: Duration = Duration::from_secs(15);
const FINISH_PENDING_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum AnnotationRequest<'a> {
    Switch(AttemptId),
    Undo(AttemptId),
    Finish(AttemptId),
    Abort(AttemptId),
    Retry { machine: &'a str },
}

/// Text after a second colon is ignored, so that the operator can repeat a request with a new value.
fn parse(value: &str) -> Option<AnnotationRequest<'_>> {
    let mut parts = value.split(':').map(str::trim);
    match (parts.next()?, parts.next().filter(|it| !it.is_empty())?) {
        ("switch", attempt) => attempt.parse().ok().map(AttemptId).map(AnnotationRequest::Switch),
        ("undo", attempt) => attempt.parse().ok().map(AttemptId).map(AnnotationRequest::Undo),
        ("finish", attempt) => attempt.parse().ok().map(AttemptId).map(AnnotationRequest::Finish),
        ("abort", attempt) => attempt.parse().ok().map(AttemptId).map(AnnotationRequest::Abort),
        ("retry", machine) => Some(AnnotationRequest::Retry { machine }),
        _ => None,
    }
}

/// The annotations that apply to a hold, switched or not.
pub fn choices(AttemptId(attempt): AttemptId, phase: Phase) -> String {
    let first = if phase == Phase::Switched { "undo" } else { "switch" };
    format!("{ANNOTATION}={first}:{attempt}, {ANNOTATION}=finish:{attempt} or {ANNOTATION}=abort:{attempt}")
}

fn value_on(cluster: &Cluster) -> Option<&str> {
    cluster.annotation(ANNOTATION).filter(|value| !value.is_empty())
}

fn unanswered(objects: &Objects) -> Option<&str> {
    value_on(&objects.cluster).filter(|value| objects.control_plane.annotation(ANSWERED) != Some(value))
}

pub struct AnnotationHandler<'a> {
    pub management: &'a Management,
    pub events: &'a EventRecorder<'a>,
}

impl AnnotationHandler<'_> {
    /// Handles each value until it is answered or replaced: an abort must not wait for a `finish` that hangs.
    pub async fn serve(&self, mut changes: Changes) -> Infallible {
        let mut cluster = self.next_change(None, &mut changes).await;
        loop {
            let value = value_on(&cluster).map(String::from);
            let mut changed = pin!(self.next_change(value.as_deref(), &mut changes));
            cluster = match value
                .as_deref()
                .filter(|value| !matches!(parse(value), Some(AnnotationRequest::Retry { .. })))
            {
                None => changed.await,
                Some(value) => tokio::select! {
                    () = self.handle(value) => changed.await,
                    cluster = &mut changed => {
                        self.withdraw(&cluster, value).await;
                        cluster
                    }
                },
            };
        }
    }

    /// The Cluster, once its annotation is no longer `value`.
    async fn next_change(&self, value: Option<&str>, changes: &mut Changes) -> Cluster {
        loop {
            changes.next(Duration::ZERO, Duration::MAX).await;
            if let Some(cluster) =
                self.management.cluster().await.ok().flatten().filter(|it| value_on(it) != value)
            {
                return cluster;
            }
        }
    }

    /// Relays the request, and retries after each error until this run or another has answered it.
    async fn handle(&self, value: &str) {
        loop {
            match self.management.observe().await {
                Ok(Ok(objects)) if objects.control_plane.annotation(ANSWERED) == Some(value) => return,
                Ok(Ok(objects)) if value_on(&objects.cluster) == Some(value) => {
                    let Err(error) = self.relay(&objects, value).await else { continue };
                    let message =
                        format!("{ANNOTATION}={value} will be tried again: {}", text::causes(error.as_ref()));
                    tracing::warn!("{message}");
                    self.events.record(&objects.cluster, EventReason::RequestFailed, &message).await;
                    sleep(AFTER_A_FAILURE).await;
                }
                _ => sleep(POLL_EVERY).await,
            }
        }
    }

    /// Deletes the request. A machine that has already claimed it continues regardless.
    async fn withdraw(&self, cluster: &Cluster, value: &str) {
        let name = request::name(&fingerprint(cluster, value));
        let delete =
            async { request::delete(&WorkloadCluster::of(self.management, cluster).await?, &name).await };
        if let Err(error) = delete.await {
            tracing::warn!(
                "cannot take {ANNOTATION}={value} back, so a machine may still pick it up: {error:#}"
            );
        }
    }

    /// Answers a pending request and deletes all requests. The wait can end before the answer to `finish` is read.
    pub async fn finish_pending(&self) {
        let rest = async {
            let objects = self.management.observe().await??;
            if let Some(value) = unanswered(&objects) {
                self.relay(&objects, value).await?;
            }
            request::delete_all(&WorkloadCluster::of(self.management, &objects.cluster).await?).await
        };
        if let Ok(Err(error)) = tokio::time::timeout(FINISH_PENDING_TIMEOUT, rest).await {
            tracing::debug!("cannot clear the requests away: {error:#}");
        }
    }

    /// Sends a command to the machines, unless an earlier run has, and answers with how it ends.
    async fn relay(&self, objects: &Objects, value: &str) -> Result<()> {
        let mut workload = WorkloadCluster::of(self.management, &objects.cluster).await?;
        let (flags, dry_run) = Default::default();
        let command = match parse(value) {
            // `Run::advance` handles a retry.
            Some(AnnotationRequest::Retry { .. }) => return Ok(()),
            Some(request @ (AnnotationRequest::Switch(attempt) | AnnotationRequest::Undo(attempt))) => {
                let undo = request == AnnotationRequest::Undo(attempt);
                RequestedCommand::Switch { attempt, undo, timeout_seconds: None, flags, dry_run }
            }
            Some(AnnotationRequest::Finish(attempt)) => {
                RequestedCommand::Finish { attempt, timeout_seconds: None, flags, dry_run }
            }
            Some(AnnotationRequest::Abort(attempt)) => {
                RequestedCommand::Abort { attempt, machine: None, flags, dry_run }
            }
            None => {
                let advice = match state::read(self.management, &mut workload, objects).await? {
                    HandoffState::UnderWay(it, phase) => {
                        format!("it must name the attempt: write {}", choices(it, phase))
                    }
                    _ => "write switch:ATTEMPT, undo:ATTEMPT, finish:ATTEMPT, abort:ATTEMPT or retry:MACHINE; the Events name them".into(),
                };
                return self.answer(objects, value, Err(advice)).await;
            }
        };
        let name = request::name(&fingerprint(&objects.cluster, value));
        let sent = match SentRequest::find(&workload, &name).await? {
            Some(sent) => sent,
            None => {
                let state = state::read(self.management, &mut workload, objects).await?;
                match state.judge(&command) {
                    Ok(None) => {}
                    Ok(Some(nothing_to_do)) => {
                        return self.answer(objects, value, Ok(nothing_to_do.into())).await;
                    }
                    Err(refusal) if matches!(state, HandoffState::Unknown(_)) => bail!(refusal),
                    Err(refusal) => return self.answer(objects, value, Err(refusal.to_string())).await,
                }
                let request = Request {
                    format: Request::FORMAT,
                    command: command.clone(),
                    as_json: true,
                    verbose: false,
                };
                SentRequest::send(&workload, &name, &request).await?
            }
        };
        let outcome = match sent.follow(&workload, request::CLAIM_TIMEOUT, true).await? {
            Reply::Answered { node, end } => request::summary(&node, &end),
            Reply::Unclaimed => bail!(state::unclaimed(&command, None)),
            // Another run has read the answer.
            Reply::Gone => return Ok(()),
        };
        if let (RequestedCommand::Abort { attempt, .. }, Ok(_)) = (command, &outcome)
            && let Ok(HandoffState::NoHandoff) = state::read(self.management, &mut workload, objects).await
        {
            self.events.phase(&objects.cluster, attempt, Phase::Aborting, 1).await;
            self.events.abort(objects, attempt).await;
        }
        self.answer(objects, value, outcome).await?;
        request::delete(&workload, &name).await
    }

    /// The annotation's value, if it asks for a retry that is to be made now.
    pub async fn pending_retry(&self, objects: &Objects) -> Result<Option<String>> {
        let Some(value) = unanswered(objects) else { return Ok(None) };
        let Some(AnnotationRequest::Retry { machine }) = parse(value) else { return Ok(None) };
        // An interrupted retry may have deleted the Machine that is named, and not yet the others.
        let was_begun = objects.control_plane.annotation(RETRYING) == Some(value);
        if objects.machines.iter().any(|it| it.name() == machine || (was_begun && it.is_deleting())) {
            self.management.annotate_control_plane(objects, json!({RETRYING: value})).await?;
            return Ok(Some(value.into()));
        }
        self.answer(objects, value, Ok(format!("nothing to do: there is no Machine {machine}")))
            .await
            .map(|()| None)
    }

    /// Records the outcome, and marks the value as answered so that it is not acted on again.
    pub async fn answer(
        &self,
        objects: &Objects,
        value: &str,
        outcome: Result<String, String>,
    ) -> Result<()> {
        let (reason, words) = match outcome {
            Ok(words) => (EventReason::RequestDone, words),
            Err(words) => (EventReason::RequestFailed, format!("{words}\nto ask again, change the value")),
        };
        let message = format!("{ANNOTATION}={value}: {words}");
        tracing::info!("{message}");
        self.events.record(&objects.cluster, reason, &message).await;
        self.management.annotate_control_plane(objects, json!({ANSWERED: value, RETRYING: null})).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_counts_only_if_it_says_what_it_is_meant_for() {
        for value in ["finish:7", "finish:7:again", " finish: 7\n"] {
            assert_eq!(parse(value), Some(AnnotationRequest::Finish(AttemptId(7))), "{value}");
        }
        assert_eq!(parse("switch:7:again"), Some(AnnotationRequest::Switch(AttemptId(7))));
        assert_eq!(parse("undo:7"), Some(AnnotationRequest::Undo(AttemptId(7))));
        assert_eq!(parse("retry:prod-x:2"), Some(AnnotationRequest::Retry { machine: "prod-x" }));
        for value in ["finish", "abort:", "abort:now", "retry", "retry:", "Finish:7", "give-up:7"] {
            assert_eq!(parse(value), None, "{value}");
        }
    }
}
