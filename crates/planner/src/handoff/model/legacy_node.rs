//! All that the planner of a legacy node may know, and its vocabulary.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::SystemTime;

use super::group::Group;
use super::observation::{Intent, Shared};
use super::reason::Check;
use super::record::{NewNode, Phase, Record, RecordVersion, Retirer};
use super::result::HandoffResult;
use crate::etcd::{MemberId, View};
use crate::refusal::Refusal;
use crate::rule;

/// One look at the cluster and at this control plane.
#[derive(Debug, Clone)]
pub struct NodeFacts {
    pub now: SystemTime,
    pub etcd: Result<Shared, NoQuorum>,
    pub node: ControlPlane,
    /// The rest of the record, in a handoff to several machines.
    pub group: Option<Group>,
    /// The answers to [`NodeQuestion`], once asked.
    pub published: Option<Option<HandoffResult>>,
    pub new_api_server: Option<Result<(), String>>,
    pub other_api_server: Option<Result<(), String>>,
    pub turn: Option<Result<(), String>>,
}

#[derive(Debug, Clone)]
pub struct NoQuorum {
    pub cause: String,
    /// What one member last knew, if any answers.
    pub view: Option<View>,
}

#[derive(Debug, Clone)]
pub struct ControlPlane {
    pub api_server: SocketAddr,
    /// Its API server's `--etcd-servers`.
    pub etcd_servers: Vec<String>,
    /// Those of its stacked member. With external etcd it has none.
    pub peer_urls: Vec<String>,
    /// The member whose data it holds.
    pub member: Option<MemberId>,
    /// The intent of the handoff that began on this machine, if one did.
    pub own_handoff: Option<Intent>,
    pub api_server_in_service: bool,
    /// Anything is out of service, if only half-way after a crash.
    pub touched: bool,
    /// The operator retired it, so only the operator undoes that.
    pub by_hand: bool,
    /// It was armed for the handoff under way then, so an abort undoes it too.
    pub was_armed: bool,
    pub etcd_set_aside: bool,
    /// The data directory of its retired etcd, if that holds no data.
    pub emptied: Option<PathBuf>,
    pub agent_installed: bool,
    pub agent_running: bool,
}

