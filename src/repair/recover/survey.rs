//! Asks each member that this host knows of how it is, without needing a quorum.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use clients::etcd::database::Database;
use clients::etcd::wal::Tail;
use clients::etcd::{
    Cluster, ClusterId, Connection, CredentialFlags, Credentials, Endpoint, ErrorKind, Member, Status,
    Unreachable, View, endpoints_in, peer,
};
use clients::network;
use futures::future::{join_all, select_ok};
use planner::recover::{Activity, OwnData, Peer, Survey, advice};
use planner::text;
use serde_json::json;

use crate::handoff::cluster::store;
use crate::node::etcd::LocalMember;
use crate::output::report::Report;

const KNOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// A member asks for votes within two election timeouts, and Kubespray's is 5 s.
const VOTE_REQUEST_TIMEOUT: Duration = Duration::from_secs(11);

/// What this host knows without asking any other.
pub(super) struct Known {
    pub members: Vec<Member>,
    pub data: Option<OwnData>,
}

fn read_data(member: &LocalMember) -> Result<Option<OwnData>> {
    let Some(tail) = Tail::read(&member.log())? else { return Ok(None) };
    let database = Database::read(&member.database())?;
    Ok(Some(OwnData {
        cluster: tail.cluster,
        member: tail.member,
        last: tail.last,
        is_removed: database.removed.contains(&tail.member),
        is_corrupt: database.corrupt.contains(&tail.member),
        has_pending_change: tail.last_membership_change > tail.committed_index().min(database.applied_index),
    }))
}

/// The members in a database. That may call a voter a learner, so every other member counts as a voter.
pub(super) fn listed_in(database: Database, own: &LocalMember) -> Vec<Member> {
    let believed = |it: Member| Member { is_learner: it.is_learner && own.identity.matches(&it), ..it };
    database.members.into_iter().map(believed).collect()
}

fn on_disk(member: &LocalMember) -> Vec<Member> {
    Database::read(&member.database()).map(|database| listed_in(database, member)).unwrap_or_default()
}

pub(super) async fn from_here(
    member: &LocalMember,
    given: &CredentialFlags,
    report: &Report,
) -> Result<Survey> {
    let credentials = member.credentials(given)?;
    Ok(of_members(known_here(member, &credentials, report).await?, Some(member), &credentials).await)
}

pub(super) async fn known_here(
    member: &LocalMember,
    credentials: &Credentials,
    report: &Report,
) -> Result<Known> {
    let is_turned_down = |Unreachable(errors): &Unreachable| {
        errors.iter().any(|error| matches!(error.kind, ErrorKind::Tls | ErrorKind::Denied))
    };
    let members = match Cluster::new(member.client_urls.clone(), credentials.clone()).any_list().await {
        // This host's own quorum would go unseen.
        Err(error) if error.downcast_ref().is_some_and(is_turned_down) => return Err(error),
        answer => answer.unwrap_or_else(|_| on_disk(member)),
    };
    let data = read_data(member).inspect_err(|error| report.warn(format!("{error:#}")));
    Ok(Known { members, data: data.ok().flatten() })
}

pub(super) async fn of_members(
    Known { mut members, data }: Known,
    local: Option<&LocalMember>,
    credentials: &Credentials,
) -> Survey {
    members.sort_by(|a, b| (&a.name, a.id).cmp(&(&b.name, b.id)));
    let is_own = |member: &Member| {
        data.is_some_and(|data| data.member == member.id)
            || local.is_some_and(|it| it.identity.matches(member))
    };
    let asking = members.into_iter().map(async |mut member| {
        match local.filter(|_| is_own(&member)) {
            Some(local) => member.client_urls = local.client_urls.iter().map(ToString::to_string).collect(),
            // From here, those lead to this host.
            None => member.client_urls.retain(|url| !url.parse().is_ok_and(|it: Endpoint| it.is_loopback())),
        }
        let (activity, cluster) = activity_of(&member, credentials).await;
        (Peer { member, activity }, cluster)
    });
    let (peers, clusters): (Vec<_>, Vec<_>) = join_all(asking).await.into_iter().unzip();
    let (own, others): (Vec<_>, _) = peers.into_iter().partition(|peer| is_own(&peer.member));
    let mut survey = Survey { own: own.into_iter().next(), data, others, ..Survey::default() };

    if let Some(Peer { activity: Activity::Running { last, .. }, .. }) = &mut survey.own {
        *last = data.map(|data| data.last);
    }
    if let Some(cluster) = data.map(|data| data.cluster).or(clusters.into_iter().flatten().next()) {
        find_last_positions(&mut survey, cluster, credentials).await;
    }
    survey
}

/// A member that has started without a quorum serves no client, and shows only by its peer port.
pub(super) async fn activity_of(member: &Member, credentials: &Credentials) -> (Activity, Option<ClusterId>) {
    let (status, listens) = tokio::join!(status_of(member, credentials), listens(member));
    let activity = match &status {
        Some(status) if status.leader.is_some() => Activity::HasQuorum(status.cluster),
        None if !listens => Activity::Silent,
        _ => Activity::Running { last: None, committed_index: status.as_ref().map(|it| it.committed_index) },
    };
    (activity, status.map(|status| status.cluster))
}

