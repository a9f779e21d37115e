//! `recover --rejoin`: brings a host that was left behind into the cluster that has a quorum.

use anyhow::Result;
use clients::etcd::database::Database;
use clients::etcd::{Cluster, Credentials, Endpoint, Member, endpoints_in, parse_endpoints, wal};
use planner::handoff::model::Phase;
use planner::recover::rejoin::{self, Found, Host, Way};

use super::control_plane::{self, ControlPlane};
use super::{Options, journal, stop};
use crate::handoff::cluster::store;
use crate::handoff::commands::EtcdFlags;
use crate::handoff::machine::state_file;
use crate::node::etcd::LocalMember;
use crate::output::report::{Outcome, Report};
use crate::repair::member::{self, this_node};

pub async fn run(member: Option<LocalMember>, options: &Options, report: &Report) -> Result<Outcome> {
    let (mut endpoints, control_plane) = (parse_endpoints(&options.endpoints)?, ControlPlane::find()?);
    let credentials = match &member {
        Some(member) => {
            endpoints.extend(known_to(member)?);
            member.credentials(&options.credentials)?
        }
        None => {
            let flags = EtcdFlags { endpoints: Vec::new(), credentials: options.credentials.clone() };
            let (cluster, access) = flags.find()?;
            endpoints.extend(access.endpoints);
            cluster.credentials().clone()
        }
    };
    let (host, clusters) = (host(member.as_ref())?, with_a_quorum(&endpoints, &credentials).await?);
    let (chosen, way) = rejoin::choose(&host, &clusters)?;
    let is_unfinished = this_node::journal()?.is_some_and(|journal| journal.cluster == chosen.view.cluster);
    let joins = member.as_ref().filter(|_| way == Way::AsLearner || is_unfinished);
    let is_stopped = member.as_ref().map(LocalMember::in_service).transpose()? == Some(false);
    let is_aborting = chosen.record.as_ref().is_some_and(|record| record.phase == Phase::Aborting);
    let is_due = is_stopped || control_plane.is_off()? || (is_aborting && control_plane.exists());
    if joins.is_none() && !is_due {
        tracing::info!("nothing to do: this host is in service, in a cluster that has a quorum");
        return Ok(Outcome::NothingToDo);
    }
    let (id, size) = (chosen.view.cluster, planner::text::count(chosen.view.members.len(), "member"));
    report.set("clusterId", id);
    if options.dry_run {
        let how = if joins.is_some() { "set this member's data aside, and join" } else { "serve from" };
        report.say(format_args!(
            "Nothing was changed. A real run would {how} the etcd cluster {id}, of {size}."
        ));
        return Ok(Outcome::Done);
    }

    match (joins, &member) {
        (Some(member), _) => {
            if !is_unfinished {
                stop::stop_now(member, options.timeout).await?;
                journal::delete(member)?;
            }
            let voters = chosen.view.voters().flat_map(|voter| endpoints_in(&voter.member.client_urls));
            let cluster = Cluster::new(voters.chain(endpoints).collect(), credentials).expecting(id);
            member::rejoin(member.clone(), cluster, options.timeout, report).await?;
        }
        (None, Some(member)) if is_stopped => member.start().await?,
        (None, _) => {}
    }
    control_plane::follow(id)?;
    control_plane.start().await?;
    // An etcd host that rejoins has nothing to add about the handoff.
    if control_plane.exists() {
        control_plane
            .conclude(chosen.record.as_ref(), (&options.credentials, options.timeout), report)
            .await?;
        report.say("This control plane serves again.");
    }
    Ok(Outcome::Done)
}

pub(super) fn host(member: Option<&LocalMember>) -> Result<Host> {
    let (id, cluster) = member.and_then(|member| wal::owner_of(&member.log())).unzip();
    let member = member.map(|LocalMember { identity, .. }| Member {
        id: id.unwrap_or_default(),
        name: identity.name.clone(),
        peer_urls: identity.peer_urls.clone(),
        ..Member::default()
    });
    Ok(Host { member, cluster, attempt: state_file::load()?.map(|state| state.attempt) })
}

/// Where the members that this host has known may answer.
pub(super) fn known_to(member: &LocalMember) -> Result<Vec<Endpoint>> {
    let mut members = Database::read(&member.database()).map(|it| it.members).unwrap_or_default();
    members.extend(this_node::journal()?.into_iter().flat_map(|journal| journal.others));
    members.extend(journal::load()?.into_iter().flat_map(|journal| journal.lost));
    let listed = members.iter().flat_map(|it| endpoints_in(&it.client_urls));
    Ok(listed.chain(member.initial_endpoints()).chain(member.client_urls.iter().cloned()).collect())
}

/// Each cluster that has a quorum at one of `endpoints`.
pub(super) async fn with_a_quorum(endpoints: &[Endpoint], credentials: &Credentials) -> Result<Vec<Found>> {
    let answers = Cluster::new(Vec::new(), credentials.clone()).ask(endpoints).await;
    let mut clusters: Vec<Found> = Vec::new();
    for (endpoint, status) in
        endpoints.iter().zip(answers).filter_map(|(at, answer)| Some((at, answer.ok()?)))
    {
        if status.leader.is_none()
            || status.is_learner
            || clusters.iter().any(|it| it.view.cluster == status.cluster)
        {
            continue;
        }
        let mut cluster = Cluster::new(vec![endpoint.clone()], credentials.clone()).expecting(status.cluster);
        if let Some(view) = cluster.view().await.ok().filter(|view| view.has_quorum) {
            let etcd = cluster.member(view.source)?;
            clusters.push(Found {
                view,
                note: store::note_of(&etcd).await?,
                record: store::read(&etcd).await?.record,
            });
        }
    }
    Ok(clusters)
}
