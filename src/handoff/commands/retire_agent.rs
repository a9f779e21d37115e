//! The background half of `retire`: runs the legacy node's loop, and keeps this node's status in etcd.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::CredentialFlags;
use clients::kubeadm::PKI;
use planner::handoff::model::{AgentStatus, NodeCommand, NodeNext};
use planner::handoff::plan::legacy_node::own_member;
use planner::handoff::plan::requests::Role;

use super::etcd_flags::EtcdFlags;
use super::flags::ApiServerFlags;
use crate::handoff::cluster::leased_key::LeasedKey;
use crate::handoff::cluster::store;
use crate::handoff::engine::legacy_node::{NodeRun, Settings};
use crate::handoff::engine::{RequestWatcher, WatcherConfig};
use crate::handoff::machine::legacy_node::LegacyNode;
use crate::node::STATE_DIRECTORY;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::output::report::{Outcome, Report};

const POLL_EVERY: Duration = Duration::from_millis(200);
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);
/// Even in a successful handoff, etcd is briefly unreachable when this node's member is removed.
const WORTH_LOGGING_AFTER: Duration = Duration::from_secs(10);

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
    let mut agent = Agent { run, status, waiting_since: None, logged: None };
    tracing::info!("waiting for a handoff");

    while Service::Retire.is_installed() {
        let pause = agent.turn().await.unwrap_or_else(|error| {
            agent.note_problem(format!("{error:#}"), true);
            AFTER_A_FAILURE
        });
        key.set(serde_json::to_vec(&agent.status)?);
        tokio::time::sleep(pause).await;
    }
    key.release().await;
    watcher.end().await;
    Service::Retire.reload_systemd().await;
    drop(claim);
    Ok(Outcome::Done)
}

struct Agent<'a> {
    run: NodeRun<'a>,
    status: AgentStatus,
    waiting_since: Option<Instant>,
    logged: Option<String>,
}

impl Agent<'_> {
    /// Observes, plans and executes once. Returns the pause before the next turn.
    async fn turn(&mut self) -> Result<Duration> {
        // The agent does nothing while the operator's `retire` holds the lock.
        let Some(_lock) = Lock::try_take(lock::RUN)? else { return Ok(POLL_EVERY) };
        let mut observation = self.run.observe().await?;
        self.status.member =
            own_member(&observation.node, observation.etcd.as_ref().ok().map(|shared| &shared.view));
        let next = self.run.decide(&mut observation).await;
        next.amend(&mut self.status, &observation);
        let pause = match next {
            NodeNext::Do(step) => self.run.execute(step, &observation).await.map(|()| Duration::ZERO)?,
            NodeNext::Wait(problem) => {
                let has_lasted =
                    self.waiting_since.get_or_insert_with(Instant::now).elapsed() > WORTH_LOGGING_AFTER;
                self.note_problem(problem, has_lasted);
                return Ok(POLL_EVERY);
            }
            _ => POLL_EVERY,
        };
        (self.status.problem, self.waiting_since, self.logged) = (None, None, None);
        self.status.snapshot.clone_from(&self.run.snapshot);
        Ok(pause)
    }

    fn note_problem(&mut self, problem: String, in_the_log: bool) {
        if in_the_log && self.logged.replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        self.status.problem = Some(problem);
    }
}
