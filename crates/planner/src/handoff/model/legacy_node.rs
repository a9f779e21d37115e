//! All that the planner of a legacy node may know, and its vocabulary.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::{AgentStatus, Check, EtcdState, HandoffResult, Intent, NewNode, Phase, Record, RecordVersion};
use crate::etcd::{MemberId, View};
use crate::refusal::Refusal;
use crate::rule;

/// Of the time between two observations, only so much counts. This node may have been suspended, or its clock set.
const LONGEST_GAP: Duration = Duration::from_secs(5);
/// A legacy node's snapshot that is older than this is saved again, before a switch or a removal.
const SNAPSHOT_LIFETIME: Duration = Duration::from_secs(15 * 60);

/// One observation of the cluster and of this control plane.
#[derive(Debug, Clone)]
pub struct NodeObservation {
    pub now: SystemTime,
    pub etcd: Result<EtcdState, NoQuorum>,
    pub node: ControlPlane,
    /// The answers to [`NodeProbe`], once asked.
    pub published: Option<Option<PublishedResult>>,
    pub new_api_server: Option<Result<(), String>>,
    pub other_api_server: Option<Result<(), String>>,
    pub turn: Option<Result<(), String>>,
}

#[derive(Debug, Clone)]
pub struct PublishedResult {
    pub result: HandoffResult,
    /// It is signed, or etcd's record says the same.
    pub is_proven: bool,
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
    /// The peer URLs of its stacked member. With external etcd it has none.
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
    /// It was armed when the operator retired it, so an abort undoes it too.
    pub was_armed: bool,
    pub etcd_set_aside: bool,
    /// The data directory of its retired etcd, if that holds no data.
    pub emptied: Option<PathBuf>,
    pub agent_installed: bool,
    pub agent_running: bool,
}

/// What this run has done so far.
#[derive(Debug, Clone, Default)]
pub struct NodeRunState {
    /// It has seen the API server stop.
    pub stopped: bool,
    pub has_turn: bool,
    pub left: bool,
    pub resumed: bool,
    pub started_agent: bool,
    pub stopped_agent: bool,
    pub called_off: bool,
    /// The record under which it last saved a snapshot, and when.
    pub snapshot: Option<(Option<RecordVersion>, SystemTime)>,
    /// The members when that snapshot was saved ahead of a `retiring` that is still due.
    pub saved_ahead: Option<BTreeSet<MemberId>>,
    /// Since when the new API server has not been seen ready, under this version of the record.
    pub unconfirmed: Option<(RecordVersion, SystemTime)>,
    /// For how much of that time, up to now, a guardian could have called `retiring` off.
    pub guarded_for: Duration,
    /// The time of the last observation, if a guardian could then.
    pub last_guarded: Option<SystemTime>,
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
    Ask(NodeProbe),
    /// Warn that this refusal is skipped, and plan again on the same observation.
    Skip(Refusal),
    Do(NodeStep),
    /// With what stands in the way.
    Wait(String),
    /// The agent has its snapshot, and waits for the others to say the same.
    Saved,
    /// The agent has nothing to do, and says this of itself.
    Rest {
        retired_for: Option<RecordVersion>,
        returned_for: Option<RecordVersion>,
    },
    Refuse(Refusal),
    Fail(String),
    Done(NodeEnding),
}

