//! The loop of a handoff: observe, plan, execute.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::etcd::{self, Cluster, ErrorKind};
use clients::kubeadm::Component;
use clients::{crash_point, random, transient};
use planner::handoff::model::history::Additions;
use planner::handoff::model::reason::{self, ABORT_WAS_ASKED};
use planner::handoff::model::{
    AttemptId, Command, Ending, EtcdState, FinishFlags, Goal, LocalState, Next, Observation, Phase,
    PlaceClaim, Record, RunId, RunOptions, RunState, Step, Wait,
};
use planner::handoff::plan::{after_a_failure, plan, start};
use planner::refusal::Refused;
use planner::text;

use super::deadlines::Deadlines;
use super::execute::Executor;
use super::host::Host;
use super::observe::Observer;
use super::probe;
use crate::handoff::cluster::changes::{Changes, IDLE};
use crate::handoff::cluster::store::{self, Conflict};
use crate::node::manifests::{self, ABORTED, STOPPED};
use crate::output::report::Report;

/// A guardian must notice even a brief outage while the handoff can go on by itself.
const POLL_WHILE_FINISHING_EVERY: Duration = Duration::from_millis(500);
const LAST_ENTRY_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Run<'a> {
    pub host: Host<'a>,
    pub options: RunOptions,
    pub state: RunState,
    pub deadlines: Deadlines,
    observer: Observer,
    changes: Changes,
    /// The latest observation of etcd that had a quorum.
    last: Option<EtcdState>,
    /// The latest step, and whether it succeeded.
    last_step: Option<(Step, bool)>,
}

pub enum Turn {
    Acted,
    /// Call [`Run::pause`] before the next turn.
    Waiting(Wait, String),
    Ended(Ending),
}

fn options_from(command: Command, state: Option<&LocalState>) -> Result<(RunOptions, Deadlines)> {
    let has_kube_vip = manifests::in_service(Component::KubeVip)?
        || ABORTED.holds(Component::KubeVip)?
        || STOPPED.holds(Component::KubeVip)?;
    let endpoint_kind = start::endpoint_kind(state.and_then(|state| state.endpoint_kind), has_kube_vip);
    let deadlines = Deadlines::new(state, endpoint_kind);
    let options = RunOptions {
        command,
        id: RunId(u32::from_be_bytes(random::bytes()?)),
        endpoint_kind,
        waived: state.map(|state| state.waived.clone()).unwrap_or_default(),
        wants_snapshot: state.is_none_or(|state| state.snapshot_directory.is_some()),
        proof_lifetime: deadlines.proof_lifetime(),
        follows: state.and_then(|state| state.follows),
        retries: state.and_then(|state| state.retries),
        claim: state.map(LocalState::claim),
        flags: FinishFlags::default(),
        leaver: None,
    };
    Ok((options, deadlines))
}

impl<'a> Run<'a> {
    pub fn new(
        report: &'a Report,
        command: Command,
        cluster: Cluster,
        state: Option<LocalState>,
    ) -> Result<Self> {
        let (options, deadlines) = options_from(command, state.as_ref())?;
        let host = Host::new(report, cluster, state);
        let (state, observer, changes) = Default::default();
        Ok(Self { host, options, state, deadlines, observer, changes, last: None, last_step: None })
    }

    /// A run that only records an abort of `attempt`, for another run to carry out. A new machine gives its
    /// `claim`.
    pub fn to_record_an_abort(
        report: &'a Report,
        cluster: Cluster,
        attempt: AttemptId,
        claim: Option<PlaceClaim>,
    ) -> Result<Self> {
        let mut run = Self::new(report, Command::AskToAbort, cluster, None)?;
        (run.state.attempt, run.options.claim) = (Some(attempt), claim);
        Ok(run)
    }

    /// Forgets what this run has established, since someone else may have acted meanwhile.
    pub fn start_over(&mut self, state: LocalState) -> Result<()> {
        (self.options, self.deadlines) = options_from(self.options.command, Some(&state))?;
        (self.host.state, self.state, self.last_step) = (Some(state), RunState::default(), None);
        self.host.driver_key = None;
        Ok(())
    }

    /// Restarts every deadline. Unequal hashes are kept, or the database would be hashed again and again.
    pub fn try_again(&mut self) {
        self.state.expired.clear();
        self.deadlines.restart();
        self.last_step = None;
    }

