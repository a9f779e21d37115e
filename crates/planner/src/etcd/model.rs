//! What etcd says about itself, as plain data. No I/O.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text;
use crate::version::Version;

/// An ID that etcd shows in hexadecimal. It is text in JSON, where 64 bits would lose digits.
macro_rules! hexadecimal_id {
    ($name:ident) => {
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                u64::from_str_radix(text, 16).map(Self)
            }
        }

        impl TryFrom<String> for $name {
            type Error = std::num::ParseIntError;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }
    };
}

hexadecimal_id!(MemberId);
hexadecimal_id!(ClusterId);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub id: MemberId,
    /// Empty until the member has started once. Not unique.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub is_learner: bool,
}

impl Member {
    pub fn has_started(&self) -> bool {
        !self.name.is_empty()
    }

    /// One word that means this member alone: its name, or its ID if the name is empty, shared or not plain.
    pub fn label_among<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> String {
        let is_plain = self.name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && self.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_shared = members.into_iter().any(|other| other.name == self.name && other.id != self.id);
        if is_plain && !is_shared { self.name.clone() } else { self.id.to_string() }
    }

    /// Whether an operator who writes `word` may mean this member.
    pub fn goes_by(&self, word: &str) -> bool {
        self.name == word || word.parse() == Ok(self.id)
    }

    /// A restore or a rejoin gives a member a new ID, and leaves its name or its peer URL.
    pub fn may_replace(&self, other: &Member) -> bool {
        (self.has_started() && self.name == other.name)
            || self.peer_urls.iter().any(|url| other.peer_urls.contains(url))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_started() {
            write!(f, "{} ({})", self.name, self.id)
        } else {
            write!(f, "{} (at {})", self.id, text::list(&self.peer_urls))
        }
    }
}

/// One member's own account of itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Status {
    pub cluster: ClusterId,
    pub member: MemberId,
    pub version: Version,
    pub leader: Option<MemberId>,
    pub term: u64,
    pub committed_index: u64,
    pub applied_index: u64,
    pub revision: i64,
    pub db_bytes: u64,
    pub db_bytes_in_use: u64,
    pub is_learner: bool,
    /// Alarms, and "no leader".
    pub errors: Vec<String>,
}

impl Status {
    /// Whether reading the whole database takes noticeable time. HashKV would stall writes for that long.
    pub fn is_large(&self) -> bool {
        self.db_bytes > 32_000_000
    }
}

#[cfg(any(test, feature = "samples"))]
impl Status {
    /// A healthy member, for tests to start from.
    pub fn of_follower(cluster: ClusterId, member: MemberId, leader: MemberId) -> Self {
        Self {
            cluster,
            member,
            version: Version::new(3, 5, 30),
            leader: Some(leader),
            term: 1,
            committed_index: 1,
            applied_index: 1,
            revision: 1,
            db_bytes: 0,
            db_bytes_in_use: 0,
            is_learner: false,
            errors: Vec::new(),
        }
    }
}

/// Where a member's log ends. As in an election, the greater one is the newer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition {
    pub term: u64,
    pub index: u64,
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "index {} of term {}", self.index, self.term)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "UPPERCASE")]
pub enum AlarmKind {
    NoSpace,
    Corrupt,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Alarm {
    pub member: MemberId,
    pub kind: AlarmKind,
}

/// A member, with its status or the reason why it gave none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MemberView {
    pub member: Member,
    pub status: Result<Status, String>,
}

impl MemberView {
    /// It answers and knows a leader.
    pub fn is_healthy(&self) -> bool {
        self.status.as_ref().is_ok_and(|status| status.leader.is_some())
    }

    /// Why it is not healthy.
    pub fn ailment(&self) -> Option<String> {
        match &self.status {
            Err(cause) => Some(format!("{} does not answer ({cause})", self.member)),
            Ok(status) if status.leader.is_none() => Some(format!("{} has no leader", self.member)),
            Ok(_) => None,
        }
    }
}

/// The cluster at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct View {
    pub cluster: ClusterId,
    /// Whether a quorum vouched for the member list. If not, it is one member's last knowledge.
    pub has_quorum: bool,
    /// The voter that gave the member list.
    pub source: MemberId,
    pub members: Vec<MemberView>,
}

