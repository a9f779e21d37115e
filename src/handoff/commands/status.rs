//! `status`: where things stand. It changes nothing.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::Reach;
use crate::etcd::{Cluster, MemberView, View};
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::store;
use crate::handoff::cluster::topology::Topology;
use crate::handoff::engine::Run;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::state::State;
use crate::handoff::plan::{Goal, Plan};
use crate::handoff::{engine, retire};
use crate::kubeadm::PKI;
use crate::kubeadm::this_node::EtcdAccess;
use crate::report::{Outcome, Report};
use crate::text;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub reach: Reach,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let mut state = State::load()?;
    let mut cluster = match &mut state {
        Some(state) => options.reach.amend(state).and_then(|()| engine::cluster_of(state, None))?,
        None => options.reach.find()?.0,
    };
    let view = match cluster.view().await {
        Ok(view) => view,
        // The members that a legacy node knows are gone once the handoff is complete.
        Err(error) => match retire::published_result(retire::CONNECTIONS).await {
            Some(result) if state.is_none() && options.reach.endpoints.is_empty() => {
                cluster.add_endpoint(&crate::etcd::Endpoint::at(result.node_address, 2379));
                cluster
                    .view()
                    .await
                    .map_err(|_| error.context(format!("etcd was handed to {}", result.node_name)))?
            }
            _ => return Err(error),
        },
    };
    if !view.has_quorum {
        show_members(&view, None, report);
        anyhow::bail!(
            "etcd has no quorum\n  fix: start the missing members, or follow the manual's recovery page"
        );
    }

    let source = cluster.member(view.source)?;
    let stored = store::read(&source).await?;
    let record = stored.record.as_ref().map(|(record, _)| record);
    show_members(&view, record, report);

    let prefix = record.map_or(EtcdAccess::find()?.prefix, |record| record.legacy.etcd_prefix.clone());
    let pki = state.as_ref().map_or(Path::new(PKI), |state| &state.kubeadm.pki);
    match LegacyCluster::read(source, &prefix, ApiAccess::find(pki).ok().as_ref()).await {
        Ok(kubernetes) if kubernetes.exists => Topology::of(&view, &kubernetes, record).await.show(report),
        Ok(_) => report.warn(format!("etcd holds no Kubernetes cluster under {prefix}")),
        Err(error) => report.warn(format!("the topology is unknown: {error:#}")),
    }

    report.say("");
    if let Some(record) = record {
        report.say(format_args!("Handoff:   to {}, since {}", record.new_node.name, record.started_at));
        report.set("newNode", &record.new_node);
    }
    report
        .say(format_args!("Phase:     {}", record.map_or("none".into(), |record| record.phase.to_string())));
    let armed: Vec<_> = stored.retirers.iter().map(|retirer| &retirer.node).collect();
    if record.is_none_or(|record| record.phase != Phase::Complete) {
        report.say(format_args!("Will retire by themselves: {}", text::list(&armed)));
    }
    let next = next_step(cluster, state, record, report).await?;
    report.say(format_args!("Next step: {next}"));
    report.set("phase", record.map(|record| record.phase));
    report.set("retirers", armed);
    report.set("nextStep", next);
    Ok(Outcome::Done)
}

async fn next_step(
    cluster: Cluster,
    state: Option<State>,
    record: Option<&Record>,
    report: &Report,
) -> Result<String> {
    let Some(state) = state.clone().filter(|state| !state.intent.has_ended()) else {
        let aborted = state
            .and_then(|state| state.abort_reason)
            .map(|reason| format!(" (the last was aborted, because {reason})"));
        return Ok(match record.map(|record| (record.phase, &record.new_node.name)) {
            None => format!(
                "begin a handoff, with prekubeadm on the first Cluster API machine{}",
                aborted.unwrap_or_default()
            ),
            Some((Phase::Complete, _)) => "none; the handoff is complete".into(),
            Some((Phase::Aborting, _)) => "`etcd-handoff abort`, if it is not running".into(),
            Some((Phase::Removing, node)) => format!("`etcd-handoff finish` on {node}, if it is not running"),
            Some((Phase::Joining, node)) => {
                format!("kubeadm init and postkubeadm on {node}; or `etcd-handoff abort`")
            }
            Some((_, node)) => format!("`etcd-handoff finish` on {node}; or `etcd-handoff abort`"),
        });
    };
    let holding = matches!(state.intent, Intent::Hold | Intent::Finish);
    let goal = if holding { Goal::Finish } else { Goal::Guard };
    let next = match Run::new(report, goal, cluster, Some(state))?.forecast().await? {
        (steps, _) if !steps.is_empty() => steps[0].to_string(),
        (_, Plan::Wait(wait, detail)) => format!("wait for {}", engine::describe(wait, &detail)),
        (_, Plan::Refuse(refusal)) => refusal.to_string(),
        _ => "none".into(),
    };
    Ok(if holding { format!("`etcd-handoff finish` would {next}") } else { next })
}

pub(super) fn show_members(view: &View, record: Option<&Record>, report: &Report) {
    let leader = view.leader().map(|leader| leader.member);
    let mut rows = vec![
        ["MEMBER", "ID", "ROLE", "SIDE", "VERSION", "SIZE", "LAG", "PEER URLS"].map(String::from).to_vec(),
    ];
    let mut entries = Vec::new();
    for MemberView { member, status } in &view.members {
        let role = match (member.is_learner, Some(member.id) == leader) {
            (true, _) => "learner",
            (false, true) => "leader",
            (false, false) => "voter",
        };
        let side = record.map(|record| if record.legacy.has_member(member.id) { "legacy" } else { "new" });
        let (status, lag, or_dash) =
            (status.as_ref(), view.lag(member.id), |cell: Option<String>| cell.unwrap_or("-".into()));
        rows.push(vec![
            or_dash(Some(member.name.clone()).filter(|name| !name.is_empty())),
            member.id.to_string(),
            role.into(),
            or_dash(side.map(Into::into)),
            or_dash(status.ok().map(|status| status.version.to_string())),
            or_dash(status.ok().map(|status| text::bytes(status.db_bytes))),
            or_dash(lag.map(|lag| lag.to_string())),
            member.peer_urls.join(","),
        ]);
        entries.push(json!({
            "id": member.id, "name": member.name, "role": role, "side": side, "peerUrls": member.peer_urls,
            "clientUrls": member.client_urls, "healthy": status.is_ok_and(|status| status.leader.is_some()),
            "version": status.ok().map(|status| status.version), "dbBytes": status.ok().map(|status| status.db_bytes),
            "lag": lag, "error": status.err(),
        }));
    }
    report.say(format_args!("etcd cluster {}\n{}", view.cluster, text::table(&rows)));
    view.members.iter().filter_map(MemberView::ailment).for_each(|ailment| report.say(ailment));
    report.set("clusterId", view.cluster);
    report.set("members", entries);
}
