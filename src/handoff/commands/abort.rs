//! `abort`: back to the legacy cluster, or one machine out of several, from any node.

use std::time::Duration;

use anyhow::{Result, bail};

use super::abort_summary::{self, Before};
use super::certificate::TemporaryCertificate;
use super::flags::{ApiServerFlags, Overrides};
use super::reach::Reach;
use super::{advice, endings, pending_abort, places};
use crate::etcd::Cluster;
use crate::handoff::cluster::admission;
use crate::handoff::cluster::store::{self, Seen};
use crate::handoff::engine::{self, Run};
use crate::handoff::machine::state_file;
use crate::handoff::model::annex::ClosedAdmission;
use crate::handoff::model::facts::Command;
use crate::handoff::model::group::FinishFlags;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{self, AttemptId, Phase, Record};
use crate::handoff::model::state::LocalState;
use crate::handoff::model::step::Ending;
use crate::handoff::plan::opening::{self, Aborting};
use crate::kubeadm::{block, init_config};
use crate::node::lock::{self, Lock};
use crate::refusal::Refused;
use crate::report::{Outcome, Report};

/// The guardian holds the lock for moments, and a `postkubeadm` that waits holds it for minutes.
const BRIEF_LOCK: Duration = Duration::from_secs(3);
const HAS_LEFT: &str =
    "this machine has left its handoff; if that goes on without it, abort it from another node";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Take out only this new machine, dead or alive, by its name or its address, and free its place
    #[arg(long, value_name = "NAME")]
    pub machine: Option<String>,
    /// Afterwards let any machine begin another handoff, as `open-gate --retry` does under Cluster API
    #[arg(long, conflicts_with_all = ["machine", "dry_run", "cluster"])]
    pub reopen: bool,
    #[command(flatten)]
    pub overrides: Overrides,
    /// Print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub reach: Reach,
    #[command(flatten)]
    pub api_server: ApiServerFlags,
}

impl Options {
    /// These flags, for the machine that is to act on them.
    pub(crate) fn wishes(&self) -> FinishFlags {
        self.overrides.with(&self.api_server)
    }
}

pub(crate) async fn run(options: Options, attempt: Option<AttemptId>, report: &Report) -> Result<Outcome> {
    let (abort, memory) = (Abort { options, attempt, report }, state_file::load()?);
    if let Some(machine) = &abort.options.machine
        && let Some(outcome) = abort.one_machine(machine, memory.clone()).await?
    {
        return Ok(outcome);
    }
    let own = memory.as_ref().filter(|state| !state.intent.has_ended());
    let attempt = attempt.or(own.map(|state| state.attempt));
    let outcome = match memory {
        Some(memory) => abort.on_a_new_machine(memory).await,
        None => abort.on_another_machine().await,
    };
    match outcome {
        // After an aborted second handoff, the first one's complete record is back.
        outcome if abort.options.reopen && outcome.as_ref().err().is_none_or(is_too_late) => {
            if abort.reopen().await? { Ok(Outcome::Done) } else { outcome }
        }
        Err(error) if !abort.options.dry_run => {
            pending_abort::leave(&error, attempt, &abort.options.reach, report).await;
            Err(error)
        }
        outcome => outcome,
    }
}

fn is_too_late(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|all| all.0.iter().all(|it| it.is(Check::TooLateToAbort)))
}

/// The end of a whole abort. One that had begun by itself has left admission open, which the operator's must not.
async fn conclude(before: Option<Before>, run: &mut Run<'_>, advice: &str) -> Result<()> {
    let facts = run.observe().await?;
    if let Some((before, shared)) = before.as_ref().zip(facts.shared())
        && facts.annex.closed_admission.is_none()
        && facts.record().is_none_or(|record| record.phase == Phase::Complete)
    {
        let (etcd, closed) =
            (run.site.cluster.member(shared.view.source)?, ClosedAdmission::by_abort_of(&before.record));
        admission::close(&etcd, Seen::of(&facts).record, &closed).await?;
        run.observe().await?;
    }
    abort_summary::show(before, run, advice).await;
    Ok(())
}

