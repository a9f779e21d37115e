//! The one loop: observe, plan, execute.

mod deadlines;
mod execute;
mod observe;
mod probe;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use deadlines::Deadlines;
pub use deadlines::describe;
use serde_json::json;

use super::cluster::api;
use super::cluster::api::ApiAccess;
use super::machine::kept_record;
use super::model::observation::{EndpointKind, Evidence, Observation, Policy, Shared};
use super::model::reason::Check;
use super::model::record::{Phase, Record};
use super::model::state::State;
use super::model::wait::Wait;
use super::plan;
use super::plan::{Ending, Goal, Plan, Step};
use crate::etcd;
use crate::etcd::{Cluster, ErrorKind};
use crate::kube::Client;
use crate::kubeadm::{Component, PKI};
use crate::node::control_plane;
use crate::node::control_plane::ABORTED;
use crate::report::Report;

const API_TIMEOUT: Duration = Duration::from_secs(10);
/// No handoff has this many steps.
const LONGEST_FORECAST: usize = 50;

pub struct Run<'a> {
    report: &'a Report,
    goal: Goal,
    pub cluster: Cluster,
    /// `None` anywhere but on the first machine.
    pub state: Option<State>,
    pub policy: Policy,
    pub evidence: Evidence,
    pub deadlines: Deadlines,
    /// The record that `prekubeadm` is to write.
    pub draft: Option<Record>,
    /// The latest observation with a quorum.
    pub last: Option<Observation>,
    local_api: RefCell<Option<(Instant, Client)>>,
    /// With whether it succeeded.
    last_step: Option<(Step, bool)>,
    last_commit: Option<(Instant, u64)>,
    kubeadm_seen: bool,
}

pub enum Turn {
    Acted,
    /// Call [`Run::pause`] before the next turn.
    Waiting(Wait, String),
    Ended(Ending),
}

/// The cluster of the first machine's handoff. With `keep_in`, the temporary certificate is kept there.
pub fn cluster_of(state: &State, keep_in: Option<&Path>) -> Result<Cluster> {
    let credentials = crate::handoff::machine::state_file::etcd_credentials(
        &state.credentials,
        &state.kubeadm.pki,
        keep_in,
    )?;
    // Our own member first: a legacy one whose data was emptied answers under the same cluster ID.
    let endpoints = [&state.node.client_url].into_iter().chain(&state.endpoints).cloned().collect();
    Ok(Cluster::new(endpoints, credentials).expecting(state.cluster_id))
}

impl<'a> Run<'a> {
    pub fn new(report: &'a Report, goal: Goal, cluster: Cluster, state: Option<State>) -> Result<Self> {
        let has_vip = control_plane::in_service(Component::KubeVip)? || ABORTED.holds(Component::KubeVip)?;
        let likely_kind = if has_vip { EndpointKind::Vip } else { EndpointKind::Balancer };
        let endpoint_kind = state.as_ref().and_then(|state| state.endpoint_kind).unwrap_or(likely_kind);
        let waived: BTreeSet<Check> = state.iter().flat_map(|state| state.waived.clone()).collect();
        let fresh_snapshot = state.as_ref().is_some_and(|state| state.snapshot_directory.is_none());
        Ok(Self {
            report,
            goal,
            cluster,
            policy: Policy { endpoint_kind, waived },
            evidence: Evidence { fresh_snapshot, ..Evidence::default() },
            deadlines: Deadlines::new(state.as_ref()),
            state,
            draft: None,
            last: None,
            local_api: RefCell::default(),
            last_step: None,
            last_commit: None,
            kubeadm_seen: false,
        })
    }

    /// Forgets what this run has established, since someone else may have acted meanwhile.
    pub fn start_over(&mut self, state: State) {
        self.evidence =
            Evidence { fresh_snapshot: state.snapshot_directory.is_none(), ..Evidence::default() };
        self.deadlines = Deadlines::new(Some(&state));
        self.policy.endpoint_kind = state.endpoint_kind.unwrap_or(self.policy.endpoint_kind);
        (self.state, self.last_step) = (Some(state), None);
    }

