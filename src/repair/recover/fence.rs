//! Keeps a host that a recovery has left behind from serving its old data unnoticed.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::{Connection, CredentialFlags, Credentials, Member, View};
use futures::future::join_all;
use planner::recover::Activity;
use planner::recover::advice::{REJOIN, STOP};

use super::{rejoin, stop, survey};
use crate::handoff::cluster::store;
use crate::node::etcd::LocalMember;
use crate::node::lock::{self, Lock};
use crate::node::manifests::STOP_TIMEOUT;
use crate::output::report::Report;

const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A host that is off must not slow `status` down.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(300);

/// For the services of a handoff, which run at boot: stops this host once its cluster has a successor.
#[derive(Default)]
pub struct Fence {
    looked: Option<Instant>,
}

impl Fence {
    pub async fn look(&mut self, credentials: &CredentialFlags) {
        if self.looked.is_none_or(|at| at.elapsed() > LOOK_EVERY) {
            stop_if_superseded(credentials).await.unwrap_or_else(|error| tracing::debug!("{error:#}"));
            self.looked = Some(Instant::now());
        }
    }
}

async fn stop_if_superseded(credentials: &CredentialFlags) -> Result<()> {
    let Some(member) = LocalMember::find(None).await? else { return Ok(()) };
    let host = rejoin::host(Some(&member))?;
    if host.cluster.is_none() || !member.in_service()? {
        return Ok(());
    }
    let clusters =
        rejoin::with_a_quorum(&rejoin::known_to(&member)?, &member.credentials(credentials)?).await?;
    if let Some(successor) = clusters.iter().find(|it| it.supersedes(&host))
        && let Some(_lock) = Lock::try_take(lock::RUN)?
        // A rejoin may have ended meanwhile.
        && rejoin::host(Some(&member))?.cluster == host.cluster
    {
        let id = successor.view.cluster;
        tracing::warn!(
            "etcd was recovered without this host, as the cluster {id}; stopping etcd and the API server"
        );
        stop::stop_now(&member, STOP_TIMEOUT).await?;
    }
    Ok(())
}

/// For `status`: warns of each member that was left behind, and runs again on its old data.
pub async fn warn_of_returns(
    view: &View,
    etcd: &Connection,
    credentials: &Credentials,
    report: &Report,
) -> Result<()> {
    let Some(note) = store::note_of(etcd).await? else { return Ok(()) };
    let has_rejoined = |old: &Member| view.members.iter().any(|now| now.member.may_replace(old));
    let asking = note.left_behind.iter().filter(|old| !has_rejoined(old)).map(async |old| {
        tokio::time::timeout(KNOCK_TIMEOUT, survey::listens(old)).await.ok().filter(|listens| *listens)?;
        match survey::activity_of(old, credentials).await {
            (Activity::Silent, _) => None,
            (_, Some(cluster)) if !note.succeeds.contains(&cluster) => None,
            (activity, _) => Some((old, matches!(activity, Activity::HasQuorum(_)))),
        }
    });
    for (old, has_quorum) in join_all(asking).await.into_iter().flatten() {
        let harm = match has_quorum {
            true => "is in a second cluster, which takes writes",
            false => "runs on its old data, which an API server there may still serve",
        };
        let fix = match note.discarded.contains(old) {
            true => format!("power it off, or run {STOP} there"),
            false => format!("run {REJOIN} there"),
        };
        report.warn(format!("{old} was left behind by a recovery, and {harm}; {fix}"));
        report.append("returned", &old.name);
    }
    Ok(())
}
