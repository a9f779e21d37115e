//! The loop of a handoff: observe, plan, execute.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::deadlines::Deadlines;
use super::execute::Executor;
use super::observe::Observer;
use super::probe;
use super::site::Site;
use crate::etcd::{self, Cluster, ErrorKind};
use crate::handoff::cluster::store::{self, Overtaken};
use crate::handoff::model::facts::{Command, Facts, Orders, Progress};
use crate::handoff::model::group::{FinishFlags, Group, PlaceClaim, RunId};
use crate::handoff::model::history::News;
use crate::handoff::model::next::{Action, Delay, Next};
use crate::handoff::model::observation::Policy;
use crate::handoff::model::record::{AttemptId, Phase, Record};
use crate::handoff::model::state::LocalState;
use crate::handoff::model::step::{Ending, Goal, Step};
use crate::handoff::model::wait::Wait;
use crate::handoff::plan::{group, machine, opening};
use crate::kubeadm::Component;
use crate::node::shelf::{self, ABORTED};
use crate::refusal::Refused;
use crate::report::Report;
use crate::{crash_point, random, text, transient};

const LAST_ENTRY_TIMEOUT: Duration = Duration::from_secs(2);
const QUORUM: Delay = Delay::Machine(Wait::Quorum);
const RETRY: Delay = Delay::Machine(Wait::Retry);
const SETTLING: Delay = Delay::Machine(Wait::EtcdSettling);

pub struct Run<'a> {
    pub site: Site<'a>,
    pub orders: Orders,
    pub progress: Progress,
    pub deadlines: Deadlines,
    observer: Observer,
    /// The latest with a quorum.
    last: Option<Facts>,
    /// With whether it succeeded.
    last_action: Option<(Action, bool)>,
}

pub enum Turn {
    Acted,
    /// Call [`Run::pause`] before the next turn.
    Waiting(Delay, String),
    Ended(Ending),
}

fn orders_from(command: Command, memory: Option<&LocalState>) -> Result<(Orders, Deadlines)> {
    let state = memory;
    let has_kube_vip = shelf::in_service(Component::KubeVip)? || ABORTED.holds(Component::KubeVip)?;
    let endpoint_kind = opening::endpoint_kind(state.and_then(|state| state.endpoint_kind), has_kube_vip);
    let deadlines = Deadlines::new(state, endpoint_kind);
    let orders = Orders {
        command,
        policy: Policy {
            endpoint_kind,
            waived: state.map(|state| state.waived.0.clone()).unwrap_or_default(),
        },
        wants_snapshot: state.is_none_or(|state| state.snapshot_directory.is_some()),
        proof_lifetime: deadlines.proof_lifetime(),
        follows: memory.and_then(|memory| memory.follows),
        retries: memory.and_then(|memory| memory.retries),
        seat: memory.and_then(|memory| memory.seat),
        run: RunId(u32::from_be_bytes(random::bytes()?)),
        wishes: FinishFlags::default(),
        leaver: None,
    };
    Ok((orders, deadlines))
}

impl<'a> Run<'a> {
    pub fn new(
        report: &'a Report,
        command: Command,
        cluster: Cluster,
        memory: Option<LocalState>,
    ) -> Result<Self> {
        let (orders, deadlines) = orders_from(command, memory.as_ref())?;
        let (progress, observer) = Default::default();
        let site = Site::new(report, cluster, memory);
        Ok(Self { site, orders, progress, deadlines, observer, last: None, last_action: None })
    }

    /// Records an abort of this attempt, and leaves the rest to whoever is at work. A new machine gives its `seat`.
    pub fn to_record_an_abort(
        report: &'a Report,
        cluster: Cluster,
        attempt: AttemptId,
        seat: Option<PlaceClaim>,
    ) -> Result<Self> {
        let mut run = Self::new(report, Command::AskToAbort, cluster, None)?;
        (run.progress.attempt, run.orders.seat) = (Some(attempt), seat);
        Ok(run)
    }

    /// Forgets what this run has established, since someone else may have acted meanwhile.
    pub fn start_over(&mut self, memory: LocalState) -> Result<()> {
        (self.orders, self.deadlines) = orders_from(self.orders.command, Some(&memory))?;
        (self.site.memory, self.progress, self.last_action) = (Some(memory), Progress::default(), None);
        self.site.lead = None;
        Ok(())
    }

