//! `status`: shows etcd's members and the state of the handoff. It changes nothing.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use clients::etcd::membership::CommitHistory;
use clients::etcd::{Cluster, View};
use clients::kubeadm::PKI;
use clients::kubeadm::this_node::EtcdAccess;
use planner::handoff::model::history::History;
use planner::handoff::model::{
    EtcdState, NewNode, Phase, PublishedResult, Record, Side, Sides, StoredKeys, reason,
};
use planner::handoff::plan::agents::Agents;
use planner::handoff::plan::start;
use planner::text;
use serde_json::json;

use super::etcd_flags::EtcdFlags;
use super::switch_status::{LegacyClients, SwitchStatus};
use super::{members, places};
use crate::decommission::nodes::LegacyNodes;
use crate::handoff::cluster::api::ApiAccess;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::topology::Topology;
use crate::handoff::cluster::{endpoint, observe, published};
use crate::handoff::machine::state_file;
use crate::migrate::new_hosts;
use crate::output::report::{Outcome, Report};
use crate::repair::recover;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub etcd_flags: EtcdFlags,
}

/// What [`survey`] needs for its slow parts, the topology and the endpoints. Without it, they are left out.
pub(crate) struct SurveyOptions {
    pub api: Option<ApiAccess>,
    /// The API servers' `--etcd-prefix`, used if there is no record.
    pub etcd_prefix: String,
}

pub(crate) async fn run(options: Options, is_brief: bool, report: &Report) -> Result<Outcome> {
    let mut state = state_file::load()?;
    let mut cluster = options.etcd_flags.cluster(state.as_mut())?;
    let is_under_way = state.as_ref().is_some_and(|state| !state.intent.has_ended());
    let is_own_etcd = options.etcd_flags.endpoints.is_empty();
    let view = match find_members(&mut cluster, !is_under_way && is_own_etcd).await {
        Ok(view) if !view.has_quorum => return Err(no_quorum(&view, &cluster, is_own_etcd, report).await),
        Ok(view) => view,
        Err(error) => {
            let fix = if is_own_etcd { recover::survey::advise(None, &cluster, true).await } else { None };
            fix.into_iter().for_each(|fix| report.advise(format!("  or: {fix}")));
            return Err(error);
        }
    };
    let pki = state.as_ref().map_or(Path::new(PKI), |state| &state.kubeadm.pki);
    let survey_options = match is_brief {
        true => None,
        false => {
            Some(SurveyOptions { api: ApiAccess::find(pki).ok(), etcd_prefix: EtcdAccess::find()?.prefix })
        }
    };
    let (etcd, topology) = survey(view, &cluster, survey_options, report).await?;
    if is_brief {
        return Ok(Outcome::Done);
    }
    let next = match (obstacle(&etcd), &etcd.keys.record) {
        // Without a record or an alarm, the only obstacle is closed admission, which `migrate` reopens.
        (_, None) if new_hosts::are_named() && etcd.alarms.is_empty() => {
            "`etcd-handoff migrate` begins the move".into()
        }
        (Some(obstacle), _) => obstacle,
        (_, Some(record)) if record.phase == Phase::Complete && new_hosts::are_named() => {
            let endpoint = record.new_node.endpoint.as_deref().unwrap_or_default();
            let next = async { LegacyNodes::from_this_node(endpoint)?.next_step().await };
            next.await
                .unwrap_or_else(|error| format!("unknown, since the API cannot be read from here: {error:#}"))
        }
        (_, Some(record)) => places::next_step(record, &etcd),
        _ if topology.is_some_and(|it| it.has_no_api_server()) => {
            "repair an API server; a handoff would be refused (legacy-api-server)".into()
        }
        _ if is_under_way => {
            "`etcd-handoff abort`, since the record of this machine's handoff is missing".into()
        }
        _ => {
            let aborted = state
                .and_then(|it| it.abort_reason)
                .map(|it| format!(" (the last was aborted, because {it})"));
            format!(
                "begin a handoff, with `etcd-handoff migrate` on your workstation{}",
                aborted.unwrap_or_default()
            )
        }
    };
    report.say(format_args!("Next step: {next}"));
    report.set("nextStep", next);
    Ok(Outcome::Done)
}

