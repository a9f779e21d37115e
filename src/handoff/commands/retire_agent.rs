//! The background half of `retire`: runs the legacy node's loop, and keeps this node's status in etcd.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::{Cluster, Connection, CredentialFlags};
use clients::kubeadm::PKI;
use clients::progress::poll_while;
use planner::handoff::model::{
    AgentStatus, NodeCommand, NodeNext, NodeObservation, NodeStep, Phase, RecordVersion,
};
use planner::handoff::plan::legacy_node::own_member;
use planner::handoff::plan::requests::Role;

use super::etcd_flags::EtcdFlags;
use super::flags::ApiServerFlags;
use crate::handoff::cluster::changes::{Changes, IDLE};
use crate::handoff::cluster::leased_key::LeasedKey;
use crate::handoff::cluster::store;
use crate::handoff::engine::legacy_node::{NodeRun, Settings};
use crate::handoff::engine::{RequestWatcher, WatcherConfig};
use crate::handoff::machine::dependents::{self, ClientFinder};
use crate::handoff::machine::legacy_node::LegacyNode;
use crate::node::STATE_DIRECTORY;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::output::report::{Outcome, Report};
use crate::repair::recover::fence::Fence;

const POLL_EVERY: Duration = Duration::from_millis(200);
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);
/// Even in a successful handoff, etcd is briefly unreachable when this node's member is removed.
const WORTH_LOGGING_AFTER: Duration = Duration::from_secs(10);
const FIND_CLIENTS_EVERY: Duration = Duration::from_secs(30);
const READ_CERTIFICATES_EVERY: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, clap::Args)]
pub struct AgentOptions {
    /// Where to save this node's snapshot before the legacy members are removed
    #[arg(long, value_name = "DIR", default_value = STATE_DIRECTORY)]
    pub snapshot_dir: PathBuf,
    /// Save no snapshot on this node
    #[arg(long)]
    pub no_snapshot: bool,
    #[command(flatten)]
    pub credentials: CredentialFlags,
    #[command(flatten)]
    pub api_server: ApiServerFlags,
}

impl AgentOptions {
    fn etcd_flags(&self) -> EtcdFlags {
        EtcdFlags { endpoints: Vec::new(), credentials: self.credentials.clone() }
    }

    pub(super) fn prepare<'a>(
        &self,
        command: NodeCommand,
        node: &'a LegacyNode,
        report: &'a Report,
    ) -> Result<NodeRun<'a>> {
        let (cluster, access) = self.etcd_flags().find()?;
        let settings = Settings {
            etcd_prefix: access.prefix,
            snapshot_directory: Some(self.snapshot_dir.clone()).filter(|_| !self.no_snapshot),
            drains: !self.api_server.no_drain_or_pause,
            agent_arguments: self.command_line()?,
        };
        Ok(NodeRun {
            report,
            command,
            node,
            cluster,
            settings,
            state: Default::default(),
            snapshot: None,
            retire_lock: None,
        })
    }

    fn command_line(&self) -> Result<Vec<OsString>> {
        Ok(["retire-agent".into(), "--snapshot-dir".into(), std::path::absolute(&self.snapshot_dir)?.into()]
            .into_iter()
            .chain(self.etcd_flags().credential_arguments())
            .chain(self.no_snapshot.then(|| "--no-snapshot".into()))
            .chain(self.api_server.no_drain_or_pause.then(|| "--no-drain-or-pause".into()))
            .collect())
    }
}

pub async fn run(options: AgentOptions, report: &Report) -> Result<Outcome> {
    let Some(claim) = Service::Retire.claim().await else { return Ok(Outcome::NothingToDo) };
    while Service::Retire.is_installed() {
        let fence = Fence::default();
        fence.look();
        fence.beside(&options.credentials, follow_one_cluster(&options, &fence, report)).await?;
    }
    Service::Retire.reload_systemd().await;
    drop(claim);
    Ok(Outcome::Done)
}