rule::answers!(NodeNext: Do(NodeStep), Refuse(Refusal), Done(NodeEnding));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeProbe {
    /// The result of a complete handoff, read through the shared endpoint.
    PublishedResult,
    /// Any of [`NodeObservation::new_nodes`].
    NewApiServerReady,
    /// Any but this node's and the new ones.
    OtherApiServerReady,
    /// Renews the turn that this run took. One that has lapsed cannot be renewed.
    TurnStands,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeStep {
    /// Wait until no other node is retiring by hand, and keep the others waiting.
    TakeTurn,
    StartAgent,
    StopAgent,
    SaveSnapshot,
    StopServing,
    Resume,
    /// Take the phase back, which brings every legacy API server back.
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
    /// Brings an agent's status up to date. Without a quorum nothing has changed, so it stands.
    pub fn amend(&self, status: &mut AgentStatus, observation: &NodeObservation) {
        status.is_stopped_by_hand = observation.node.by_hand && !observation.node.api_server_in_service;
        match self {
            Self::Saved => status.saved_for = observation.version(),
            Self::Do(NodeStep::StopServing | NodeStep::Resume) => status.stopped_at = None,
            Self::Rest { retired_for, .. } => {
                status.stopped_at = retired_for.and(status.stopped_at.or(observation.revision()))
            }
            _ => {}
        }
        (status.retired_for, status.returned_for) = match self {
            Self::Rest { retired_for, returned_for } => (*retired_for, *returned_for),
            _ if observation.etcd.is_err() => return,
            _ => (None, None),
        };
    }
}

impl NodeObservation {
    pub fn new(now: SystemTime, etcd: Result<EtcdState, NoQuorum>, node: ControlPlane) -> Self {
        Self { now, etcd, node, published: None, new_api_server: None, other_api_server: None, turn: None }
    }

    pub fn record(&self) -> Option<&Record> {
        self.etcd.as_ref().ok()?.keys.record.as_ref()
    }

    pub fn new_nodes(&self) -> Vec<&NewNode> {
        self.record().into_iter().flat_map(|record| record.group.nodes()).collect()
    }

    fn revision(&self) -> Option<i64> {
        self.etcd.as_ref().ok()?.view.statuses().map(|status| status.revision).max()
    }

    /// The new side waits for the legacy API servers to be back.
    pub fn is_awaited_back(&self) -> bool {
        self.record().is_some_and(Record::awaits_the_legacy_side)
    }

    fn members(&self) -> BTreeSet<MemberId> {
        self.etcd.iter().flat_map(|etcd| &etcd.view.members).map(|it| it.member.id).collect()
    }

    pub fn version(&self) -> Option<RecordVersion> {
        self.etcd.as_ref().ok()?.keys.version
    }
}

impl NodeRunState {
    /// Notes an action that has succeeded.
    pub fn did(&mut self, action: NodeStep, observation: &NodeObservation) {
        match action {
            NodeStep::TakeTurn => self.has_turn = true,
            NodeStep::StartAgent => self.started_agent = true,
            NodeStep::StopAgent => self.stopped_agent = true,
            NodeStep::SaveSnapshot => {
                self.snapshot = Some((observation.version(), observation.now));
                let is_ahead = observation.record().is_some_and(Record::is_about_to_retire);
                self.saved_ahead = is_ahead.then(|| observation.members());
            }
            NodeStep::StopServing => self.stopped = true,
            NodeStep::Resume => (self.stopped, self.resumed) = (false, true),
            NodeStep::CallOff => self.called_off = true,
            NodeStep::Leave => self.left = true,
        }
    }

    pub fn has_fresh_snapshot(&self, observation: &NodeObservation) -> bool {
        let age = self.snapshot.and_then(|(_, at)| observation.now.duration_since(at).ok());
        age.is_some_and(|age| age <= SNAPSHOT_LIFETIME)
    }

    /// An early snapshot counts only for the `retiring` that it was saved for, and only while it is fresh. A member
    /// that was replaced since may have had other data.
    fn settle_early_snapshot(&mut self, observation: &NodeObservation) {
        let record = observation.record();
        if observation.etcd.is_err() || record.is_some_and(Record::is_about_to_retire) {
            return;
        }
        let Some(members) = self.saved_ahead.take() else { return };
        let counts = record.is_some_and(|it| it.phase == Phase::Retiring)
            && self.has_fresh_snapshot(observation)
            && members == observation.members();
        self.snapshot = self.snapshot.filter(|_| counts).map(|(_, at)| (observation.version(), at));
    }

    /// Notes an observation, before it is planned on. Without a quorum, or under an alarm, no record can be written.
    pub fn saw(&mut self, observation: &NodeObservation) {
        self.settle_early_snapshot(observation);
        let is_unconfirmed =
            self.unconfirmed.is_some_and(|(version, _)| Some(version) == observation.version());
        let is_guarded = is_unconfirmed
            && observation
                .etcd
                .as_ref()
                .is_ok_and(|it| !it.keys.guardians.is_empty() && it.alarms.is_empty());
        let gap = self.last_guarded.filter(|_| is_guarded).map(|at| observation.now.duration_since(at));
        self.guarded_for =
            gap.map_or(Duration::ZERO, |gap| self.guarded_for + gap.unwrap_or_default().min(LONGEST_GAP));
        self.last_guarded = is_guarded.then_some(observation.now);
    }

    /// Notes the answer to [`NodeProbe::NewApiServerReady`].
    pub fn saw_new_api_server(&mut self, answer: Result<(), String>, observation: &mut NodeObservation) {
        let doubted = observation.version().filter(|_| answer.is_err());
        let since = self.unconfirmed.filter(|(version, _)| Some(*version) == doubted);
        self.unconfirmed = since.or(doubted.map(|version| (version, observation.now)));
        observation.new_api_server = Some(answer);
    }
}