    pub async fn until_ended(&mut self) -> Result<Ending> {
        let ending = self.take_turns().await;
        self.step_down(ending.as_ref().err()).await;
        if let Ok(Err(error)) = tokio::time::timeout(LAST_ENTRY_TIMEOUT, self.flush_log()).await {
            tracing::debug!("cannot add to the handoff's log: {error:#}");
        }
        ending
    }

    /// Logs the warnings, waivers and proof that came after this run last wrote the record.
    async fn flush_log(&self) -> Result<()> {
        let goes_on = |record: &&Record| !matches!(record.phase, Phase::Complete | Phase::Aborting);
        let Some((record, view)) = self.record().filter(goes_on).zip(self.view()) else { return Ok(()) };
        let entry = self.host.log_entry((record.attempt, None), &self.options, &self.state, view)?;
        // An abort's waivers are not logged, since they do not apply to a handoff that goes on to complete.
        if entry.additions == Additions::default() || self.options.command.is_abort() {
            return Ok(());
        }
        store::note(&self.host.cluster.member(view.source)?, store::logged(&entry)?).await
    }

    /// Gives up the driver's key. A failure is recorded first, so that the next driver does not repeat it.
    pub async fn step_down(&mut self, failure: Option<&anyhow::Error>) {
        if let Some(error) = failure.filter(|_| self.host.driver_key.is_some())
            && let Ok(observation) = self.observe().await
        {
            let refusal = error.downcast_ref::<Refused>().and_then(|all| all.0.first().cloned());
            let cause = refusal.ok_or_else(|| text::causes(error.as_ref()));
            if let Some(step) = after_a_failure(&observation, &self.state, &self.options, cause) {
                let _ = self.act(step, &observation).await;
                let _ = self.observe().await;
            }
        }
        self.host.resign().await;
    }

    async fn take_turns(&mut self) -> Result<Ending> {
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
        match self.decide(&mut observation).await {
            Next::Do(step) => self.act(step, &observation).await,
            Next::Wait(wait, detail) => {
                self.state.waits_for(wait);
                self.last_step.take_if(|_| wait != Wait::NewApiServer);
                Ok(Turn::Waiting(wait, detail))
            }
            Next::Refuse(refusal) => Err(refusal.into()),
            Next::Done(ending) => Ok(Turn::Ended(ending)),
            open => anyhow::bail!("{open:?} was left unanswered"),
        }
    }

    pub async fn observe(&mut self) -> Result<Observation> {
        let observation = self.observer.observe(&mut self.host, self.options.command).await?;
        self.state.saw(&observation);
        if let Ok(etcd) = &observation.etcd {
            self.last = Some(etcd.clone());
            self.deadlines.flags =
                self.record().and_then(|record| record.group.flags()).cloned().unwrap_or_default();
            self.host.report.set("phase", self.phase());
        }
        Ok(observation)
    }

    /// Waits for a quorum before the first step. After a timeout it returns too, and the planner then refuses.
    pub async fn wait_for_a_quorum(&mut self) -> Result<()> {
        while !self.state.expired.contains_key(&Wait::Quorum) {
            let began = Instant::now();
            let Err(cause) = self.observe().await?.etcd else { break };
            self.pause(Wait::Quorum, &cause, began).await?;
        }
        Ok(())
    }

    /// Observes, and refuses without a quorum: for a command whose options depend on the record.
    pub async fn observe_or_refuse(&mut self) -> Result<Observation> {
        let observation = self.observe().await?;
        match &observation.etcd {
            Ok(_) => Ok(observation),
            Err(cause) => Err(reason::no_quorum(cause).into()),
        }
    }

    /// Plans until the planner has no more questions, and reports its warnings.
    pub async fn decide(&mut self, observation: &mut Observation) -> Next {
        loop {
            match plan(observation, &self.state, &self.options) {
                Next::Ask(probe) if let Ok(etcd) = &observation.etcd => {
                    let answer =
                        probe::answer(&self.host, probe, etcd, &mut self.state.signs, &self.options).await;
                    let answer = answer.map_err(|error| format!("{error:#}"));
                    tracing::debug!("{probe:?}: {answer:?}");
                    observation.answers.insert(probe, answer);
                }
                Next::Warn(kind, warning) => {
                    self.state.considered.insert(kind);
                    warning.into_iter().for_each(|warning| self.host.report.warn(warning));
                }
                next => return next,
            }
        }
    }