/// Returns when the agent is uninstalled, or a recovery has put another cluster in the place of this node's.
async fn follow_one_cluster(options: &AgentOptions, fence: &Fence, report: &Report) -> Result<()> {
    let node = LegacyNode::find()?;
    let status = AgentStatus::new(node.name.clone(), node.api_server, node.observe()?.member);
    // The key has the address, since two nodes may share a name.
    let key = format!("{}{}", store::AGENTS, node.api_server);
    let key = LeasedKey::publish(options.etcd_flags().find()?.0, key, serde_json::to_vec(&status)?);
    let run = options.prepare(NodeCommand::Agent, &node, report)?;
    let watcher = RequestWatcher::begin(WatcherConfig {
        role: Role::LegacyNode,
        node: node.name.clone(),
        cluster: run.cluster.clone(),
        pki: PKI.into(),
        etcd_prefix: Some(run.settings.etcd_prefix.clone()),
        arguments: options.etcd_flags().credential_arguments(),
    });
    let mut agent = Agent {
        run,
        status,
        waiting_since: None,
        logged: None,
        finder: ClientFinder::default(),
        surveyed: None,
        only_looks: false,
    };
    let mut changes = Changes::default();
    tracing::info!("waiting for a handoff");

    while Service::Retire.is_installed() {
        let pause = agent.turn(fence).await.unwrap_or_else(|error| {
            agent.note_problem(format!("{error:#}"), true);
            Pause::For(AFTER_A_FAILURE)
        });
        key.set(serde_json::to_vec(&agent.status)?);
        match pause {
            Pause::For(time) => tokio::time::sleep(time).await,
            Pause::Idle(etcd) => idle(&mut changes, &etcd).await,
            Pause::NoQuorum if was_recovered(options, &agent.run.cluster).await.unwrap_or(false) => break,
            Pause::NoQuorum => tokio::time::sleep(POLL_EVERY).await,
        }
    }
    key.release().await;
    watcher.end().await;
    Ok(())
}

/// Whether this node's manifests lead to a cluster that has succeeded the one which it has followed.
async fn was_recovered(options: &AgentOptions, followed: &Cluster) -> Result<bool> {
    let (mut cluster, access) = options.etcd_flags().find()?;
    let answers = cluster.ask(&access.endpoints).await;
    for (endpoint, status) in access.endpoints.iter().zip(answers) {
        if let Some(status) = status.ok().filter(|it| followed.id().is_some_and(|id| id != it.cluster)) {
            let note = store::note_of(&cluster.connect(endpoint).await?).await?;
            return Ok(note.is_some_and(|note| note.cluster == status.cluster));
        }
    }
    Ok(false)
}

enum Pause {
    For(Duration),
    Idle(Box<Connection>),
    NoQuorum,
}

/// Sleeps until the handoff's keys change, or the operator runs a command on this node.
async fn idle(changes: &mut Changes, etcd: &Connection) {
    let last_run = Lock::last_taken(lock::RUN);
    let is_quiet = || async { Lock::last_taken(lock::RUN) == last_run };
    tokio::select! {
        () = changes.wait(etcd, store::PREFIX, IDLE) => {}
        _ = poll_while(IDLE, 2 * POLL_EVERY, is_quiet) => {}
    }
}

async fn until_awaited_back(etcd: &Connection) {
    let mut changes = Changes::default();
    loop {
        changes.wait(etcd, store::RECORD, IDLE).await;
        let record = store::last_known_record_at(etcd).await.ok().flatten();
        if record.is_some_and(|it| it.awaits_the_legacy_side()) {
            return;
        }
    }
}

struct Agent<'a> {
    run: NodeRun<'a>,
    status: AgentStatus,
    waiting_since: Option<Instant>,
    logged: Option<String>,
    finder: ClientFinder,
    /// The record under which the dependents were last looked for; when the clients were, and the certificates.
    surveyed: Option<(Option<RecordVersion>, Instant, Instant)>,
    only_looks: bool,
}

