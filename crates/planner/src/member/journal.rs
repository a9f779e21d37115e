//! What a rerun of `member replace` could not observe again. Written before the first change, and deleted after the last.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::etcd::{ClusterId, Hashes, Member, MemberId, Snapshot, View};
use crate::stored_format::{self, Stored};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    format: u32,
    pub cluster: ClusterId,
    #[serde(rename = "seat")]
    pub identity: Identity,
    /// `None` if the old member had been removed by hand.
    pub old: Option<MemberId>,
    /// The members that stay.
    pub others: Vec<Member>,
    pub snapshot: Option<Snapshot>,
    #[serde(rename = "verdict")]
    pub comparison: Option<Comparison>,
    pub stateful_set: Option<SavedSet>,
}

impl Stored for Journal {
    const FORMAT: u32 = 1;
}

/// The name and the peer URLs that the new member takes over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub name: String,
    pub peer_urls: Vec<String>,
}

/// How the members' data compared, after the promotion.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comparison {
    pub revision: i64,
    /// The hashes, if they differ.
    pub mismatch: Option<String>,
}

/// A StatefulSet as it was found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedSet {
    pub pod: String,
    pub container: String,
    pub has_launcher: bool,
    pub owner: Option<Owner>,
    pub update_strategy: Value,
    /// The container's `command`, `args` and `env`.
    pub start: Value,
    /// The names of the pod's data claims.
    pub claims: Vec<String>,
    /// The UIDs of those that hold the old member's data. A claim with another UID is never deleted.
    pub old_claims: Vec<String>,
}

/// An object whose controller would undo our edits, and which has a `spec.pause`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Owner {
    pub api_version: String,
    pub name: String,
    /// Its `spec.pause` as it was found; null if that was unset.
    pub pause: Value,
}

impl Identity {
    pub fn matches(&self, member: &Member) -> bool {
        member.peer_urls.iter().any(|url| self.peer_urls.contains(url))
    }
}

impl Comparison {
    pub fn of(hashes: &Hashes) -> Self {
        Self { revision: hashes.revision, mismatch: (!hashes.are_equal()).then(|| hashes.to_string()) }
    }
}

impl Journal {
    pub fn new(view: &View, old: Option<MemberId>, identity: Identity) -> Self {
        let others =
            view.members.iter().map(|view| view.member.clone()).filter(|member| Some(member.id) != old);
        Self {
            format: Self::FORMAT,
            cluster: view.cluster,
            identity,
            old,
            others: others.collect(),
            snapshot: None,
            comparison: None,
            stateful_set: None,
        }
    }

    pub fn decode(json: &[u8], place: &str) -> Result<Self> {
        stored_format::decode(json, place)
    }

    /// The members to ask for the member list. The one that is being replaced may have a list of its own.
    pub fn trusted_voters(&self, view: &View) -> Vec<MemberId> {
        let healthy = view.healthy_voters().map(|voter| voter.member.id);
        healthy.filter(|id| self.others.iter().any(|other| other.id == *id)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_of_the_first_release_opens_whole() {
        let written = serde_json::json!({
            "format": 1, "cluster": "9f", "old": "1a",
            "seat": {"name": "etcd-1", "peerUrls": ["https://a:2380"]},
            "others": [{"id": "2b", "name": "etcd-2", "peerUrls": ["https://b:2380"], "clientUrls": [], "isLearner": false}],
            "snapshot": {"path": "/s.db", "bytes": 1, "sha256": "00", "revision": 2},
            "verdict": {"revision": 3, "mismatch": null},
            "statefulSet": {
                "pod": "etcd-1", "container": "etcd", "hasLauncher": false,
                "owner": {"apiVersion": "kubermatic.k8c.io/v1", "name": "xyz", "pause": null},
                "updateStrategy": {"type": "RollingUpdate"}, "start": {"command": ["etcd"]},
                "claims": ["data-etcd-1"], "oldClaims": ["uid"],
            },
        });
        let journal = Journal::decode(written.to_string().as_bytes(), "the journal").unwrap();
        assert_eq!(serde_json::to_value(journal).unwrap(), written);
    }
}
