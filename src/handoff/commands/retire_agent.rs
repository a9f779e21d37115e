//! The background half of `retire`: runs the legacy node's loop, and keeps this node's word in etcd.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::flags::ApiServerFlags;
use super::reach::Reach;
use crate::etcd::CredentialFlags;
use crate::handoff::cluster::presence::Presence;
use crate::handoff::cluster::store;
use crate::handoff::engine::legacy_node::{NodeRun, Settings};
use crate::handoff::engine::{Courier, Posting};
use crate::handoff::machine::legacy_node::LegacyNode;
use crate::handoff::model::annex::Word;
use crate::handoff::model::group;
use crate::handoff::model::legacy_node::{NodeCommand, NodeNext};
use crate::handoff::model::record::Retirer;
use crate::handoff::plan::legacy_node::own_member;
use crate::handoff::plan::pickup::Post;
use crate::kubeadm::PKI;
use crate::node::STATE_DIRECTORY;
use crate::node::lock::{self, Lock};
use crate::node::service::Service;
use crate::report::{Outcome, Report};

const POLL_EVERY: Duration = Duration::from_millis(200);
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);
/// In a good handoff, etcd is out of this node's reach for a moment when its member goes.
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
    fn reach(&self) -> Reach {
        Reach { endpoints: Vec::new(), credentials: self.credentials.clone() }
    }

    pub(super) fn prepare<'a>(
        &self,
        command: NodeCommand,
        node: &'a LegacyNode,
        report: &'a Report,
    ) -> Result<NodeRun<'a>> {
        let (cluster, access) = self.reach().find()?;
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
            progress: Default::default(),
            snapshot: None,
            turn: None,
        })
    }

    fn command_line(&self) -> Result<Vec<OsString>> {
        Ok(["retire-agent".into(), "--snapshot-dir".into(), std::path::absolute(&self.snapshot_dir)?.into()]
            .into_iter()
            .chain(self.reach().credential_arguments())
            .chain(self.no_snapshot.then(|| "--no-snapshot".into()))
            .chain(self.api_server.no_drain_or_pause.then(|| "--no-drain-or-pause".into()))
            .collect())
    }
}

pub async fn run(options: AgentOptions, report: &Report) -> Result<Outcome> {
    let Some(claim) = Service::Retire.claim().await else { return Ok(Outcome::NothingToDo) };
    let node = LegacyNode::find()?;
    let word = Word {
        retirer: Retirer::new(node.name.clone(), node.api_server),
        member: node.observe()?.member,
        reads_format: group::FORMAT,
    };
    // By address, since two nodes may share a name.
    let key = format!("{}{}", store::RETIRERS, node.api_server);
    let presence = Presence::sign_in(options.reach().find()?.0, key, serde_json::to_vec(&word)?);
    let run = options.prepare(NodeCommand::Agent, &node, report)?;
    let courier = Courier::begin(Posting {
        post: Post::LegacyNode,
        node: node.name.clone(),
        cluster: run.cluster.another(),
        pki: PKI.into(),
        etcd_prefix: Some(run.settings.etcd_prefix.clone()),
        arguments: options.reach().credential_arguments(),
    });
    let mut agent = Agent { run, word, waiting_since: None, logged: None };
    tracing::info!("waiting for a handoff");

    while Service::Retire.is_installed() {
        let pause = agent.turn().await.unwrap_or_else(|error| {
            agent.complain(format!("{error:#}"), true);
            AFTER_A_FAILURE
        });
        presence.say(serde_json::to_vec(&agent.word)?);
        tokio::time::sleep(pause).await;
    }
    presence.sign_out().await;
    courier.end().await;
    Service::Retire.sign_off().await;
    drop(claim);
    Ok(Outcome::Done)
}

struct Agent<'a> {
    run: NodeRun<'a>,
    word: Word,
    waiting_since: Option<Instant>,
    logged: Option<String>,
}

impl Agent<'_> {
    /// Gives the time to the next turn.
    async fn turn(&mut self) -> Result<Duration> {
        // It says nothing new while the operator's `retire` is at work.
        let Some(_lock) = Lock::try_take(lock::RUN)? else { return Ok(POLL_EVERY) };
        let mut facts = self.run.observe().await?;
        self.word.member = own_member(&facts.node, facts.etcd.as_ref().ok().map(|shared| &shared.view));
        let next = self.run.decide(&mut facts).await;
        next.amend(&mut self.word.retirer, &facts);
        let pause = match next {
            NodeNext::Do(action) => self.run.execute(action, &facts).await.map(|()| Duration::ZERO)?,
            NodeNext::Wait(problem) => {
                let has_lasted =
                    self.waiting_since.get_or_insert_with(Instant::now).elapsed() > WORTH_LOGGING_AFTER;
                self.complain(problem, has_lasted);
                return Ok(POLL_EVERY);
            }
            _ => POLL_EVERY,
        };
        (self.word.retirer.problem, self.waiting_since, self.logged) = (None, None, None);
        self.word.retirer.snapshot.clone_from(&self.run.snapshot);
        Ok(pause)
    }

    fn complain(&mut self, problem: String, in_the_log: bool) {
        if in_the_log && self.logged.replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        self.word.retirer.problem = Some(problem);
    }
}