    pub async fn until_ended(&mut self) -> Result<Ending> {
        loop {
            let started = Instant::now();
            match self.turn().await? {
                Turn::Acted => {}
                Turn::Waiting(wait, detail) => self.pause(wait, &detail, started).await?,
                Turn::Ended(ending) => return Ok(ending),
            }
        }
    }

    pub async fn turn(&mut self) -> Result<Turn> {
        let mut observation = self.observe().await?;
        let step = match self.decide(&mut observation).await {
            Plan::Do(step) => step,
            Plan::Wait(wait, detail) => return Ok(Turn::Waiting(wait, detail)),
            Plan::Refuse(refusal) => return Err(refusal.into()),
            Plan::Done(ending) => return Ok(Turn::Ended(ending)),
            Plan::Look(probe) => anyhow::bail!("{probe:?} was left unanswered"),
        };

        let (name, started) = (step.name(), Instant::now());
        let previous = self.last_step.replace((step.clone(), false)).filter(|(last, _)| *last == step);
        if previous.is_none() {
            tracing::info!(step = name, phase = self.phase().map(<&str>::from), "{step}");
        }
        if let Err(error) = self.execute(&step, &observation).await {
            let wait =
                cause_to_wait(&step, &error).ok_or_else(|| anyhow::anyhow!("cannot {step}: {error:#}"))?;
            return Ok(Turn::Waiting(wait, format!("cannot {step}: {error:#}")));
        }
        if crate::crash_point::loses_reply(&name) {
            return Ok(Turn::Waiting(Wait::Retry, format!("cannot {step}: the reply was lost")));
        }
        self.report.step_took(&name, started.elapsed());
        crate::crash_point::after(&name);
        self.last_step = Some((step.clone(), true));
        // A step that succeeds without effect must not spin for ever.
        if previous.is_some_and(|(_, succeeded)| succeeded) {
            return Ok(Turn::Waiting(Wait::Retry, format!("tried to {step}, without effect")));
        }
        self.deadlines.restart();
        Ok(Turn::Acted)
    }

    /// Sleeps between two turns. The time since `turn_began` counts as waiting.
    pub async fn pause(&mut self, wait: Wait, detail: &str, turn_began: Instant) -> Result<()> {
        let outcome = self.deadlines.pause(wait, detail).await;
        self.report.waited(wait.into(), turn_began.elapsed());
        match (outcome, wait) {
            (Ok(()), _) => {}
            (Err(timed_out), Wait::Retry | Wait::EtcdSettling) => return Err(timed_out.into()),
            (Err(timed_out), _) => {
                tracing::info!("{timed_out}");
                self.evidence.expired.insert(wait, detail.into());
            }
        }
        Ok(())
    }

    /// What the loop would do if every step worked, up to its first wait, refusal or ending.
    pub async fn forecast(&mut self) -> Result<(Vec<Step>, Plan)> {
        let mut observation = self.observe().await?;
        let (evidence, mut steps) = (self.evidence.clone(), Vec::new());
        let end = loop {
            match self.decide(&mut observation).await {
                Plan::Do(step) if steps.len() < LONGEST_FORECAST => {
                    plan::assume_done(&step, self.draft.as_ref(), &mut observation, &mut self.evidence);
                    steps.push(step);
                }
                end => break end,
            }
        };
        self.evidence = evidence;
        Ok((steps, end))
    }

    /// Prints the forecast, for `--dry-run`.
    pub async fn rehearse(&mut self) -> Result<()> {
        let (steps, end) = self.forecast().await?;
        let entry = |step: &Step| json!({"step": step.name(), "description": step.to_string()});
        self.report.set("plan", steps.iter().map(entry).collect::<Vec<_>>());
        self.report.say(if steps.is_empty() {
            "Nothing was changed."
        } else {
            "Nothing was changed. A real run would:"
        });
        for (index, step) in steps.iter().enumerate() {
            self.report.say(format_args!("{:3}. {step}", index + 1));
        }
        match end {
            Plan::Refuse(refusal) => return Err(refusal.into()),
            Plan::Wait(wait, detail) => {
                let what = deadlines::describe(wait, &detail);
                self.report.say(format_args!("It would then wait for {what}."));
                self.report.set("waitingFor", what);
            }
            _ => {}
        }
        Ok(())
    }

