//! What a rerun could not observe again. Written before the first change, and deleted after the last.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::etcd::Snapshot;
use crate::etcd::{ClusterId, Member, MemberId, View};
use crate::stored_format;

const FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    format: u32,
    pub cluster: ClusterId,
    pub seat: Seat,
    /// `None` if it had been removed by hand.
    pub old: Option<MemberId>,
    /// The members that stay.
    pub others: Vec<Member>,
    pub snapshot: Option<Snapshot>,
    pub verdict: Option<Verdict>,
    pub stateful_set: Option<SavedSet>,
}

/// The place in the cluster that passes from the old member to the new.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Seat {
    pub name: String,
    pub peer_urls: Vec<String>,
}

/// How the members' data compared, after the promotion.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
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
    /// Null if it had none.
    pub pause: Value,
}

impl Seat {
    pub fn is_taken_by(&self, member: &Member) -> bool {
        member.peer_urls.iter().any(|url| self.peer_urls.contains(url))
    }
}

impl Journal {
    pub fn new(view: &View, old: Option<MemberId>, seat: Seat) -> Self {
        let others =
            view.members.iter().map(|view| view.member.clone()).filter(|member| Some(member.id) != old);
        Self {
            format: FORMAT,
            cluster: view.cluster,
            seat,
            old,
            others: others.collect(),
            snapshot: None,
            verdict: None,
            stateful_set: None,
        }
    }

    pub fn decode(json: &[u8], place: &str) -> Result<Self> {
        stored_format::decode(json, FORMAT, place)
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