impl View {
    pub fn member(&self, id: MemberId) -> Option<&MemberView> {
        self.members.iter().find(|view| view.member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &MemberView> + Clone {
        self.members.iter().filter(|view| !view.member.is_learner)
    }

    pub fn healthy_voters(&self) -> impl Iterator<Item = &MemberView> + Clone {
        self.voters().filter(|voter| voter.is_healthy())
    }

    pub fn statuses(&self) -> impl Iterator<Item = &Status> + Clone {
        self.members.iter().filter_map(|view| view.status.as_ref().ok())
    }

    /// The leader's own status. A claim from before the newest term that anyone knows does not count.
    pub fn leader(&self) -> Option<&Status> {
        let newest_term = self.statuses().map(|status| status.term).max()?;
        self.statuses().find(|status| status.term == newest_term && status.leader == Some(status.member))
    }

    /// How many committed entries the member has yet to apply.
    pub fn lag(&self, id: MemberId) -> Option<u64> {
        let applied = self.member(id)?.status.as_ref().ok()?.applied_index;
        Some(self.leader()?.committed_index.saturating_sub(applied))
    }

    /// Whether the healthy voters other than `id` are a quorum of the cluster without it.
    pub fn survives_removal_of(&self, id: MemberId) -> bool {
        let others = self.voters().filter(|view| view.member.id != id);
        others.clone().filter(|view| view.is_healthy()).count() >= quorum(others.count())
    }

    /// For a view without a quorum.
    pub fn why_no_quorum(&self) -> String {
        let ailments = text::joined(self.voters().filter_map(MemberView::ailment), "; ");
        match ailments.is_empty() {
            true => "every voter answers, but none can complete a read through the leader; \
                     an election or a defragmentation may be under way"
                .into(),
            false => ailments,
        }
    }

    pub fn is_large(&self) -> bool {
        self.statuses().any(Status::is_large)
    }

    pub fn largest_db_bytes(&self) -> u64 {
        self.statuses().map(|status| status.db_bytes).max().unwrap_or(0)
    }
}

/// Each member's hash of its data at one revision. Only those of one comparison can be set side by side.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hashes {
    pub revision: i64,
    pub by_member: Vec<(MemberId, u32)>,
}

impl Hashes {
    pub fn are_equal(&self) -> bool {
        self.by_member.windows(2).all(|pair| pair[0].1 == pair[1].1)
    }

    /// The members that differ from a majority. Without a majority, nothing tells which are wrong.
    pub fn outvoted(&self) -> Vec<MemberId> {
        let votes = |hash: u32| self.by_member.iter().filter(|(_, other)| *other == hash).count();
        let right = self.by_member.iter().find(|(_, hash)| votes(*hash) >= quorum(self.by_member.len()));
        let wrong = self.by_member.iter().filter(|(_, hash)| right.is_some_and(|(_, right)| right != hash));
        wrong.map(|(member, _)| *member).collect()
    }
}

impl std::fmt::Display for Hashes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let hashes = self.by_member.iter().map(|(member, hash)| format!("{member} has {hash:08x}"));
        write!(f, "Hashes at revision {}: {}", self.revision, text::list(hashes))
    }
}

pub fn quorum(voters: usize) -> usize {
    voters / 2 + 1
}

/// The `--initial-cluster` value for a joiner, which need not be in `members` yet.
///
/// etcd wants one distinct name for each member, and ignores what the others are called.
pub fn initial_cluster<'a>(
    members: impl IntoIterator<Item = &'a Member>,
    joiner_name: &str,
    joiner_peer_urls: &[String],
) -> String {
    let is_joiner = |member: &Member| member.peer_urls.iter().any(|url| joiner_peer_urls.contains(url));
    let others: Vec<_> = members.into_iter().filter(|member| !is_joiner(member)).collect();
    let label = |member: &Member| {
        if member.name == joiner_name {
            member.id.to_string()
        } else {
            member.label_among(others.iter().copied())
        }
    };
    let entries = others.iter().map(|member| (label(member), &member.peer_urls[..]));
    let entries = entries.chain([(joiner_name.to_owned(), joiner_peer_urls)]);
    text::joined(entries.flat_map(|(name, urls)| urls.iter().map(move |url| format!("{name}={url}"))), ",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(id: u64, name: &str, peer_urls: &[&str]) -> Member {
        let peer_urls = peer_urls.iter().map(ToString::to_string).collect();
        Member { id: MemberId(id), name: name.into(), peer_urls, client_urls: vec![], is_learner: false }
    }

    #[test]
    fn initial_cluster_gives_every_member_a_name_of_its_own_and_all_its_urls() {
        let members = [
            member(0xa, "twin", &["https://a:2380"]),
            member(0xb, "twin", &["https://b:2380"]),
            member(0xc, "c", &["https://c:2380", "https://[fd00::c]:2380"]),
            member(0xd, "x=y,z", &["https://d:2380"]),
            member(0xe, "", &["https://new:2380"]),
        ];
        assert_eq!(
            initial_cluster(&members, "new", &["https://new:2380".into()]),
            "a=https://a:2380,b=https://b:2380,c=https://c:2380,c=https://[fd00::c]:2380,\
             d=https://d:2380,new=https://new:2380"
        );
    }

    #[test]
    fn ids_keep_all_their_bits_in_json() {
        let json = serde_json::to_string(&MemberId(u64::MAX - 1)).unwrap();
        assert_eq!(json, r#""fffffffffffffffe""#);
        assert_eq!(serde_json::from_str::<MemberId>(&json).unwrap(), MemberId(u64::MAX - 1));
    }
}
