//! Comparison of members by etcd's own HashKV. Equal revisions prove nothing: a revision is only a counter.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use super::{Connection, Error, ErrorKind, Hashes, MemberId};
use crate::progress::Wait;

/// HashKV reads the whole database.
const HASH_TIMEOUT: Duration = Duration::from_secs(300);
/// The time for members to apply a revision, or finish a compaction.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);
/// With a large database, one attempt alone can take longer than [`CATCH_UP_TIMEOUT`].
const LEAST_ATTEMPTS: usize = 3;

/// Hashes the data of `voters` at the current revision. Learners refuse to.
pub async fn compare(voters: &[Connection]) -> Result<Hashes> {
    ensure!(!voters.is_empty(), "there is no member to compare");
    let mut wait = Wait::up_to(CATCH_UP_TIMEOUT);
    let (mut unequal_before, mut attempts) = (false, 0);
    loop {
        attempts += 1;
        let obstacle = match attempt(voters).await {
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
        let paused = wait.pause(format_args!("the members to reach one revision ({obstacle})")).await;
        if attempts >= LEAST_ATTEMPTS {
            paused?;
        }
    }
}

/// The revision of the last compaction. `None` also if the members' revisions show that they have diverged.
pub(super) async fn last_compaction(voters: &[Connection]) -> Result<Option<i64>, Error> {
    let Some(first) = voters.first() else { return Ok(None) };
    // Linearizable reads never go back, unless a member has lost writes or made up its own.
    let mut revisions = Vec::new();
    for voter in voters.iter().chain([first]) {
        revisions.push(voter.current_revision().await?);
    }
    Ok(first.compacted_at().await?.filter(|_| revisions.is_sorted()))
}

/// `revision`, if every member has kept a hash from the compaction there, and those are equal.
pub(super) async fn kept_hashes_agree(voters: &[Connection], revision: i64) -> Result<Option<i64>, Error> {
    let mut kept = Vec::new();
    for voter in voters {
        match voter.within(HASH_TIMEOUT, voter.client().hash_kv(revision)).await {
            // A kept hash names the compaction before. A member that has restarted computes a new one.
            Ok(answer) if answer.compact_version() < revision => {
                kept.push((answer.compact_version(), answer.hash()))
            }
            Err(error) if !matches!(error.kind, ErrorKind::Compacted | ErrorKind::FutureRevision) => {
                return Err(error);
            }
            _ => return Ok(None),
        }
    }
    Ok(kept.windows(2).all(|pair| pair[0] == pair[1]).then_some(revision))
}

/// The median of the voters' revisions, so that a member with a diverged history is the one that stands out.
pub(super) async fn middle_revision(voters: &[Connection]) -> Result<i64, Error> {
    let mut revisions = try_join_all(voters.iter().map(Connection::current_revision)).await?;
    revisions.sort_unstable();
    Ok(revisions[revisions.len() / 2])
}

async fn attempt(voters: &[Connection]) -> Result<Option<Hashes>, Error> {
    let revision = middle_revision(voters).await?;
    let mut answers = Vec::new();
    // A member applies no write while it hashes, so the others should be free to serve.
    for voter in voters {
        let Some(answer) = hash_at(voter, revision).await? else { return Ok(None) };
        answers.push(answer);
    }
    let comparable = answers.windows(2).all(|pair| pair[0].compacted_at == pair[1].compacted_at)
        || answers.iter().any(|answer| answer.has_lost_writes);
    let by_member = answers.into_iter().map(|answer| (answer.member, answer.hash)).collect();
    Ok(comparable.then_some(Hashes { revision, by_member }))
}

struct Answer {
    member: MemberId,
    hash: u32,
    compacted_at: i64,
    /// The member will never reach the revision, so the hash covers all that it has.
    has_lost_writes: bool,
}

/// One member's hash at `revision`. `None` if its store has been compacted up to there, and written to since.
async fn hash_at(voter: &Connection, revision: i64) -> Result<Option<Answer>, Error> {
    const LATEST: i64 = 0;
    // A linearizable read returns once this member has applied all that its own cluster has committed.
    let has_lost_writes = voter.current_revision().await? < revision;
    // Asked for its compaction's own revision, a member gives a kept hash, a new one or an error,
    // by its version and by when it started.
    let is_compacted_here = !has_lost_writes && voter.has_dropped(revision - 1).await?;
    let asked = if has_lost_writes || is_compacted_here { LATEST } else { revision };
    let answer = voter.within(HASH_TIMEOUT, voter.client().hash_kv(asked)).await?;
    if is_compacted_here && voter.current_revision().await? != revision {
        return Ok(None);
    }
    let member = MemberId(voter.header(answer.header())?.member_id());
    Ok(Some(Answer { member, hash: answer.hash(), compacted_at: answer.compact_version(), has_lost_writes }))
}