impl Agent<'_> {
    /// Observes, plans and executes once. Returns the pause before the next turn.
    async fn turn(&mut self, fence: &Fence) -> Result<Pause> {
        // The agent does nothing while the operator's command holds the lock.
        let Some(lock) = Lock::try_take(lock::RUN)? else { return Ok(Pause::For(POLL_EVERY)) };
        // Without a quorum a turn takes seconds, and `recover` must not wait for that. Such a turn only waits.
        let lock = Some(lock).filter(|_| !std::mem::take(&mut self.only_looks));
        let mut observation = self.run.observe().await?;
        let view = observation.etcd.as_ref().ok().map(|shared| &shared.view);
        fence.look_unless_whole(view);
        self.status.member = own_member(&observation.node, view);
        let next = self.run.decide(&mut observation).await;
        if lock.is_none() && !matches!(next, NodeNext::Wait(_)) {
            return Ok(Pause::For(Duration::ZERO));
        }
        next.amend(&mut self.status, &observation);
        let pause = match next {
            NodeNext::Do(step) => {
                self.execute(step, &observation).await.map(|()| Pause::For(Duration::ZERO))?
            }
            NodeNext::Wait(problem) => {
                let has_lasted =
                    self.waiting_since.get_or_insert_with(Instant::now).elapsed() > WORTH_LOGGING_AFTER;
                self.note_problem(problem, has_lasted);
                self.only_looks = observation.etcd.is_err();
                return Ok(if self.only_looks { Pause::NoQuorum } else { Pause::For(POLL_EVERY) });
            }
            NodeNext::Rest { .. } if self.is_at_rest(&observation) => {
                self.survey(&observation).await;
                Pause::Idle(self.run.source(&observation)?.into())
            }
            _ => Pause::For(POLL_EVERY),
        };
        (self.status.problem, self.waiting_since, self.logged) = (None, None, None);
        self.status.snapshot.clone_from(&self.run.snapshot);
        Ok(pause)
    }

    /// The way back waits for every agent, and must not wait for a snapshot.
    async fn execute(&mut self, step: NodeStep, observation: &NodeObservation) -> Result<()> {
        if step != NodeStep::SaveSnapshot || observation.is_awaited_back() {
            return self.run.execute(step, observation).await;
        }
        let etcd = self.run.source(observation)?;
        tokio::select! {
            saved = self.run.execute(step, observation) => saved,
            () = until_awaited_back(&etcd) => Ok(()),
        }
    }

    /// In the other phases, or while the new side is in doubt, things change without a write to any key.
    fn is_at_rest(&self, observation: &NodeObservation) -> bool {
        let phase = observation.record().map(|record| record.phase);
        phase.is_none_or(|it| it.is_a_hold() || matches!(it, Phase::Joining | Phase::Complete))
            && observation.new_api_server.as_ref().is_none_or(Result::is_ok)
    }

    async fn survey(&mut self, observation: &NodeObservation) {
        let (node, now) = (self.run.node, Instant::now());
        let Some(record) = observation.record().filter(|record| record.phase.is_a_hold()) else {
            return (self.status.clients, self.surveyed) = Default::default();
        };
        let last = self.surveyed.filter(|(version, ..)| *version == observation.version());
        let clients_at = last.map(|(_, at, _)| at).filter(|at| now - *at < FIND_CLIENTS_EVERY);
        let certificates_at = last.map(|(.., at)| at).filter(|at| now - *at < READ_CERTIFICATES_EVERY);
        if clients_at.is_none() {
            self.status.clients = self.finder.find(node.api_server, record);
        }
        if certificates_at.is_none() {
            self.status.first_expiry = dependents::first_expiry(record, node.is_stacked()).await;
        }
        self.surveyed =
            Some((observation.version(), clients_at.unwrap_or(now), certificates_at.unwrap_or(now)));
    }

    fn note_problem(&mut self, problem: String, in_the_log: bool) {
        if in_the_log && self.logged.replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        self.status.problem = Some(problem);
    }
}
