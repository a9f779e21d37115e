//! Kubernetes Events on the Cluster. Each has a name made from its message, so a restarted run repeats none.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clients::clock::timestamp;
use clients::kube::Resource;
use planner::gate::{Cluster, End, Objects, Part, Plan, Reason, Step};
use planner::handoff::model::{AttemptId, Phase};
use planner::text;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use self::EventReason::*;
use super::annotation::{ANNOTATION, choices};
use super::management::Management;
use super::retrying::is_forbidden;
use crate::output::report::Report;

/// Events expire, so the Event of a long hold or refusal is written again.
const RECORD_AGAIN_AFTER: Duration = Duration::from_secs(300);
const MOST_CHARACTERS: usize = 2000;

#[derive(Debug, Clone, Copy, strum::Display, strum::VariantNames)]
pub enum EventReason {
    HandoffJoining,
    HandoffVerified,
    HandoffRetiring,
    HandoffSwitched,
    HandoffReturning,
    HandoffRemoving,
    HandoffComplete,
    HandoffAborting,
    HandoffAborted,
    TwinCreated,
    MachineDeleted,
    GateOpened,
    NodeDeleted,
    FullSize,
    Waiting,
    Refused,
    NeedsAttention,
    RequestDone,
    RequestFailed,
}

pub struct EventRecorder<'a> {
    management: &'a Management,
    report: &'a Report,
    /// When the Event of each name was last written.
    recorded: RefCell<BTreeMap<String, Instant>>,
    is_forbidden: Cell<bool>,
}

/// A short hash of `text` and the Cluster's UID, for object names that are the same in every run.
pub fn fingerprint(cluster: &Cluster, text: &str) -> String {
    hex::encode(&digest(&SHA256, format!("{} {text}", cluster.uid()).as_bytes()).as_ref()[..8])
}

impl<'a> EventRecorder<'a> {
    pub fn new(management: &'a Management, report: &'a Report) -> Self {
        Self { management, report, recorded: RefCell::default(), is_forbidden: Cell::new(false) }
    }

    /// `times` counts the entries into this phase, since a switch can be undone and repeated.
    pub async fn phase(&self, cluster: &Cluster, attempt: AttemptId, phase: Phase, times: usize) {
        let holding =
            |proof| format!("{proof}; to end a hold, annotate the Cluster with {}", choices(attempt, phase));
        let [verified, switched] = [
            "the first machine's data is proven equal",
            "only the new control planes serve, and the legacy members still vote",
        ]
        .map(holding);
        let (reason, meaning) = match phase {
            Phase::Joining => (HandoffJoining, "the first machine is joining etcd"),
            Phase::Verified => (HandoffVerified, verified.as_str()),
            Phase::Retiring => (HandoffRetiring, "the legacy API servers are stopping"),
            Phase::Switched => (HandoffSwitched, switched.as_str()),
            Phase::Returning => (HandoffReturning, "the legacy control planes are coming back"),
            Phase::Removing => {
                (HandoffRemoving, "the legacy members are being removed; there is no way back")
            }
            Phase::Complete => (HandoffComplete, "etcd runs on the new machines alone"),
            Phase::Aborting => (HandoffAborting, "the new machines are leaving etcd"),
        };
        let again = if times > 1 { format!(" again ({times} times so far)") } else { String::new() };
        let message = format!("Attempt {} is in the phase {phase}{again}: {meaning}", attempt.0);
        self.record(cluster, reason, &message).await
    }

    pub async fn abort(&self, objects: &Objects, attempt: AttemptId) {
        let mut message = format!("Attempt {} was aborted", attempt.0);
        if let Some(machine) = objects.machines.first() {
            message +=
                &format!("; to try again, annotate the Cluster with {ANNOTATION}=retry:{}", machine.name());
        }
        self.record(&objects.cluster, HandoffAborted, &message).await
    }

    pub async fn step(&self, cluster: &Cluster, step: &Step) {
        let (reason, message) = match step {
            Step::Create { part: Part::Machine, name, .. } => {
                (TwinCreated, format!("Created the Machine {name} as a twin"))
            }
            Step::DeleteMachine(it) => {
                (MachineDeleted, format!("Deleted the Machine {it}, which etcd does not need"))
            }
            Step::DeleteGate { result, .. } => {
                // The last phases are too short for polling to see, so their Events come from the result's history.
                if let Some(history) = &result.history {
                    for stay in &history.phases {
                        self.phase(cluster, history.attempt, stay.phase, 1).await;
                    }
                }
                (GateOpened, "Opened the gate, so KubeadmControlPlane takes over".into())
            }
            Step::Drain(it) => (NodeDeleted, format!("Drained and deleted the legacy Node {}", it.node)),
            _ => return,
        };
        self.record(cluster, reason, &message).await
    }

    /// Records how a plan ended. A problem that is both its refusal and a warning gets one Event.
    pub async fn end_of(&self, cluster: &Cluster, plan: &Plan) {
        let mut warnings: Vec<_> = plan.warnings.iter().collect();
        match (plan.problem(), &plan.end) {
            (Some(refusal), _) => {
                warnings.retain(|warning| !warning.contains(&refusal.observed));
                self.record(cluster, Refused, &refusal.to_string()).await
            }
            (_, End::Await(refusal)) if warnings.iter().any(|it| it.contains(&refusal.observed)) => {}
            // The cause may differ for each connection, and would make a new Event each time.
            (_, End::Await(refusal)) if refusal.is(Reason::EndpointUnreachable) => {
                self.record(cluster, Waiting, "the Cluster's endpoint does not answer open-gate").await
            }
            (_, End::Await(refusal)) => self.record(cluster, Waiting, &refusal.observed).await,
            (_, End::FullSize) => self.record(cluster, FullSize, "The control plane is at full size").await,
            _ => {}
        }
        for warning in warnings {
            self.record(cluster, NeedsAttention, warning).await;
        }
    }

    /// Errors are only logged, because no step depends on an Event.
    pub async fn record(&self, cluster: &Cluster, reason: EventReason, message: &str) {
        let name = format!("{}.{}", cluster.name(), fingerprint(cluster, &format!("{reason} {message}")));
        let is_recent = self.recorded.borrow().get(&name).is_some_and(|at| at.elapsed() < RECORD_AGAIN_AFTER);
        if is_recent || self.is_forbidden.get() {
            return;
        }
        let events = Resource::new("v1", "events").within(cluster.namespace());
        match self
            .management
            .client
            .create_unless_present(&events, &event(&name, cluster, reason, message))
            .await
        {
            Ok(()) => _ = self.recorded.borrow_mut().insert(name, Instant::now()),
            Err(error) if is_forbidden(&error) => {
                self.is_forbidden.set(true);
                self.report.warn(format!("the Cluster gets no Events: {error:#}"));
            }
            Err(error) => tracing::debug!("cannot write an Event: {error:#}"),
        }
    }
}

fn event(name: &str, cluster: &Cluster, reason: EventReason, message: &str) -> Value {
    let now = timestamp();
    let one_line = text::joined(message.lines().map(str::trim), "; ");
    json!({
        "metadata": {"name": name},
        "involvedObject": {
            "apiVersion": cluster.api_version,
            "kind": "Cluster",
            "namespace": cluster.namespace(),
            "name": cluster.name(),
            "uid": cluster.uid(),
        },
        "type": if matches!(reason, Refused | NeedsAttention | RequestFailed | HandoffAborted) { "Warning" } else { "Normal" },
        "reason": reason.to_string(),
        "message": one_line.chars().take(MOST_CHARACTERS).collect::<String>(),
        "source": {"component": "etcd-handoff"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}
