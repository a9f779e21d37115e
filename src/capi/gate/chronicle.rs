//! Kubernetes Events on the Cluster. Each has a name made from what it tells, so a restarted run repeats none.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use http::StatusCode;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::management::Management;
use super::step::{End, Part, Plan, Step};
use super::wish::Wish;
use crate::capi::Reason;
use crate::clock::timestamp;
use crate::handoff::model::record::{AttemptId, Phase};
use crate::kube::{ApiError, Resource, name_of, uid_of};
use crate::report::Report;
use crate::text;

/// Events expire, and a hold or a refusal can outlast its own.
const CHECK_AGAIN_AFTER: Duration = Duration::from_secs(300);
const MOST_CHARACTERS: usize = 2000;

/// An Event's `reason`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantNames)]
pub enum Happening {
    HandoffJoining,
    HandoffVerified,
    HandoffRetiring,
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

pub struct Chronicle<'a> {
    management: &'a Management,
    report: &'a Report,
    told: RefCell<BTreeMap<String, Instant>>,
    is_forbidden: Cell<bool>,
}

/// Short, and the same in every run for this Cluster.
pub fn fingerprint(cluster: &Value, text: &str) -> String {
    hex::encode(&digest(&SHA256, format!("{} {text}", uid_of(cluster)).as_bytes()).as_ref()[..8])
}

impl<'a> Chronicle<'a> {
    pub fn new(management: &'a Management, report: &'a Report) -> Self {
        Self { management, report, told: RefCell::default(), is_forbidden: Cell::new(false) }
    }

    pub async fn tell_of_phase(&self, cluster: &Value, attempt: AttemptId, phase: Phase) {
        let (finish, abort) = (Wish::Finish(attempt), Wish::Abort(attempt));
        let (happening, meaning) = match phase {
            Phase::Joining => (Happening::HandoffJoining, "the first machine is joining etcd".into()),
            Phase::Verified => (
                Happening::HandoffVerified,
                format!(
                    "the first machine's data is proven equal; to end a hold, annotate the Cluster with {finish} or {abort}"
                ),
            ),
            Phase::Retiring => (Happening::HandoffRetiring, "the legacy API servers are stopping".into()),
            Phase::Removing => (
                Happening::HandoffRemoving,
                "the legacy members are being removed; there is no way back".into(),
            ),
            Phase::Complete => (Happening::HandoffComplete, "etcd runs on the new machines alone".into()),
            Phase::Aborting => (Happening::HandoffAborting, "the new machines are leaving etcd".to_owned()),
        };
        self.tell(cluster, happening, &format!("Attempt {} is in the phase {phase}: {meaning}", attempt.0))
            .await
    }

    pub async fn tell_of_step(&self, cluster: &Value, step: &Step) {
        let (happening, message) = match step {
            Step::Create { part: Part::Machine, object } => {
                (Happening::TwinCreated, format!("Created the Machine {} as a twin", name_of(object)))
            }
            Step::DeleteMachine(machine) => (
                Happening::MachineDeleted,
                format!("Deleted the Machine {}, which etcd does not need", machine.name()),
            ),
            Step::DeleteGate { result, .. } => {
                // The last phases pass faster than anyone looks.
                if let Some(history) = &result.history {
                    for stay in &history.phases {
                        self.tell_of_phase(cluster, history.attempt, stay.phase).await;
                    }
                }
                (Happening::GateOpened, "Opened the gate, so KubeadmControlPlane takes over".into())
            }
            Step::DeleteNode(it) | Step::ReplaceWorker(it) => {
                (Happening::NodeDeleted, format!("Drained and deleted the legacy Node {}", name_of(&it.node)))
            }
            _ => return,
        };
        self.tell(cluster, happening, &message).await
    }

    /// Where a plan has left a run that waits.
    pub async fn tell_of_standing(&self, cluster: &Value, plan: &Plan) {
        let mut warnings: Vec<_> = plan.warnings.iter().collect();
        match (plan.trouble(), &plan.end) {
            (Some(refusal), _) => {
                warnings.retain(|warning| !warning.contains(&refusal.observed));
                self.tell(cluster, Happening::Refused, &refusal.to_string()).await
            }
            (_, End::Await(refusal)) if warnings.iter().any(|it| it.contains(&refusal.observed)) => {}
            // Its cause changes with each connection.
            (_, End::Await(refusal)) if refusal.is(Reason::EndpointUnreachable) => {
                self.tell(cluster, Happening::Waiting, "the Cluster's endpoint does not answer open-gate")
                    .await
            }
            (_, End::Await(refusal)) => self.tell(cluster, Happening::Waiting, &refusal.observed).await,
            (_, End::FullSize) => {
                self.tell(cluster, Happening::FullSize, "The control plane is at full size").await
            }
            _ => {}
        }
        for warning in warnings {
            self.tell(cluster, Happening::NeedsAttention, warning).await;
        }
    }

    /// No step depends on an Event, so this never fails.
    pub async fn tell(&self, cluster: &Value, happening: Happening, message: &str) {
        let name =
            format!("{}.{}", name_of(cluster), fingerprint(cluster, &format!("{happening} {message}")));
        if self.is_forbidden.get()
            || self.told.borrow().get(&name).is_some_and(|at| at.elapsed() < CHECK_AGAIN_AFTER)
        {
            return;
        }
        let events = Resource::new("v1", "events").within(self.management.namespace());
        match self
            .management
            .client()
            .create_unless_present(&events, &event(&name, cluster, happening, message))
            .await
        {
            Ok(()) => _ = self.told.borrow_mut().insert(name, Instant::now()),
            Err(error) if ApiError::status_of(&error) == Some(StatusCode::FORBIDDEN) => {
                self.is_forbidden.set(true);
                self.report.warn(format!("the Cluster gets no Events: {error:#}"));
            }
            Err(error) => tracing::debug!("cannot write an Event: {error:#}"),
        }
    }
}

fn event(name: &str, cluster: &Value, happening: Happening, message: &str) -> Value {
    use Happening::*;
    let now = timestamp();
    let one_line = text::joined(message.lines().map(str::trim), "; ");
    json!({
        "metadata": {"name": name},
        "involvedObject": {
            "apiVersion": cluster["apiVersion"],
            "kind": "Cluster",
            "namespace": cluster["metadata"]["namespace"],
            "name": name_of(cluster),
            "uid": uid_of(cluster),
        },
        "type": if matches!(happening, Refused | NeedsAttention | RequestFailed | HandoffAborted) { "Warning" } else { "Normal" },
        "reason": happening.to_string(),
        "message": one_line.chars().take(MOST_CHARACTERS).collect::<String>(),
        "source": {"component": "etcd-handoff"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}