    async fn act(&mut self, step: Step, observation: &Observation) -> Result<Turn> {
        let (name, started) = (step.name(), Instant::now());
        let previous = self.last_step.replace((step.clone(), false)).filter(|(last, _)| *last == step);
        if previous.is_none() {
            tracing::info!(step = name, phase = self.phase().map(<&str>::from), "{step}");
        }
        crash_point::after(&format!("before-{name}"));
        let etcd = observation.with_quorum().context("etcd has no quorum")?;
        let (host, run, options) = (&mut self.host, &mut self.state, &self.options);
        if let Err(error) = (Executor { host, run, options, etcd }).execute(&step).await {
            let failure = format!("cannot {step}: {error:#}");
            let wait = cause_to_wait(&step, &error).with_context(|| failure.clone())?;
            return Ok(Turn::Waiting(wait, failure));
        }
        if crash_point::loses_reply(&name) {
            return Ok(Turn::Waiting(Wait::Retry, format!("cannot {step}: the reply was lost")));
        }
        self.host.report.step_took(&name, started.elapsed());
        crash_point::after(&name);
        self.last_step = Some((step.clone(), true));
        match previous {
            // A repeated trial counts against the wait for the new API server, so the deadlines run on.
            Some(_) if matches!(step, Step::TryApiServers(_)) => {}
            // A step that succeeds without effect must not spin for ever.
            Some((_, true)) => {
                return Ok(Turn::Waiting(Wait::Retry, format!("tried to {step}, without effect")));
            }
            _ => self.deadlines.restart(),
        }
        Ok(Turn::Acted)
    }

    /// Sleeps between two turns. The time since `turn_began` counts as waiting.
    pub async fn pause(&mut self, wait: Wait, detail: &str, turn_began: Instant) -> Result<()> {
        if wait == Wait::Operator {
            return self.idle().await;
        }
        let outcome = self.deadlines.pause(wait, detail).await;
        self.host.report.waited(wait.name(), turn_began.elapsed());
        match (outcome, wait) {
            (Ok(()), _) => {}
            (Err(timed_out), Wait::Retry | Wait::EtcdSettling) => return Err(timed_out.into()),
            (Err(timed_out), _) => {
                tracing::info!("{timed_out}");
                self.state.expired.insert(wait, detail.into());
            }
        }
        Ok(())
    }

    async fn idle(&mut self) -> Result<()> {
        self.deadlines.restart();
        let is_finishing = |it: &Record| it.group.goal() == Some(Goal::Finish) && it.group.setback.is_none();
        let limit = if self.record().is_some_and(is_finishing) { POLL_WHILE_FINISHING_EVERY } else { IDLE };
        let etcd = self.host.cluster.member(self.view().context("etcd has no quorum")?.source)?;
        self.changes.wait(&etcd, store::PREFIX, limit).await;
        Ok(())
    }

    /// This machine's attempt, or on any other node the one that this run has seen.
    pub fn attempt(&self) -> Option<AttemptId> {
        self.host.state.as_ref().map(|state| state.attempt).or(self.state.attempt)
    }

    /// This handoff's record, as last seen.
    pub fn record(&self) -> Option<&Record> {
        self.last.as_ref()?.keys.record.as_ref().filter(|record| Some(record.attempt) == self.attempt())
    }

    /// The state of etcd when it last had a quorum.
    pub fn etcd(&self) -> Option<&EtcdState> {
        self.last.as_ref()
    }

    pub fn phase(&self) -> Option<Phase> {
        self.record().map(|record| record.phase)
    }

    pub fn view(&self) -> Option<&etcd::View> {
        Some(&self.last.as_ref()?.view)
    }

    pub fn abort_reason(&self) -> &str {
        self.host.state.as_ref().and_then(|state| state.abort_reason.as_deref()).unwrap_or(ABORT_WAS_ASKED)
    }
}

/// What to wait for before retrying a failed step. `None` if a retry cannot help.
fn cause_to_wait(step: &Step, error: &anyhow::Error) -> Option<Wait> {
    match error.downcast_ref::<etcd::Error>().map(|error| error.kind) {
        Some(ErrorKind::Unsettled) => Some(Wait::EtcdSettling),
        // An alarm came before the record could change; the planner sees it next.
        Some(ErrorKind::NoSpace)
            if matches!(step, Step::WriteRoster(_) | Step::Amend(..) | Step::BecomeDriver) =>
        {
            Some(Wait::Retry)
        }
        _ => (error.is::<Conflict>() || transient::may_pass(error)).then_some(Wait::Retry),
    }
}
