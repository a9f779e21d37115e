//! `abort`: back to the legacy cluster, or one machine out of several, from any node.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;

use super::certificate::TemporaryCertificate;
use super::choices::{self, Extras, Waivers};
use super::reach::Reach;
use super::{advice, endings, places};
use crate::etcd::{Cluster, Member, View};
use crate::handoff::engine::{self, Run};
use crate::handoff::model::facts::Command;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{AttemptId, Record};
use crate::handoff::model::state::{Memory, State};
use crate::handoff::model::step::Ending;
use crate::handoff::plan::opening::{self, Aborting};
use crate::kubeadm::{block, init_config};
use crate::node::lock::{self, Lock};
use crate::report::{Outcome, Report};
use crate::{network, text};

/// The guardian holds the lock for moments, and a `postkubeadm` that waits holds it for minutes.
const BRIEF_LOCK: Duration = Duration::from_secs(3);
/// For a kubelet to start one whose manifest has just come back.
const API_SERVER_STARTS: Duration = Duration::from_secs(15);
const STILL_BOOTING: &str = "A machine that is still booting would begin a new handoff. `etcd-handoff open-gate NAME --retry` \
                             prevents that, and deletes the Machines safely.";
const POLL_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub waivers: Waivers,
    /// Print the steps, but change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub reach: Reach,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    run_with(options, Extras::default(), None, None, report).await
}

/// With `machine`, only that one leaves.
pub(crate) async fn run_with(
    options: Options,
    extras: Extras,
    machine: Option<&str>,
    attempt: Option<AttemptId>,
    report: &Report,
) -> Result<Outcome> {
    let (abort, memory) = (Abort { options, extras, attempt, report }, Memory::load()?);
    if let Some(machine) = machine
        && let Some(outcome) = abort.one_machine(machine, memory.clone()).await?
    {
        return Ok(outcome);
    }
    let Some(memory) = memory else { return abort.on_another_machine().await };
    if !memory.state.intent.has_ended() {
        opening::require_attempt(attempt, memory.state.attempt)?;
    }
    let (_lock, told) = match abort.options.dry_run || memory.state.intent.has_ended() {
        true => (None, None),
        false => take_over(&memory.state, report).await.map(|(lock, told)| (Some(lock), told))?,
    };
    let was_under_way = memory.state.intent != Intent::Aborted;
    let mut memory = Memory::load()?.unwrap_or(memory);
    abort.options.reach.amend(&mut memory.state)?;
    let state = &memory.state;
    let current = match state.intent {
        Intent::Completed => current_record(state, report).await,
        _ => None,
    };
    match opening::aborting(state.attempt, state.intent, current.as_ref())? {
        Aborting::AlreadyDone if memory.seat.is_some() && told.is_none() => {
            tracing::info!(
                "nothing to do: this machine has left its handoff; if that goes on without it, abort it from another node"
            );
            Ok(Outcome::NothingToDo)
        }
        Aborting::AlreadyDone if was_under_way => {
            report.say("Aborted, by the command that was running here.");
            show_remains(stopped_api_servers(told.as_ref(), &[]).await.into_iter().collect(), report);
            Ok(Outcome::Done)
        }
        Aborting::AlreadyDone => {
            tracing::info!("nothing to do: this machine's handoff has been aborted already");
            Ok(Outcome::NothingToDo)
        }
        Aborting::AsLegacyNode => abort.as_legacy_node(engine::cluster_of(state, None)?).await,
        Aborting::AsFirstMachine => abort.as_first_machine(memory).await,
    }
}

/// Takes the lock. A run that keeps it is told through the record, and goes back by itself; then this gives that record.
async fn take_over(state: &State, report: &Report) -> Result<(Lock, Option<Record>)> {
    if let Ok(lock) = Lock::take(lock::RUN, BRIEF_LOCK).await {
        return Ok((lock, None));
    }
    let mut messenger = Run::new(report, Command::AskToAbort, engine::cluster_of(state, None)?, None)?;
    messenger.progress.attempt = Some(state.attempt);
    messenger.until_ended().await?;
    Ok((Lock::take(lock::RUN, lock::PATIENCE).await?, messenger.record().cloned()))
}

async fn current_record(state: &State, report: &Report) -> Option<Record> {
    let mut run = Run::new(report, Command::Abort, engine::cluster_of(state, None).ok()?, None).ok()?;
    run.observe().await.ok()?.record().cloned()
}

struct Abort<'a> {
    options: Options,
    extras: Extras,
    attempt: Option<AttemptId>,
    report: &'a Report,
}