/// Shows the part of the status that is the same on every machine that reaches etcd.
pub(crate) async fn survey(
    view: View,
    cluster: &Cluster,
    survey_options: Option<SurveyOptions>,
    report: &Report,
) -> Result<(EtcdState, Option<Topology>)> {
    if !view.has_quorum {
        return Err(no_quorum(&view, cluster, false, report).await);
    }
    let etcd = observe::with_view(view, cluster, &mut CommitHistory::default()).await?;
    let (view, record) = (&etcd.view, etcd.keys.record.as_ref());
    show_alarms(&etcd, report);
    members::show(view, &etcd.keys, report);
    recover::fence::warn_of_returns(view, &cluster.member(view.source)?, cluster.credentials(), report)
        .await?;

    let mut topology = None;
    if let Some(SurveyOptions { api, etcd_prefix }) = &survey_options {
        let prefix = record.map_or(etcd_prefix, |record| &record.legacy.etcd_prefix);
        match LegacyCluster::read(cluster.member(view.source)?, prefix, api.as_ref()).await {
            Ok(kubernetes) if kubernetes.exists => {
                topology.insert(Topology::of(view, &kubernetes, record).await).show(report)
            }
            Ok(_) => report.warn(format!("etcd holds no Kubernetes cluster under {prefix}")),
            Err(error) => report.warn(format!("the topology is unknown: {error:#}")),
        }
    }

    report.say("");
    if let Some(record) = record {
        let to = if record.group.wanted.is_several() {
            text::count(record.group.wanted.count(), "machine")
        } else {
            record.new_node.name.clone()
        };
        report.say(format_args!(
            "Handoff:   to {to}, since {}, attempt {}",
            record.started_at, record.attempt.0
        ));
        report.set("newNode", &record.new_node);
        report.set("legacyEndpoint", &record.legacy.endpoint);
        report.set(
            "history",
            (record.phase != Phase::Complete)
                .then(|| History::of(record.attempt, &record.started_at, &etcd.keys.log)),
        );
    }
    report
        .say(format_args!("Phase:     {}", record.map_or("none".into(), |record| record.phase.to_string())));
    report.set("phase", record.map(|record| record.phase));
    report.set("verifiedRevision", record.and_then(|record| record.verified_revision));
    report.set("attempt", record.map(|record| record.attempt));
    report.set("startedAt", record.map(|record| &record.started_at));
    if let Some(record) = record {
        places::show(record, &etcd.keys, report);
        let mut nodes = Vec::from_iter(record.group.nodes());
        // After the handoff, the new machines may have been replaced.
        nodes.retain(|node| view.members.iter().any(|view| node.owns(&view.member)));
        if !nodes.is_empty() && survey_options.is_some() {
            show_endpoints(record, &nodes, report).await;
        }
    }
    show_agents(&etcd, report);
    show_the_switch(&etcd, survey_options.as_ref(), report).await;
    report.set("obstacle", obstacle(&etcd));
    let outlook = record.and_then(|record| places::outlook(record, view));
    outlook.into_iter().for_each(|it| report.warn(it));
    Ok((etcd, topology))
}

async fn no_quorum(view: &View, cluster: &Cluster, is_own_etcd: bool, report: &Report) -> anyhow::Error {
    members::show(view, &StoredKeys::default(), report);
    let fix = recover::survey::advise(Some(view), cluster, is_own_etcd).await.unwrap_or_default();
    anyhow::anyhow!("etcd has no quorum: {}\n  fix: {fix}", view.why_no_quorum())
}

/// Reads the members. After a complete handoff, those that a legacy node knows are gone, and the published result
/// names the new ones.
pub(crate) async fn find_members(cluster: &mut Cluster, may_have_moved: bool) -> Result<View> {
    let error = match cluster.view().await {
        Err(error) if may_have_moved => error,
        answer => return answer,
    };
    let Some(PublishedResult { result, is_proven: true }) =
        published::find(published::ENOUGH_CONNECTIONS, cluster).await
    else {
        return Err(error);
    };
    published::add_members(&result, cluster);
    let names = text::list(result.members().into_iter().map(|member| member.node_name));
    cluster.view().await.map_err(|_| error.context(format!("etcd was handed to {names}")))
}

fn show_alarms(etcd: &EtcdState, report: &Report) {
    for alarm in &etcd.alarms {
        let raiser =
            etcd.view.member(alarm.member).map_or(alarm.member.to_string(), |view| view.member.to_string());
        report.say(format_args!("ALARM: {raiser} has raised {}, so etcd takes no writes", alarm.kind));
        report.say(format_args!("  fix: {}\n", reason::alarm(alarm).fix));
    }
    let entries =
        etcd.alarms.iter().map(|alarm| json!({"member": alarm.member, "alarm": alarm.kind.to_string()}));
    report.set("alarms", entries.collect::<Vec<_>>());
}

