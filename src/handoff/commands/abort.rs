//! `abort`: back to the legacy cluster, or one machine out of several, from any node.

use std::time::Duration;

use anyhow::{Result, bail};
use clients::etcd::Cluster;
use clients::kubeadm::{block, init_config};
use planner::handoff::model::{AttemptId, Command, Ending, FinishFlags, Intent, LocalState, Phase};
use planner::handoff::plan::start::{self, Aborting};
use planner::refusal::Refused;

use super::abort_summary::{self, Before};
use super::certificate::TemporaryCertificate;
use super::etcd_flags::EtcdFlags;
use super::flags::{ApiServerFlags, Overrides};
use super::{advice, endings, pending_abort};
use crate::handoff::cluster::{admission, store};
use crate::handoff::engine::{self, Run};
use crate::handoff::machine::state_file;
use crate::node::lock::{self, Lock};
use crate::output::report::{Outcome, Report};

/// How long to wait for the node's lock. The guardian holds it for moments, and a waiting `postkubeadm` for
/// minutes.
const BRIEF_LOCK: Duration = Duration::from_secs(3);
const HAS_LEFT: &str =
    "this machine has left its handoff; if that goes on without it, abort it from another node";

#[derive(Debug, Default, clap::Args)]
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
    pub etcd_flags: EtcdFlags,
    #[command(flatten)]
    pub api_server: ApiServerFlags,
}

impl Options {
    /// These flags, for the machine that is to act on them.
    pub(crate) fn flags(&self) -> FinishFlags {
        self.overrides.with(&self.api_server)
    }
}

pub async fn run(options: Options, attempt: Option<AttemptId>, report: &Report) -> Result<Outcome> {
    let (abort, state) = (Abort { options, attempt, report }, state_file::load()?);
    if let Some(machine) = &abort.options.machine {
        let mut cluster = abort.options.etcd_flags.cluster(state.clone().as_mut())?;
        let record = store::last_known_record(&mut cluster).await.ok().flatten();
        if !record.is_some_and(|record| start::is_the_only_machine(machine, &record)) {
            cluster.view().await?;
            return abort.one_machine(machine, cluster, state).await;
        }
    }
    let attempt =
        attempt.or(state.as_ref().filter(|state| !state.intent.has_ended()).map(|state| state.attempt));
    let outcome = match state {
        Some(state) => abort.on_a_new_machine(state).await,
        None => abort.on_another_machine().await,
    };
    let may_reopen = |error: &anyhow::Error| {
        error.downcast_ref::<Refused>().is_some_and(|it| start::may_reopen_after(&it.0))
    };
    match outcome {
        outcome if abort.options.reopen && outcome.as_ref().err().is_none_or(may_reopen) => {
            if !reopen(&abort.options.etcd_flags).await? {
                return outcome;
            }
            report.say("Reopened: any machine may begin a handoff now.");
            Ok(Outcome::Done)
        }
        Err(error) if !abort.options.dry_run => {
            pending_abort::leave(&error, attempt, &abort.options.etcd_flags, report).await;
            Err(error)
        }
        outcome => outcome,
    }
}

/// Closes admission if that is due, and prints the summary of an abort of the whole handoff.
async fn conclude(before: Option<Before>, run: &mut Run<'_>, advice: &str) -> Result<()> {
    if let Some((before, etcd)) = before.as_ref().zip(run.observe().await?.with_quorum())
        && let Some(closed) = start::admission_to_close(&before.record, &etcd.keys)
    {
        admission::close(&run.host.cluster.member(etcd.view.source)?, etcd.keys.version, &closed).await?;
        run.observe().await?;
    }
    abort_summary::show(before, run, advice).await;
    Ok(())
}

struct Abort<'a> {
    options: Options,
    attempt: Option<AttemptId>,
    report: &'a Report,
}

impl<'a> Abort<'a> {
    async fn one_machine(
        &self,
        machine: &str,
        cluster: Cluster,
        state: Option<LocalState>,
    ) -> Result<Outcome> {
        let mut run = Run::new(self.report, Command::Abort, cluster, None)?;
        let leaver = start::leaver(machine, run.observe_or_refuse().await?.record())?.clone();

        // The leaving machine's guardian does the work, unless this command runs on that machine.
        let own = state.filter(|state| state.claim().id == leaver.claim);
        let needs_the_lock = own.is_some() && !self.options.dry_run;
        let lock = if needs_the_lock { Lock::take(lock::RUN, BRIEF_LOCK).await.ok() } else { None };
        if let Some(state) = own.filter(|_| lock.is_some() || self.options.dry_run) {
            run = Run::new(self.report, Command::Abort, run.host.cluster, Some(self.amended(state)?))?;
        }
        run.options.leaver = Some(leaver.claim);
        self.go_back(&mut run, &format!("{} can be deleted.", leaver.node.name)).await
    }

    fn amended(&self, mut state: LocalState) -> Result<LocalState> {
        state.no_drain_or_pause |= self.options.api_server.no_drain_or_pause;
        self.options.etcd_flags.amend(&mut state).map(|()| state)
    }

