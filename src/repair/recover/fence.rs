//! Keeps a host that a recovery has left behind from serving its old data unnoticed.

use std::time::Duration;

use anyhow::Result;
use clients::etcd::{Connection, CredentialFlags, Credentials, Member, View};
use futures::future::join_all;
use planner::recover::Activity;
use planner::recover::advice::{REJOIN, STOP};
use tokio::sync::Notify;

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
pub struct Fence(Notify);

impl Fence {
    pub fn look(&self) {
        self.0.notify_one();
    }

    /// The member that was kept no longer answers in the old cluster, even if that has a quorum again.
    pub fn look_unless_whole(&self, view: Option<&View>) {
        if view.is_none_or(|view| view.members.iter().any(|member| member.status.is_err())) {
            self.look();
        }
    }

    /// Runs `service`, which a look at hosts that are off must not hold up.
    pub async fn beside<T>(&self, credentials: &CredentialFlags, service: impl Future<Output = T>) -> T {
        let looking = async {
            loop {
                self.0.notified().await;
                stop_if_superseded(credentials).await.unwrap_or_else(|error| tracing::debug!("{error:#}"));
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        tokio::select! {
            ended = service => ended,
            never = looking => never,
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
        && let _lock = Lock::take(lock::RUN, lock::TIMEOUT).await?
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
            (_, Some(cluster)) if cluster == view.cluster => None,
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