    /// Gives every wait its time again. Unequal hashes stay, or the database would be hashed for ever.
    pub fn try_again(&mut self) {
        self.progress.expired.clear();
        self.deadlines.restart();
        self.last_action = None;
    }

    pub async fn until_ended(&mut self) -> Result<Ending> {
        let ending = self.take_turns().await;
        self.step_down(ending.as_ref().err()).await;
        if let Ok(Err(error)) = tokio::time::timeout(LAST_ENTRY_TIMEOUT, self.log_the_rest()).await {
            tracing::debug!("cannot add to the handoff's log: {error:#}");
        }
        ending
    }

    /// What this run has found since it last wrote the record.
    async fn log_the_rest(&self) -> Result<()> {
        let goes_on = |record: &&Record| !matches!(record.phase, Phase::Complete | Phase::Aborting);
        let Some((record, view)) = self.record().filter(goes_on).zip(self.view()) else { return Ok(()) };
        let entry = self.site.log_entry((record.attempt, None), &self.orders, &self.progress, view)?;
        // The waivers of an abort say nothing of the handoff that completes.
        if entry.news == News::default() || self.orders.command.goal() == Goal::Abort {
            return Ok(());
        }
        store::note(&self.site.cluster.member(view.source)?, store::logged(&entry)?).await
    }

    /// Lets another machine drive. After a failure it says why, so that the others do not just meet the same.
    pub async fn step_down(&mut self, failure: Option<&anyhow::Error>) {
        if let Some(error) = failure.filter(|_| self.site.lead.is_some())
            && let Ok(facts) = self.observe().await
        {
            let refusal = error.downcast_ref::<Refused>().and_then(|all| all.0.first().cloned());
            let cause = refusal.ok_or_else(|| text::causes(error.as_ref()));
            if let Some(action) = group::after_a_failure(&facts, &self.progress, &self.orders, cause) {
                let _ = self.act(action, &facts).await;
                let _ = self.observe().await;
            }
        }
        self.site.resign().await;
    }

    async fn take_turns(&mut self) -> Result<Ending> {
        loop {
            let started = Instant::now();
            match self.turn().await? {
                Turn::Acted => {}
                Turn::Waiting(delay, detail) => self.pause(delay, &detail, started).await?,
                Turn::Ended(ending) => return Ok(ending),
            }
        }
    }

    pub async fn turn(&mut self) -> Result<Turn> {
        let mut facts = self.observe().await?;
        match self.decide(&mut facts, self.site.report).await {
            Next::Do(action) => self.act(action, &facts).await,
            Next::Wait(delay, detail) => {
                self.progress.waits_for(delay, &facts);
                self.last_action
                    .take_if(|_| facts.annex.group.is_some() && !matches!(delay, Delay::NewApiServer));
                Ok(Turn::Waiting(delay, detail))
            }
            Next::Refuse(refusal) => Err(refusal.into()),
            Next::Done(ending) => Ok(Turn::Ended(ending)),
            open => anyhow::bail!("{open:?} was left unanswered"),
        }
    }

    pub async fn observe(&mut self) -> Result<Facts> {
        let facts = self.observer.observe(&mut self.site, self.orders.command).await?;
        self.progress.saw(&facts);
        if facts.shared().is_some() {
            self.last = Some(facts.clone());
            self.deadlines.wishes = self.group().and_then(Group::wishes).cloned().unwrap_or_default();
            self.site.report.set("phase", self.phase());
        }
        Ok(facts)
    }

    /// For a command that must see the cluster before its first step. At the deadline, the planner refuses next.
    pub async fn look_with_a_quorum(&mut self) -> Result<()> {
        while !self.progress.expired.contains_key(&QUORUM) {
            let began = Instant::now();
            let Err(cause) = self.observe().await?.observation.etcd else { break };
            self.pause(QUORUM, &cause, began).await?;
        }
        Ok(())
    }

    /// For a command that must read the record before it can give its orders.
    pub async fn first_look(&mut self) -> Result<Facts> {
        let facts = self.observe().await?;
        match &facts.observation.etcd {
            Ok(_) => Ok(facts),
            Err(cause) => Err(machine::no_quorum(cause).into()),
        }
    }