async fn current_record(state: &LocalState, report: &Report) -> Option<Record> {
    let mut run = Run::new(report, Command::Abort, engine::cluster_of(state, None).ok()?, None).ok()?;
    run.observe().await.ok()?.record().cloned()
}

struct Abort<'a> {
    options: Options,
    attempt: Option<AttemptId>,
    report: &'a Report,
}

impl<'a> Abort<'a> {
    /// `None` if it is the machine of a handoff to one, which is an abort like any other.
    async fn one_machine(&self, machine: &str, mut memory: Option<LocalState>) -> Result<Option<Outcome>> {
        let mut cluster = self.options.reach.cluster(memory.as_mut())?;
        let source = cluster.view().await?.source;
        // Without a quorum too, so that such an abort is remembered.
        let record = store::last_known_record(&cluster.member(source)?).await.ok().flatten();
        if record.is_some_and(|record| record.format == record::FORMAT && record.new_node.goes_by(machine)) {
            return Ok(None);
        }
        let mut run = Run::new(self.report, Command::Abort, cluster, None)?;
        let facts = run.first_look().await?;
        let Some(leaver) = opening::leaver(machine, facts.record(), &facts.annex)? else { return Ok(None) };

        // Its guardian does the work, unless this runs on that very machine.
        let is_this_one = |memory: &LocalState| memory.seat.is_some_and(|seat| seat.claim == leaver.claim);
        let own = memory.filter(is_this_one);
        let needs_the_lock = own.is_some() && !self.options.dry_run;
        let lock = if needs_the_lock { Lock::take(lock::RUN, BRIEF_LOCK).await.ok() } else { None };
        if let Some(mut memory) = own.filter(|_| lock.is_some() || self.options.dry_run) {
            memory.no_drain_or_pause |= self.options.api_server.no_drain_or_pause;
            run = Run::new(self.report, Command::Abort, run.site.cluster, Some(memory))?;
        }
        run.orders.leaver = Some(leaver.claim);
        self.go_back(&mut run, &format!("{} can be deleted.", leaver.node.name)).await.map(Some)
    }

    async fn on_a_new_machine(&self, mut memory: LocalState) -> Result<Outcome> {
        let is_under_way = !memory.intent.has_ended();
        if is_under_way {
            opening::require_attempt(self.attempt, memory.attempt)?;
        }
        let (_lock, recorded) = match is_under_way && !self.options.dry_run {
            true => self.take_over(&mut memory).await.map(|(lock, recorded)| (Some(lock), recorded))?,
            false => (None, None),
        };
        let mut memory = state_file::load()?.unwrap_or(memory);
        self.options.reach.amend(&mut memory)?;
        memory.no_drain_or_pause |= self.options.api_server.no_drain_or_pause;
        let state = &memory;
        let current = match state.intent {
            Intent::Completed => current_record(state, self.report).await,
            _ => None,
        };
        let machines = if memory.seat.is_some() { "the new machines" } else { "this machine" };
        let advice = format!("Delete {machines}, or run prekubeadm again.");
        match (opening::aborting(state.attempt, state.intent, current.as_ref())?, recorded) {
            (Aborting::AlreadyDone, Some((before, mut run))) => {
                conclude(before, &mut run, &advice).await.map(|()| Outcome::Done)
            }
            (Aborting::AlreadyDone, None) => {
                let state = if memory.seat.is_some() {
                    HAS_LEFT
                } else {
                    "this machine's handoff has been aborted already"
                };
                tracing::info!("nothing to do: {state}");
                Ok(Outcome::NothingToDo)
            }
            (Aborting::AsLegacyNode, _) => self.as_legacy_node(engine::cluster_of(state, None)?).await,
            (Aborting::AsFirstMachine, _) => {
                let certificate = TemporaryCertificate::unless(self.options.dry_run);
                let cluster =
                    engine::cluster_of(state, certificate.as_ref().map(TemporaryCertificate::directory))?;
                self.go_back(&mut Run::new(self.report, Command::Abort, cluster, Some(memory))?, &advice)
                    .await
            }
        }
    }