/// What this run has done so far.
#[derive(Debug, Clone, Default)]
pub struct NodeProgress {
    /// It has seen the API server stop.
    pub stopped: bool,
    pub has_turn: bool,
    pub left: bool,
    pub resumed: bool,
    pub started_agent: bool,
    pub stopped_agent: bool,
    pub called_off: bool,
    pub snapshot_for: Option<RecordVersion>,
    /// Since when the new API server has not been seen ready, under this version of the record.
    pub unconfirmed: Option<(RecordVersion, SystemTime)>,
    /// Since when every look has shown a guardian that could call `retiring` off.
    pub guarded: Option<SystemTime>,
    pub waived: BTreeSet<Check>,
    pub warned: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeCommand {
    /// `retire --on-handoff`, which starts the agent.
    Arm,
    Agent,
    Retire,
    Undo,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NodeNext {
    Look(NodeQuestion),
    /// Warn that this refusal is skipped, and plan again on the same facts.
    Skip(Refusal),
    Do(NodeAction),
    /// With what stands in the way.
    Wait(String),
    /// The agent has nothing to do, and says this of itself.
    Rest {
        retired_for: Option<RecordVersion>,
        returned_for: Option<RecordVersion>,
    },
    Refuse(Refusal),
    Fail(String),
    Done(NodeEnding),
}

rule::answers!(NodeNext: Do(NodeAction), Refuse(Refusal), Done(NodeEnding));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeQuestion {
    /// The result of a complete handoff, read through the shared endpoint.
    PublishedResult,
    /// Any of [`NodeFacts::new_nodes`].
    NewApiServerReady,
    /// Any but this node's and the new ones.
    OtherApiServerReady,
    /// Renews the turn that this run took. One that has lapsed cannot be renewed.
    TurnStands,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeAction {
    /// Wait until no other node is retiring by hand, and keep the others waiting.
    TakeTurn,
    StartAgent,
    StopAgent,
    SaveSnapshot,
    StopServing,
    Resume,
    /// Take the phase back to `verified`, which brings every legacy API server back.
    CallOff,
    /// Move etcd's manifest aside, and end the agent.
    Leave,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeEnding {
    Armed,
    Retired,
    /// Its etcd has moved.
    RetiredForGood,
    InService,
    NothingToUndo,
}

impl NodeNext {
    /// Brings an agent's word up to date. Without a quorum nothing has changed, so it stands.
    pub fn amend(&self, word: &mut Retirer, facts: &NodeFacts) {
        word.is_stopped_by_hand = facts.node.by_hand && !facts.node.api_server_in_service;
        (word.retired_for, word.returned_for) = match self {
            Self::Rest { retired_for, returned_for } => (*retired_for, *returned_for),
            _ if facts.etcd.is_err() => return,
            _ => (None, None),
        };
    }
}

impl NodeFacts {
    pub fn new(now: SystemTime, etcd: Result<Shared, NoQuorum>, node: ControlPlane) -> Self {
        Self {
            now,
            etcd,
            node,
            group: None,
            published: None,
            new_api_server: None,
            other_api_server: None,
            turn: None,
        }
    }

    pub fn record(&self) -> Option<&Record> {
        self.etcd.as_ref().ok()?.record.as_ref().map(|(record, _)| record)
    }

    pub fn new_nodes(&self) -> Vec<&NewNode> {
        match &self.group {
            Some(group) => group.places.iter().map(|place| &place.node).collect(),
            None => self.record().map(|record| &record.new_node).into_iter().collect(),
        }
    }

    /// A new machine is about to stop its API server, once the legacy ones are back.
    pub fn a_machine_is_leaving(&self) -> bool {
        self.record().is_some_and(|record| record.phase == Phase::Aborting)
            || self.group.iter().flat_map(|group| &group.places).any(|place| place.leaving.is_some())
    }

    pub fn version(&self) -> Option<RecordVersion> {
        self.etcd.as_ref().ok()?.record.as_ref().map(|(_, version)| *version)
    }
}

impl NodeProgress {
    /// Notes an action that has succeeded.
    pub fn did(&mut self, action: NodeAction, facts: &NodeFacts) {
        match action {
            NodeAction::TakeTurn => self.has_turn = true,
            NodeAction::StartAgent => self.started_agent = true,
            NodeAction::StopAgent => self.stopped_agent = true,
            NodeAction::SaveSnapshot => self.snapshot_for = facts.version(),
            NodeAction::StopServing => self.stopped = true,
            NodeAction::Resume => (self.stopped, self.resumed) = (false, true),
            NodeAction::CallOff => self.called_off = true,
            NodeAction::Leave => self.left = true,
        }
    }

    /// Whether a `retire` that stops this node now only does early what its agent was to do.
    pub fn forestalls_the_agent(&self, facts: &NodeFacts) -> bool {
        let is_armed = facts.node.agent_installed && !facts.node.by_hand && !self.started_agent;
        is_armed && facts.record().is_some_and(|record| record.phase.is_reversible())
    }

    /// Notes a look, before it is planned on. Without a quorum, or under an alarm, no record can be written.
    pub fn saw(&mut self, facts: &NodeFacts) {
        let is_guarded = facts.etcd.as_ref().is_ok_and(|it| it.guardian_signed_in && it.alarms.is_empty());
        self.guarded = self.guarded.or(Some(facts.now)).filter(|_| is_guarded);
    }

    /// Notes the answer to [`NodeQuestion::NewApiServerReady`].
    pub fn saw_new_api_server(&mut self, answer: Result<(), String>, facts: &mut NodeFacts) {
        let doubted = facts.version().filter(|_| answer.is_err());
        let since = self.unconfirmed.filter(|(version, _)| Some(*version) == doubted);
        self.unconfirmed = since.or(doubted.map(|version| (version, facts.now)));
        facts.new_api_server = Some(answer);
    }
}