    /// Plans until the planner has no more questions, and gives its warnings to `report`.
    pub async fn decide(&mut self, facts: &mut Facts, report: impl Into<Option<&Report>>) -> Next {
        let report = report.into();
        loop {
            match group::plan(facts, &self.progress, &self.orders) {
                Next::Look(question) => {
                    let answer = probe::answer(&self.site, question, facts)
                        .await
                        .map_err(|error| format!("{error:#}"));
                    tracing::debug!("{question:?}: {answer:?}");
                    facts.note_answer(question, answer);
                }
                Next::Consider(concern, warning) => {
                    self.progress.considered.insert(concern);
                    report.zip(warning).into_iter().for_each(|(report, warning)| report.warn(warning));
                }
                next => return next,
            }
        }
    }

    async fn act(&mut self, action: Action, facts: &Facts) -> Result<Turn> {
        let (name, started) = (action.name(), Instant::now());
        let previous = self.last_action.replace((action.clone(), false)).filter(|(last, _)| *last == action);
        if previous.is_none() {
            tracing::info!(step = name, phase = self.phase().map(<&str>::from), "{action}");
        }
        crash_point::after(&format!("before-{name}"));
        let shared = facts.shared().context("etcd has no quorum")?;
        let (site, progress, orders) = (&mut self.site, &mut self.progress, &self.orders);
        if let Err(error) = (Executor { site, progress, orders, facts, shared }).execute(&action).await {
            let failure = format!("cannot {action}: {error:#}");
            let delay = cause_to_wait(&action, &error).with_context(|| failure.clone())?;
            return Ok(Turn::Waiting(delay, failure));
        }
        if crash_point::loses_reply(&name) {
            return Ok(Turn::Waiting(RETRY, format!("cannot {action}: the reply was lost")));
        }
        self.site.report.step_took(&name, started.elapsed());
        crash_point::after(&name);
        self.last_action = Some((action.clone(), true));
        match previous {
            // Trying again is part of a wait.
            Some(_) if matches!(action, Action::TryApiServer | Action::TryApiServers(_)) => {}
            // A step that succeeds without effect must not spin for ever.
            Some((_, true)) => return Ok(Turn::Waiting(RETRY, format!("tried to {action}, without effect"))),
            _ => self.deadlines.restart(),
        }
        Ok(Turn::Acted)
    }

    /// Sleeps between two turns. The time since `turn_began` counts as waiting.
    pub async fn pause(&mut self, delay: Delay, detail: &str, turn_began: Instant) -> Result<()> {
        let outcome = self.deadlines.pause(delay, detail).await;
        self.site.report.waited(delay.name(), turn_began.elapsed());
        match (outcome, delay) {
            (Ok(()), _) => {}
            (Err(timed_out), RETRY | SETTLING) => return Err(timed_out.into()),
            (Err(timed_out), _) => {
                tracing::info!("{timed_out}");
                self.progress.expired.insert(delay, detail.into());
            }
        }
        Ok(())
    }

    /// This handoff's record, as last seen.
    pub fn record(&self) -> Option<&Record> {
        let attempt = self.site.state().map(|state| state.attempt).or(self.progress.attempt);
        self.last.as_ref()?.record().filter(|record| Some(record.attempt) == attempt)
    }

    /// The rest of that record.
    pub fn group(&self) -> Option<&Group> {
        self.record().and(self.last.as_ref()?.annex.group.as_ref())
    }

    pub fn last_look(&self) -> Option<&Facts> {
        self.last.as_ref()
    }

    pub fn phase(&self) -> Option<Phase> {
        self.record().map(|record| record.phase)
    }

    pub fn view(&self) -> Option<&etcd::View> {
        Some(&self.last.as_ref()?.shared()?.view)
    }

    pub fn abort_reason(&self) -> &str {
        self.site.state().and_then(|state| state.abort_reason.as_deref()).unwrap_or(machine::ABORT_WAS_ASKED)
    }
}

/// What to wait for before trying a failed action again, unless that is of no use.
fn cause_to_wait(action: &Action, error: &anyhow::Error) -> Option<Delay> {
    let is_abort =
        matches!(action, Action::DisarmAndAbort(_) | Action::Machine(Step::Enter(Phase::Aborting)));
    match error.downcast_ref::<etcd::Error>().map(|error| error.kind) {
        Some(ErrorKind::Unsettled) => Some(SETTLING),
        // An alarm came before the record could change; the planner sees it next.
        Some(ErrorKind::NoSpace)
            if is_abort
                || matches!(action, Action::WriteRoster(_) | Action::Amend(..) | Action::TakeLead) =>
        {
            Some(RETRY)
        }
        _ => (error.is::<Overtaken>() || transient::may_pass(error)).then_some(RETRY),
    }
}