    async fn decide(&mut self, observation: &mut Observation) -> Plan {
        loop {
            match plan::plan(self.goal, observation, &self.evidence, &self.policy) {
                Plan::Look(probe) => {
                    let answer = self.probe(probe, observation).await.map_err(|error| format!("{error:#}"));
                    tracing::debug!("{probe:?}: {answer:?}");
                    observation.probes.insert(probe, answer);
                }
                plan => return plan,
            }
        }
    }

    /// This handoff's record, as last seen.
    pub fn record(&self) -> Option<&Record> {
        let (record, _) = self.last.as_ref()?.etcd.as_ref().ok()?.record.as_ref()?;
        self.state.as_ref().is_none_or(|state| state.attempt == record.attempt).then_some(record)
    }

    pub fn phase(&self) -> Option<Phase> {
        self.record().map(|record| record.phase)
    }

    pub fn view(&self) -> Option<&etcd::View> {
        Some(&self.last.as_ref()?.etcd.as_ref().ok()?.view)
    }

    pub fn abort_reason(&self) -> &str {
        self.state.as_ref().and_then(|state| state.abort_reason.as_deref()).unwrap_or(plan::ABORT_WAS_ASKED)
    }

    fn first_machine(&self) -> Result<&State> {
        self.state.as_ref().context("only the first machine can do this")
    }

    pub fn update_state(&mut self, change: impl FnOnce(&mut State)) -> Result<()> {
        let mut state = self.first_machine()?.clone();
        change(&mut state);
        if self.state.as_ref() != Some(&state) {
            self.state.insert(state).save()?;
        }
        Ok(())
    }

    fn pki(&self) -> PathBuf {
        self.state.as_ref().map_or(PKI.into(), |state| state.kubeadm.pki.clone())
    }

    fn local_api(&self) -> Result<Client> {
        let mut cached = self.local_api.borrow_mut();
        if let Some((_, client)) = cached.as_ref().filter(|(made, _)| made.elapsed() < api::LIFETIME / 2) {
            return Ok(client.clone());
        }
        let client =
            ApiAccess::find(&self.pki())?.client(self.first_machine()?.node.api_server(), API_TIMEOUT)?;
        Ok(cached.insert((Instant::now(), client)).1.clone())
    }

    fn record_to_restore(&self, shared: &Shared) -> Result<Option<Record>> {
        match &shared.record {
            Some((record, _)) => Ok(Some(record.clone())),
            None => kept_record::load(self.first_machine()?.attempt),
        }
    }

    fn legacy_apis(&self, record: &Record) -> Result<Vec<Client>> {
        Ok(ApiAccess::find(&self.pki())?.clients(&record.legacy.api_servers, API_TIMEOUT))
    }
}

/// What to wait for before trying a failed step again, unless that is of no use.
fn cause_to_wait(step: &Step, error: &anyhow::Error) -> Option<Wait> {
    match error.downcast_ref::<etcd::Error>() {
        Some(error) if error.kind == ErrorKind::Unsettled => Some(Wait::EtcdSettling),
        Some(error) if error.is_transient() => Some(Wait::Retry),
        // The new member's alarm may be back before the record could change; the planner disarms it again.
        Some(error) => {
            (error.kind == ErrorKind::NoSpace && *step == Step::Enter(Phase::Aborting)).then_some(Wait::Retry)
        }
        None => matches!(step, Step::CleanKubeadmConfig | Step::PublishResult | Step::RestoreObjects)
            .then_some(Wait::Retry),
    }
}