async fn status_of(member: &Member, credentials: &Credentials) -> Option<Status> {
    let ask = async |endpoint: Endpoint| {
        let connection = Connection::new(&endpoint, credentials).await?;
        let status = connection.status().await?;
        // A member names its leader for a moment after that has gone.
        match status.leader.is_some() && connection.current_revision().await.is_err() {
            true => connection.status().await,
            false => Ok(status),
        }
    };
    first_success(endpoints_in(&member.client_urls).map(ask)).await
}

pub(super) async fn listens(member: &Member) -> bool {
    let knock = async |peer: Endpoint| {
        let addresses = network::resolve(&peer.host()).await?;
        let knocks = addresses.into_iter().map(|address| network::knock(SocketAddr::new(address, peer.port)));
        first_success(knocks).await.ok_or_else(|| anyhow::anyhow!("closed"))
    };
    let knocking = first_success(endpoints_in(&member.peer_urls).map(knock));
    matches!(tokio::time::timeout(KNOCK_TIMEOUT, knocking).await, Ok(Some(())))
}

async fn first_success<T, E>(tries: impl Iterator<Item: Future<Output = Result<T, E>>>) -> Option<T> {
    let tries: Vec<_> = tries.map(Box::pin).collect();
    if tries.is_empty() { None } else { Some(select_ok(tries).await.ok()?.0) }
}

async fn find_last_positions(survey: &mut Survey, cluster: ClusterId, credentials: &Credentials) {
    let absent = survey.other_voters().find(|peer| !peer.runs()).map(|peer| peer.member.id);
    let Some(absent) = absent.filter(|_| !survey.has_quorum()) else { return };
    let voters = survey.others.iter_mut().filter(|peer| !peer.member.is_learner);
    join_all(voters.map(async |Peer { member, activity }| {
        if let Activity::Running { last, .. } = activity
            && listens(member).await
        {
            let found =
                peer::last_position((member, cluster), absent, credentials, VOTE_REQUEST_TIMEOUT).await;
            *last = found.inspect_err(|error| tracing::debug!("no last index of {member}: {error:#}")).ok();
        }
    }))
    .await;
}

pub(super) fn show(survey: &Survey, report: &Report) {
    let mut rows = vec![["MEMBER", "ID", "STATE", "LAST INDEX", "TERM"].map(String::from).to_vec()];
    let mut entries = Vec::new();
    let removed = survey.data.filter(|_| survey.own.is_none()).map(|data| Peer {
        member: Member { id: data.member, ..Member::default() },
        activity: Activity::Silent,
    });
    for (peer, is_own) in survey
        .own
        .iter()
        .chain(&removed)
        .map(|it| (it, true))
        .chain(survey.others.iter().map(|it| (it, false)))
    {
        let (member, last) =
            (&peer.member, if is_own { survey.data.map(|data| data.last) } else { peer.last() });
        let (state, committed_index) = match peer.activity {
            Activity::Silent if is_own && removed.is_some() => ("removed", None),
            Activity::Silent if is_own => ("stopped", None),
            Activity::Silent => ("silent", None),
            Activity::Running { committed_index, .. } => ("running", committed_index),
            Activity::HasQuorum(_) => ("has-quorum", None),
        };
        let index =
            last.map(|it| it.index.to_string()).or(committed_index.map(|it| format!("at least {it}")));
        rows.push(vec![
            format!("{}{}", member.name, if is_own { " (this host)" } else { "" }).trim().into(),
            member.id.to_string(),
            format!("{state}{}", if member.is_learner { " learner" } else { "" }),
            index.unwrap_or("-".into()),
            last.map_or("-".into(), |it| it.term.to_string()),
        ]);
        entries.push(json!({
            "id": member.id, "name": member.name, "isThisHost": is_own, "isLearner": member.is_learner,
            "state": state, "lastIndex": last.map(|it| it.index), "lastTerm": last.map(|it| it.term),
        }));
    }
    report.say(text::table(&rows));
    report.set("members", entries);
}

/// The fix for `status` to give when it finds no quorum. Without a `view`, it needs this host's data.
pub async fn advise(view: Option<&View>, cluster: &Cluster, is_on_a_node: bool) -> Option<String> {
    let local = if is_on_a_node { LocalMember::find(None).await.ok().flatten() } else { None };
    let data = local.as_ref().and_then(|member| read_data(member).ok().flatten());
    let members = match view {
        Some(view) => view.members.iter().map(|it| it.member.clone()).collect(),
        None => on_disk(local.as_ref().filter(|_| data.is_some())?),
    };
    let mut asked = cluster.clone();
    let (survey, record) = tokio::join!(
        of_members(Known { members, data }, local.as_ref(), cluster.credentials()),
        store::last_known_record(&mut asked)
    );
    Some(advice::without_a_quorum(&survey, record.ok().flatten().as_ref()))
}