impl Abort<'_> {
    /// `None` if it is the machine of a handoff to one, which is an abort like any other.
    async fn one_machine(&self, machine: &str, mut memory: Option<Memory>) -> Result<Option<Outcome>> {
        let mut cluster = match &mut memory {
            Some(Memory { state, .. }) => {
                self.options.reach.amend(state).and_then(|()| engine::cluster_of(state, None))?
            }
            None => self.options.reach.find()?.0,
        };
        cluster.view().await?;
        let mut run = Run::new(self.report, Command::Abort, cluster, None)?;
        let facts = run.first_look().await?;
        let Some(leaver) = opening::leaver(machine, facts.record(), &facts.annex)? else { return Ok(None) };

        // Its guardian does the work, unless this runs on that very machine.
        let is_this_one = |memory: &Memory| memory.seat.is_some_and(|seat| seat.claim == leaver.claim);
        let own = memory.filter(is_this_one);
        let needs_the_lock = own.is_some() && !self.options.dry_run;
        let lock = if needs_the_lock { Lock::take(lock::RUN, BRIEF_LOCK).await.ok() } else { None };
        if let Some(mut memory) = own.filter(|_| lock.is_some() || self.options.dry_run) {
            memory.no_drain_or_pause |= self.extras.no_drain_or_pause;
            run = Run::new(self.report, Command::Abort, run.site.cluster, Some(memory))?;
        }
        run.orders.leaver = Some(leaver.claim);
        self.go_back(&mut run, &format!("{} can be deleted.", leaver.node.name)).await.map(Some)
    }

    async fn as_first_machine(&self, mut memory: Memory) -> Result<Outcome> {
        memory.no_drain_or_pause |= self.extras.no_drain_or_pause;
        let certificate = TemporaryCertificate::unless(self.options.dry_run);
        let cluster =
            engine::cluster_of(&memory.state, certificate.as_ref().map(TemporaryCertificate::directory))?;
        let mut run = Run::new(self.report, Command::Abort, cluster, Some(memory))?;
        let machines = if run.orders.seat.is_some() { "the new machines" } else { "this machine" };
        self.go_back(&mut run, &format!("Delete {machines}, or run prekubeadm again.")).await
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
        choices::waive(&mut run.orders, &self.options.waivers, &self.extras);
        if self.options.dry_run {
            return engine::rehearse(run).await.map(|()| Outcome::Done);
        }
        let facts = run.observe().await?;
        let record = run.record().cloned();
        let leaver = run.orders.leaver.and_then(|claim| Some(run.group()?.place(claim)?.node.name.clone()));
        if run.until_ended().await.inspect_err(|_| advice::on_membership(run))? != Ending::Aborted {
            bail!("the handoff completed before it could be aborted");
        }

        if let Some(group) = run.group() {
            let gone = leaver.or(run.site.state().map(|state| state.node.name.clone())).unwrap_or_default();
            self.report.say(format_args!(
                "{gone} is no member, and can be deleted. The handoff goes on with {}.",
                places::names(group)
            ));
            endings::set_places(run, self.report);
            return Ok(Outcome::Done);
        }

        let mut stays = Vec::new();
        let gone = record.as_ref().zip(run.view()).map(|(record, view)| missing_members(record, view));
        let gone = gone.unwrap_or_default();
        if !gone.is_empty() {
            let names = text::list(gone.iter().map(|member| &member.name));
            stays.push(format!("etcd is without {names}: reset each, and join it again."));
        }
        stays.extend(stopped_api_servers(record.as_ref(), &gone).await);
        if record.is_some_and(|record| facts.annex.found.is_none_or(|found| found.attempt != record.attempt))
        {
            stays.push("An earlier release began this handoff, so any role or binding that kubeadm init created stays.".into());
        }
        if run.orders.policy.waived.contains(&Check::LegacyApiServer) {
            let warning =
                "unless a legacy API server answered, what kubeadm init wrote to the cluster is not undone";
            self.report.warn(warning);
            stays.push(format!("Check the ConfigMap kubeadm-config: {warning}."));
        }
        let state = if stays.is_empty() { ": the legacy cluster is as it was found" } else { "" };
        self.report.say(format_args!("Aborted{state}. {advice}"));
        if facts.annex.group.is_some() {
            stays.push(STILL_BOOTING.into());
        }
        show_remains(stays, self.report);
        Ok(Outcome::Done)
    }
}

fn show_remains(mut stays: Vec<String>, report: &Report) {
    stays.push("The snapshots that were saved stay on their machines. They hold every Secret.".into());
    stays.iter().for_each(|line| report.say(format_args!("  - {line}")));
    report.set("remains", stays);
}

/// By address, since a restore gives a member a new ID.
fn missing_members(record: &Record, view: &View) -> Vec<Member> {
    let is_back = |member: &Member| {
        view.members.iter().any(|now| now.member.peer_urls.iter().any(|url| member.peer_urls.contains(url)))
    };
    record.legacy.members.iter().filter(|member| !is_back(member)).cloned().collect()
}

/// Nothing brings back a node that was retired by hand, or whose agent has died. One whose member is `gone` must not come back.
async fn stopped_api_servers(record: Option<&Record>, gone: &[Member]) -> Option<String> {
    let legacy = &record?.legacy;
    let may_return = |address: &&SocketAddr| {
        let mut nodes = legacy.nodes.iter().filter(|node| node.addresses.contains(&address.ip()));
        !nodes.any(|node| gone.iter().any(|member| node.hosts(member)))
    };
    let name_if_stopped = async |address: &SocketAddr| {
        let listens = async {
            while network::knock(*address).await.is_err() {
                tokio::time::sleep(POLL_EVERY).await;
            }
        };
        tokio::time::timeout(API_SERVER_STARTS, listens).await.err().map(|_| legacy.node_at(*address))
    };
    let stopped: Vec<_> = join_all(legacy.api_servers.iter().filter(may_return).map(name_if_stopped))
        .await
        .into_iter()
        .flatten()
        .collect();
    let advice = "If it was retired, run `etcd-handoff retire --undo` there.";
    (!stopped.is_empty()).then(|| format!("No API server listens on {}. {advice}", text::list(stopped)))
}