async fn show_endpoints(record: &Record, nodes: &[&NewNode], report: &Report) {
    let name_of = |address: &SocketAddr| (record.legacy.node_at(*address), *address);
    let mut servers: Vec<_> = record.legacy.api_servers.iter().map(name_of).collect();
    servers.extend(nodes.iter().map(|node| (node.name.clone(), node.api_server())));
    let (legacy, new) = (record.legacy.endpoint.as_ref(), record.new_node.endpoint.as_ref());
    let sides = if legacy == new { vec![("both", new)] } else { vec![("legacy", legacy), ("new", new)] };

    let mut entries = Vec::new();
    for (side, address) in sides.into_iter().filter_map(|(side, address)| Some((side, address?))) {
        let reached = endpoint::destinations(address, &servers).await.map_err(|error| format!("{error:#}"));
        let label = if legacy == new { String::new() } else { format!(" ({side})") };
        report.say(match &reached {
            Ok(names) => format!("Endpoint:  {address}{label} leads to {}", text::list(names)),
            Err(cause) => format!("Endpoint:  {address}{label} does not answer: {cause}"),
        });
        let (names, error) = (reached.clone().unwrap_or_default(), reached.err());
        entries.push(json!({"address": address, "side": side, "leadsTo": names, "error": error}));
    }
    report.set("endpoints", entries);
}

fn show_agents(etcd: &EtcdState, report: &Report) {
    let armed: Vec<_> = etcd.keys.agents.iter().map(|agent| &agent.node).collect();
    let stopped: Vec<_> =
        etcd.keys.agents.iter().filter(|it| it.is_stopped_by_hand).map(|it| &it.node).collect();
    let record = etcd.keys.record.as_ref();
    if !armed.is_empty() || record.is_none_or(|record| record.phase != Phase::Complete) {
        let serving = armed.iter().filter(|node| !stopped.contains(node));
        let is_switched = record.is_some_and(|record| record.phase == Phase::Switched);
        let state = if is_switched { "Stopped by the switch" } else { "Will retire by themselves" };
        report.say(format_args!("{state}: {}", text::list(serving)));
    }
    if !stopped.is_empty() {
        report.say(format_args!("Stopped by `retire`: {}", text::list(&stopped)));
    }
    let vanished = record.map(|record| Agents { etcd, record }.vanished()).unwrap_or_default();
    if !vanished.is_empty() {
        report.say(format_args!(
            "Must retire, but `retire --on-handoff` no longer runs: {}",
            text::list(&vanished)
        ));
    }
    report.set("retirers", armed);
    report.set("stoppedRetirers", stopped);
    report.set("vanishedRetirers", vanished);
}

async fn show_the_switch(etcd: &EtcdState, survey_options: Option<&SurveyOptions>, report: &Report) {
    let (agents, mut status) = (&etcd.keys.agents, None);
    if let Some(record @ Record { phase: Phase::Switched, switch: Some(switch), .. }) = &etcd.keys.record {
        let status = status.insert(SwitchStatus::of(switch, agents));
        if let Some(SurveyOptions { api, .. }) = survey_options {
            status.read(switch, record, api.as_ref()).await;
        }
        status.lines().into_iter().for_each(|line| report.say(line));
    }
    let clients = LegacyClients::of(agents);
    LegacyClients::lines(&clients).into_iter().for_each(|line| report.say(line));
    let stopped = etcd.keys.record.as_ref().map(|record| record.stopped.clone()).unwrap_or_default();
    if !stopped.is_empty() {
        report
            .say(format_args!("Stopped on the new machines until the next switch: {}", text::list(&stopped)));
    }
    report.set("switch", status);
    report.set("legacyClients", clients);
    report.set("stoppedStandbys", stopped);
}

/// A problem that blocks every other step, with its fix.
fn obstacle(etcd: &EtcdState) -> Option<String> {
    let is_under_way = |record: &&Record| record.phase != Phase::Complete;
    let record = etcd.keys.record.as_ref().filter(is_under_way);
    if let Some(alarm) = etcd.alarms.first() {
        let or_back =
            record.filter(|it| it.phase.is_reversible()).map_or("", |_| "; or `etcd-handoff abort`");
        return Some(format!("{}{or_back}", reason::alarm(alarm).fix));
    }
    let Some(record) = record else {
        let closed = etcd.keys.closed()?;
        return start::require_no_abort(closed, None)
            .err()
            .map(|it| format!("none; {}: {}", it.observed, it.fix));
    };
    let sides = Sides { record, view: &etcd.view };
    let unknown: Vec<_> = sides.members(Side::Unknown).map(|view| &view.member).collect();
    let refusal = (!unknown.is_empty()).then(|| reason::unknown_members(&unknown));
    let refusal =
        refusal.or_else(|| reason::full_disks(&etcd.keys.full_disks)).filter(|_| record.phase.is_a_hold())?;
    Some(format!(
        "`etcd-handoff finish` would refuse ({}): {}\n  fix: {}",
        refusal.name(),
        refusal.observed,
        refusal.fix
    ))
}
