//! Answers the planner's questions. `Ok` is yes, and an error says why not.

use anyhow::{Context, Result, ensure};
use clients::network;
use clients::pki::Certificate;
use futures::future::try_join_all;
use planner::handoff::model::{AgentStatus, EtcdState, Probe, Record, RunOptions, Watch};
use planner::handoff::plan::details;
use planner::text;

use super::host::Host;
use super::signs;
use crate::handoff::cluster::{access_rules, after_init, api, endpoint, published, restore};
use crate::node::api_server;

pub async fn answer(
    host: &Host<'_>,
    probe: Probe,
    etcd: &EtcdState,
    watch: &mut Watch,
    options: &RunOptions,
) -> Result<()> {
    let own_record = host.own_record(etcd).ok();
    let record = || own_record.as_ref().context("there is no record");
    let node_in = |claim| anyhow::Ok(&record()?.group.place(claim).context("it has no place")?.node);
    let own_certificate = || Certificate::load(&host.pki.join("apiserver.crt"));
    let node_is_gone = async |name: &str| {
        restore::require_cleared_away(&host.objects(etcd, record()?)?, record()?, name).await
    };
    match probe {
        Probe::MemberListens => network::knock(host.peer_address()?).await,
        Probe::LocalApiClosed => {
            let address = host.new_machine()?.node.api_server();
            ensure!(!api_server::is_listening(address).await, "it still listens at {address}");
            Ok(())
        }
        Probe::NodeIsReady => after_init::require_ready_node(&host.local_api()?, host.new_machine()?).await,
        Probe::OwnNodeIsGone => node_is_gone(&host.new_machine()?.node.name).await,
        Probe::ApiServerIsReady(claim) => {
            let (node, is_marked) = (node_in(claim)?, host.new_machine()?.kubeadm.marks_control_plane);
            let ready =
                after_init::require_success(&host.api_at(node.api_server())?, &node.name, is_marked).await;
            ready.with_context(|| format!("the API server of {} is not ready", node.name))
        }
        Probe::NewApiServerIsReady => {
            host.new_api(record()?).await.context("no new API server is ready").map(drop)
        }
        Probe::LegacyApiServerIsReady => {
            let (record, _) = host.record_and_baseline(etcd)?.context("there is no record")?;
            host.legacy_api(&record).await.map(drop)
        }
        Probe::AnyApiServerIsReady => host.any_api(record()?).await.map(drop),
        Probe::ArmedNodesServe => {
            let ask = async |agent: &AgentStatus| {
                api::require_ready(&host.api_at(agent.api_server)?).await.with_context(|| agent.node.clone())
            };
            try_join_all(etcd.keys.agents.iter().filter(|agent| !agent.is_stopped_by_hand).map(ask))
                .await
                .map(drop)
        }
        Probe::EndpointLeadsToEvery => endpoints_lead_to(record()?.group.places.len(), record()?).await,
        Probe::EndpointLeadsToTheOthers => endpoints_lead_to_the_others(record()?).await,
        Probe::EndpointLeadsToAny => endpoints_lead_to(1, record()?).await,
        Probe::EndpointLeadsElsewhere => {
            endpoint::require_leads_elsewhere(record()?, &own_certificate()?).await
        }
        Probe::LegacyEndpointLeadsHere => {
            let legacy = record()?.legacy.endpoint.as_ref().context("is unknown")?;
            endpoint::require_leads_here(legacy, record()?, &own_certificate()?).await
        }
        Probe::EndpointLeadsToLegacy => endpoint::require_leads_to_legacy(record()?).await,
        Probe::KubeletsUseTheEndpoint => {
            signs::require_untied_kubelets(host, record()?, watch, options).await
        }
        Probe::VitalSigns => signs::read(host, record()?, watch).await,
        Probe::EndpointsAreOne => endpoint::require_one_address(record()?).await,
        Probe::KubeadmConfigClean => {
            ensure!(!host.has_unnoted_kubeadm_run(etcd), "what kubeadm wrote has not been noted");
            after_init::require_tidy(&host.local_api()?, host.new_machine()?, record()?).await
        }
        Probe::AccessRulesAsFound => {
            let Some(baseline) = etcd.keys.found_by_this_attempt() else { return Ok(()) };
            access_rules::require_as_found(&host.objects(etcd, record()?)?, &baseline.access_rules).await
        }
        Probe::ObjectsAsFound => {
            let Some((record, baseline)) = &host.record_and_baseline(etcd)? else { return Ok(()) };
            let objects = host.objects_through(&record.legacy.api_servers, etcd, record)?;
            if record.group.policy().has_helping_guardians() {
                published::require_no_progress(&objects, &host.pki).await?;
            }
            restore::require_as_found(&objects, record, baseline.as_ref()).await
        }
        Probe::ResultPublished => {
            let published = published::signed_result(&host.new_api(record()?).await?, &host.pki).await?;
            let published = published.context("there is none")?.members();
            let due = details::result_of(record()?, &etcd.view, String::new());
            ensure!(due.is_some_and(|due| due.members() == published), "it is an older one");
            Ok(())
        }
        Probe::NodeIsGone(claim) => node_is_gone(&node_in(claim)?.name).await,
        Probe::LegacyNodeIsGone(index) => {
            let name = &record()?.legacy.nodes.get(index).context("it is not recorded")?.name;
            ensure!(
                !host.objects(etcd, record()?)?.exists(&format!("minions/{name}")).await?,
                "the Node {name} exists"
            );
            Ok(())
        }
    }
}

/// Of two endpoints, one may be able to lead back to this machine. It must then lead to every machine.
async fn endpoints_lead_to_the_others(record: &Record) -> Result<()> {
    let others = record.group.nodes().filter(|node| node.name != record.new_node.name);
    let others: Vec<_> = others.map(|node| node.api_server()).collect();
    let may_be_alone = record.phase.stops_the_legacy_side();
    let mut passed = Vec::new();
    for required in details::required_endpoints(record) {
        passed
            .push((required, endpoint::require_leads_to_all_but_here(required, &others, may_be_alone).await));
    }
    ensure!(passed.iter().any(|(_, outcome)| outcome.is_ok()), "it does not only fail to lead back here");
    for (required, _) in passed.iter().filter(|(_, outcome)| outcome.is_err()) {
        leads_to(required, record.group.places.len(), record).await?;
    }
    Ok(())
}

/// Each required endpoint must lead to at least `machines` of the new machines.
async fn endpoints_lead_to(machines: usize, record: &Record) -> Result<()> {
    for required in details::required_endpoints(record) {
        leads_to(required, machines, record).await?;
    }
    Ok(())
}

async fn leads_to(required: &str, machines: usize, record: &Record) -> Result<()> {
    let servers: Vec<_> = record.group.nodes().map(|node| (node.name.clone(), node.api_server())).collect();
    endpoint::require_beyond_loopback(required).await?;
    let reached = endpoint::destinations(required, &servers)
        .await
        .with_context(|| format!("{required} does not answer"))?;
    let missed = servers.iter().filter(|(name, _)| !reached.contains(name));
    let missed: Vec<_> = missed.map(|(name, address)| format!("{name} ({address})")).collect();
    ensure!(servers.len() - missed.len() >= machines, "{required} does not lead to {}", text::list(missed));
    Ok(())
}
