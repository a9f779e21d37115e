//! What a host can learn about the members of a cluster that may have no quorum.

use serde::{Deserialize, Serialize};

use crate::etcd::{ClusterId, LogPosition, Member, MemberId, quorum};
use crate::text;

#[derive(Debug, Clone, Default)]
pub struct Survey {
    /// This host's member, if the list has it. A removed member is not in its own list.
    pub own: Option<Peer>,
    /// `None` if this host has no data that can be read.
    pub data: Option<OwnData>,
    pub others: Vec<Peer>,
    /// Whether only a snapshot lists the members. Others may have joined since.
    pub is_list_dated: bool,
    /// The addresses, the endpoint's among them, at which an API server says that it is ready.
    pub ready_api_servers: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Peer {
    pub member: Member,
    pub activity: Activity,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Silent,
    /// It runs, and has no quorum.
    Running {
        last: Option<LogPosition>,
        committed_index: Option<u64>,
    },
    HasQuorum(ClusterId),
}

/// What this host's log and database say.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OwnData {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub last: LogPosition,
    pub is_removed: bool,
    pub is_corrupt: bool,
    /// Whether the log has a change of membership that the member may not have applied.
    pub has_pending_change: bool,
}

/// Which acknowledged writes a cluster that is founded here may lack.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    None,
    /// Those that reached only these members.
    OnlyOn(Vec<Member>),
    AfterRemoval,
    AfterSnapshot,
}

impl Peer {
    pub fn runs(&self) -> bool {
        self.activity != Activity::Silent
    }

    pub fn last(&self) -> Option<LogPosition> {
        match self.activity {
            Activity::Running { last, .. } => last,
            _ => None,
        }
    }

    /// Whether its log is known to go beyond `position`.
    pub fn is_ahead_of(&self, position: LogPosition) -> bool {
        match self.activity {
            Activity::Running { last: Some(last), .. } => last > position,
            Activity::Running { committed_index, .. } => committed_index > Some(position.index),
            _ => false,
        }
    }
}

/// The first of the running voters whose log no other is known to go beyond.
pub(super) fn newest<'a>(peers: impl Iterator<Item = &'a Peer>) -> Option<&'a Peer> {
    peers.filter(|peer| peer.runs() && !peer.member.is_learner).reduce(|best, peer| {
        let known = match best.activity {
            Activity::Running { last: Some(last), .. } => last,
            Activity::Running { committed_index: Some(index), .. } => LogPosition { term: 0, index },
            _ => LogPosition::default(),
        };
        if peer.is_ahead_of(known) { peer } else { best }
    })
}

impl Survey {
    pub fn peers(&self) -> impl Iterator<Item = &Peer> + Clone {
        self.own.iter().chain(&self.others)
    }

    pub fn other_voters(&self) -> impl Iterator<Item = &Peer> + Clone {
        self.others.iter().filter(|peer| !peer.member.is_learner)
    }

    pub fn has_quorum(&self) -> bool {
        self.peers().any(|peer| matches!(peer.activity, Activity::HasQuorum(_)))
    }

    /// How many voters make a quorum of the old cluster.
    pub fn quorum(&self) -> usize {
        quorum(self.peers().filter(|peer| !peer.member.is_learner).count())
    }

    /// If so, this host may merely be cut off from a cluster that works. A pending change may have shrunk the quorum.
    pub fn others_could_form_a_quorum(&self) -> bool {
        let has_pending_change = self.data.is_some_and(|data| data.has_pending_change);
        self.is_list_dated
            || self.other_voters().count() >= self.quorum()
            || (has_pending_change && !self.others.is_empty())
    }

    /// Of the running voters, the one with the newest log. This host's wins a tie.
    pub fn newest(&self) -> Option<&Peer> {
        newest(self.peers())
    }

    pub fn loss(&self, from_snapshot: bool) -> Loss {
        let Some(data) = self.data.filter(|_| !from_snapshot) else { return Loss::AfterSnapshot };
        if data.is_removed {
            return Loss::AfterRemoval;
        }
        // A write is acknowledged once a quorum has it, and the newest log of any quorum has them all.
        let unknown: Vec<_> =
            self.other_voters().filter(|peer| peer.last().is_none_or(|last| last > data.last)).collect();
        let is_behind = unknown.iter().any(|peer| peer.is_ahead_of(data.last));
        match unknown.len() < self.quorum() && !is_behind && !data.has_pending_change {
            true => Loss::None,
            false => Loss::OnlyOn(unknown.into_iter().map(|peer| peer.member.clone()).collect()),
        }
    }

    /// The words for `peers` on a command line.
    pub fn labels<'a>(&self, peers: impl IntoIterator<Item = &'a Peer>) -> Vec<String> {
        peers.into_iter().map(|peer| peer.member.label_among(self.peers().map(|it| &it.member))).collect()
    }

    pub fn names<'a>(&self, peers: impl IntoIterator<Item = &'a Peer>) -> String {
        text::list(self.labels(peers))
    }
}