    /// Takes the lock. A run that keeps it is told through the record, and goes back by itself.
    /// If the whole handoff is being aborted in that way, this also gives what the summary needs.
    async fn take_over(&self, memory: &mut LocalState) -> Result<(Lock, Option<(Option<Before>, Run<'a>)>)> {
        if let Ok(lock) = Lock::take(lock::RUN, BRIEF_LOCK).await {
            return Ok((lock, None));
        }
        let cluster = self.options.reach.cluster(Some(memory))?;
        let mut run = Run::to_record_an_abort(self.report, cluster, memory.attempt, memory.seat)?;
        run.orders.wishes = self.options.wishes();
        run.look_with_a_quorum().await?;
        let before = Before::note(&run).await;
        run.until_ended().await?;
        let is_whole = run.phase().is_none_or(|phase| phase == Phase::Aborting);
        Ok((Lock::take_or_bypass(lock::RUN, lock::PATIENCE).await?, is_whole.then_some((before, run))))
    }

    async fn on_another_machine(&self) -> Result<Outcome> {
        if self.options.reach.endpoints.is_empty()
            && init_config::locate(None).is_ok_and(|config| block::is_set(&config))
        {
            tracing::info!("nothing to do: prekubeadm stopped on this machine before it changed the cluster");
            return Ok(Outcome::NothingToDo);
        }
        self.as_legacy_node(self.options.reach.find()?.0).await
    }

    async fn as_legacy_node(&self, mut cluster: Cluster) -> Result<Outcome> {
        // Dead endpoints are an error of their own, and no reason to wait for a quorum.
        cluster.view().await?;
        let mut run = Run::new(self.report, Command::Abort, cluster, None)?;
        // Without a quorum there is no record to compare, and the run would take whichever it sees later.
        match self.attempt {
            Some(_) => run.first_look().await?,
            None => run.observe().await?,
        };
        if run.record().is_none() && run.view().is_some() {
            tracing::info!("nothing to do: no handoff is in progress");
            return Ok(Outcome::NothingToDo);
        }
        let machine = run.record().map_or("The new machine", |record| &record.new_node.name);
        let machine = if run.group().is_some() { "The new machines" } else { machine };
        let advice = format!("{machine} can be deleted.");
        self.go_back(&mut run, &advice).await
    }

    async fn go_back(&self, run: &mut Run<'_>, advice: &str) -> Result<Outcome> {
        if let Some(found) = run.site.state().map(|state| state.attempt).or(run.progress.attempt) {
            opening::require_attempt(self.attempt, found)?;
        }
        run.orders.give(self.options.wishes());
        if self.options.dry_run {
            return engine::rehearse(run).await.map(|()| Outcome::Done);
        }
        run.look_with_a_quorum().await?;
        let before = Before::note(run).await;
        let leaver = run.orders.leaver.and_then(|claim| Some(run.group()?.place(claim)?.node.name.clone()));
        if run.until_ended().await.inspect_err(|_| advice::on_membership(run))? != Ending::Aborted {
            bail!("the handoff completed before it could be aborted");
        }

        match run.group() {
            Some(group) => {
                let gone =
                    leaver.or(run.site.state().map(|state| state.node.name.clone())).unwrap_or_default();
                self.report.say(format_args!(
                    "{gone} is no member, and can be deleted. The handoff goes on with {}.",
                    places::names(group)
                ));
                endings::set_places(run, self.report);
            }
            None => conclude(before, run, advice).await?,
        }
        Ok(Outcome::Done)
    }

    /// Gives whether an abort had closed admission.
    async fn reopen(&self) -> Result<bool> {
        let mut cluster = self.options.reach.cluster(state_file::load()?.as_mut())?;
        let source = cluster.view().await?.source;
        let was_closed =
            admission::open_if(&cluster.member(source)?, |it| it.aborted_attempt.is_some()).await?;
        if was_closed {
            self.report.say("Reopened: any machine may begin a handoff now.");
        }
        Ok(was_closed)
    }
}
