//! What a member's database, or a snapshot, says about itself. No etcd need run.

use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;
use serde::Deserialize;

use super::bolt::{Bolt, Which};
use super::{Member, MemberId};

const CORRUPT: i32 = 2;

#[derive(Debug, Clone, Default)]
pub struct Database {
    /// That of the last entry of the log that it holds.
    pub applied_index: u64,
    /// That of its newest key.
    pub revision: i64,
    /// etcd 3.5.1 to 3.5.19 did not store a promotion, so a learner here may be a voter.
    pub members: Vec<Member>,
    pub removed: Vec<MemberId>,
    pub corrupt: Vec<MemberId>,
}

#[derive(Deserialize)]
struct StoredMember {
    id: u64,
    #[serde(default)]
    name: String,
    #[serde(rename = "peerURLs")]
    peer_urls: Option<Vec<String>>,
    #[serde(rename = "clientURLs")]
    client_urls: Option<Vec<String>>,
    #[serde(default, rename = "isLearner")]
    is_learner: bool,
}

#[derive(Message)]
struct StoredAlarm {
    #[prost(uint64, tag = "1")]
    member: u64,
    #[prost(int32, tag = "2")]
    kind: i32,
}

impl Database {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> Result<Self> {
            let bolt = Bolt::open(path)?;
            let number = |bytes: &[u8]| bytes.first_chunk().copied().map(u64::from_be_bytes);
            let meta = bolt.bucket("meta", Which::All)?;
            let applied_index = meta.iter().find(|(key, _)| key == b"consistent_index");
            let revision = bolt.bucket("key", Which::Last)?.pop().and_then(|(key, _)| number(&key));
            let members = bolt.bucket("members", Which::All)?;
            let removed = bolt.bucket("members_removed", Which::All)?;
            let alarms = bolt.bucket("alarm", Which::All)?;
            let alarms = alarms.iter().filter_map(|(key, _)| StoredAlarm::decode(&key[..]).ok());
            Ok(Self {
                applied_index: applied_index.and_then(|(_, value)| number(value)).unwrap_or(0),
                revision: revision.unwrap_or(1).try_into()?,
                members: members.iter().map(|(_, json)| member(json)).collect::<Result<_>>()?,
                removed: removed
                    .iter()
                    .filter_map(|(key, _)| str::from_utf8(key).ok()?.parse().ok())
                    .collect(),
                corrupt: alarms.filter(|it| it.kind == CORRUPT).map(|it| MemberId(it.member)).collect(),
            })
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

fn member(json: &[u8]) -> Result<Member> {
    let StoredMember { id, name, peer_urls, client_urls, is_learner } = serde_json::from_slice(json)?;
    let (peer_urls, client_urls) = (peer_urls.unwrap_or_default(), client_urls.unwrap_or_default());
    Ok(Member { id: MemberId(id), name, peer_urls, client_urls, is_learner })
}