    async fn on_a_new_machine(&self, mut state: LocalState) -> Result<Outcome> {
        let is_under_way = !state.intent.has_ended();
        if is_under_way {
            start::require_attempt(self.attempt, state.attempt)?;
        }
        let (_lock, recorded) = match is_under_way && !self.options.dry_run {
            true => self.take_over(&mut state).await.map(|(lock, recorded)| (Some(lock), recorded))?,
            false => (None, None),
        };
        let state = self.amended(state_file::load()?.unwrap_or(state))?;
        let current = match state.intent {
            Intent::Completed => {
                store::last_known_record(&mut engine::cluster_of(&state, None)?).await.ok().flatten()
            }
            _ => None,
        };
        let machines = if state.is_one_of_several() { "the new machines" } else { "this machine" };
        let advice = format!("Delete {machines}, or run prekubeadm again.");
        match (start::aborting(state.attempt, state.intent, current.as_ref())?, recorded) {
            (Aborting::AlreadyDone, Some((before, mut run))) => {
                conclude(before, &mut run, &advice).await.map(|()| Outcome::Done)
            }
            (Aborting::AlreadyDone, None) => {
                let state = if state.is_one_of_several() {
                    HAS_LEFT
                } else {
                    "this machine's handoff has been aborted already"
                };
                tracing::info!("nothing to do: {state}");
                Ok(Outcome::NothingToDo)
            }
            (Aborting::AsLegacyNode, _) => self.as_legacy_node(engine::cluster_of(&state, None)?).await,
            (Aborting::AsNewMachine, _) => {
                let certificate = TemporaryCertificate::unless(self.options.dry_run);
                let cluster = engine::cluster_of(&state, certificate.directory())?;
                self.go_back(&mut Run::new(self.report, Command::Abort, cluster, Some(state))?, &advice).await
            }
        }
    }

    /// Takes the node's lock. If another run holds it, this records the abort in etcd, and that run carries it
    /// out. If the whole handoff is aborted in that way, this also returns what the summary needs.
    async fn take_over(&self, state: &mut LocalState) -> Result<(Lock, Option<(Option<Before>, Run<'a>)>)> {
        if let Ok(lock) = Lock::take(lock::RUN, BRIEF_LOCK).await {
            return Ok((lock, None));
        }
        let cluster = self.options.etcd_flags.cluster(Some(state))?;
        let mut run = Run::to_record_an_abort(self.report, cluster, state.attempt, Some(state.claim()))?;
        run.options.set_flags(self.options.flags());
        run.wait_for_a_quorum().await?;
        let before = Before::note(&run).await;
        run.until_ended().await?;
        let is_whole = run.phase().is_none_or(|phase| phase == Phase::Aborting);
        Ok((Lock::take_or_bypass(lock::RUN, lock::TIMEOUT).await?, is_whole.then_some((before, run))))
    }

    async fn on_another_machine(&self) -> Result<Outcome> {
        if self.options.etcd_flags.endpoints.is_empty()
            && init_config::locate(None).is_ok_and(|config| block::is_set(&config))
        {
            tracing::info!("nothing to do: prekubeadm stopped on this machine before it changed the cluster");
            return Ok(Outcome::NothingToDo);
        }
        self.as_legacy_node(self.options.etcd_flags.find()?.0).await
    }

    async fn as_legacy_node(&self, mut cluster: Cluster) -> Result<Outcome> {
        // Unreachable endpoints fail at once, rather than after the wait for a quorum.
        cluster.view().await?;
        let mut run = Run::new(self.report, Command::Abort, cluster, None)?;
        // --attempt needs a quorum now, or the run would abort whichever attempt it sees later.
        match self.attempt {
            Some(_) => run.observe_or_refuse().await?,
            None => run.observe().await?,
        };
        if run.record().is_none() && run.view().is_some() {
            tracing::info!("nothing to do: no handoff is in progress");
            return Ok(Outcome::NothingToDo);
        }
        let only = run.record().filter(|record| !record.group.wanted.is_several());
        let machine = only.map_or("The new machines", |record| &record.new_node.name);
        let advice = format!("{machine} can be deleted.");
        self.go_back(&mut run, &advice).await
    }

    async fn go_back(&self, run: &mut Run<'_>, advice: &str) -> Result<Outcome> {
        if let Some(actual) = run.attempt() {
            start::require_attempt(self.attempt, actual)?;
        }
        run.options.set_flags(self.options.flags());
        if self.options.dry_run {
            return engine::dry_run(run).await;
        }
        run.wait_for_a_quorum().await?;
        let before = Before::note(run).await;
        let leaver =
            run.options.leaver.and_then(|claim| Some(run.record()?.group.place(claim)?.node.name.clone()));
        if run.until_ended().await.inspect_err(|_| advice::on_membership(run))? != Ending::Aborted {
            bail!("the handoff completed before it could be aborted");
        }

        match run.record() {
            Some(record) => {
                let gone = leaver
                    .or(run.host.state.as_ref().map(|state| state.node.name.clone()))
                    .unwrap_or_default();
                self.report.say(format_args!(
                    "{gone} is no member, and can be deleted. The handoff goes on with {}.",
                    record.group.names()
                ));
                endings::set_places(run, self.report);
            }
            None => conclude(before, run, advice).await?,
        }
        Ok(Outcome::Done)
    }
}

/// Reopens admission. Returns whether an abort had closed it.
pub async fn reopen(etcd_flags: &EtcdFlags) -> Result<bool> {
    let mut cluster = etcd_flags.cluster(state_file::load()?.as_mut())?;
    admission::open_if(&cluster.any_member().await?, |it| it.aborted_attempt.is_some()).await
}
