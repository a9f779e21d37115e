//! Proof that members hold the same data. Equal revisions are none: a revision is only a counter.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::join_all;

use super::{Connection, Error, ErrorKind, MemberId};
use crate::progress::Wait;
use crate::text;

/// HashKV reads the whole database.
const HASH_TIMEOUT: Duration = Duration::from_secs(300);
/// For members to apply a revision, or finish a compaction.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);

/// Each member's HashKV at one revision, with the same history compacted away.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hashes {
    pub revision: i64,
    pub by_member: Vec<(MemberId, u32)>,
}

impl Hashes {
    pub fn are_equal(&self) -> bool {
        self.by_member.windows(2).all(|pair| pair[0].1 == pair[1].1)
    }
}

impl std::fmt::Display for Hashes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let hashes = self.by_member.iter().map(|(member, hash)| format!("{member} has {hash:08x}"));
        write!(f, "HashKV at revision {}: {}", self.revision, text::list(hashes))
    }
}

/// Hashes the data of `voters` at the current revision. Learners refuse to.
pub async fn compare(voters: &[Connection]) -> Result<Hashes> {
    let first = voters.first().ok_or_else(|| anyhow!("there is no member to compare"))?;
    let mut wait = Wait::up_to(CATCH_UP_TIMEOUT);
    let mut unequal_before = false;
    loop {
        let obstacle = match attempt(first, voters).await {
            // A compaction that is under way on one member can change its hash: believe only a repeat.
            Ok(Some(hashes)) if hashes.are_equal() || unequal_before => return Ok(hashes),
            Ok(Some(hashes)) => {
                unequal_before = true;
                tokio::time::sleep(Duration::from_secs(1)).await;
                hashes.to_string()
            }
            Ok(None) => "a compaction is under way".into(),
            Err(error) if matches!(error.kind, ErrorKind::Compacted | ErrorKind::FutureRevision) => {
                error.to_string()
            }
            Err(error) => return Err(error.into()),
        };
        wait.pause(format_args!("the members to reach one revision ({obstacle})")).await?;
    }
}

async fn attempt(first: &Connection, voters: &[Connection]) -> Result<Option<Hashes>, Error> {
    let revision = first.current_revision().await?;
    let answers = join_all(voters.iter().map(async |voter| {
        // A linearizable read returns once this member has applied that revision.
        let own_revision = voter.current_revision().await?;
        let answer = match voter.within(HASH_TIMEOUT, voter.client().hash_kv(revision)).await {
            // Early 3.5 will not name a revision at which an idle store was compacted; 0 is the latest.
            Err(error) if error.kind == ErrorKind::Compacted && own_revision == revision => {
                let latest = voter.within(HASH_TIMEOUT, voter.client().hash_kv(0)).await?;
                if voter.current_revision().await? == revision { latest } else { return Err(error) }
            }
            other => other?,
        };
        Ok((MemberId(voter.header(answer.header())?.member_id()), answer.hash(), answer.compact_version()))
    }));
    let answers = answers.await.into_iter().collect::<Result<Vec<_>, Error>>()?;
    let comparable = answers.windows(2).all(|pair| pair[0].2 == pair[1].2);
    let by_member = answers.into_iter().map(|(member, hash, _)| (member, hash)).collect();
    Ok(comparable.then_some(Hashes { revision, by_member }))
}
