//! Answers the questions about several machines. An error names the machine that it is about.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::site::Site;
use crate::handoff::cluster::{after_init, api, endpoint, restore};
use crate::handoff::model::facts::Facts;
use crate::handoff::model::group::{ClaimId, Place};
use crate::handoff::model::record::{Record, Retirer};
use crate::handoff::plan::cluster::details;
use crate::text;

fn places(facts: &Facts) -> &[Place] {
    facts.annex.group.as_ref().map_or(&[], |group| &group.places)
}

pub async fn every_api_server_is_ready(site: &Site<'_>, facts: &Facts) -> Result<()> {
    let marks_control_plane = site.first_machine()?.kubeadm.marks_control_plane;
    let ask = async |Place { node, .. }: &Place| {
        let api = site.api_at(node.api_server())?;
        let ready = after_init::require_success(&api, &node.name, marks_control_plane).await;
        ready.with_context(|| format!("the API server of {} is not ready", node.name))
    };
    try_join_all(places(facts).iter().map(ask)).await.map(drop)
}

/// With `every`, it must lead to each new machine; else to any.
pub async fn endpoint_leads_there(record: &Record, facts: &Facts, every: bool) -> Result<()> {
    let servers: Vec<(String, SocketAddr)> =
        places(facts).iter().map(|place| (place.node.name.clone(), place.node.api_server())).collect();
    for required in details::required_endpoints(record) {
        endpoint::require_beyond_loopback(required).await?;
        let reached = endpoint::destinations(required, &servers)
            .await
            .with_context(|| format!("{required} does not answer"))?;
        let missed: Vec<_> = servers.iter().filter(|(name, _)| !reached.contains(name)).collect();
        ensure!(
            if every { missed.is_empty() } else { missed.len() < servers.len() },
            "{required} does not lead to {}",
            text::list(missed.iter().map(|(name, address)| format!("{name} ({address})")))
        );
    }
    Ok(())
}

pub async fn armed_nodes_serve(site: &Site<'_>, retirers: &[Retirer]) -> Result<()> {
    let ask = async |retirer: &Retirer| {
        let ready = api::require_ready(&site.api_at(retirer.api_server)?).await;
        ready.with_context(|| retirer.node.clone())
    };
    try_join_all(retirers.iter().filter(|retirer| !retirer.is_stopped_by_hand).map(ask)).await.map(drop)
}

pub async fn node_is_gone(
    site: &Site<'_>,
    record: &Record,
    facts: &Facts,
    claim: Option<ClaimId>,
) -> Result<()> {
    let node = match claim {
        Some(claim) => {
            &places(facts).iter().find(|place| place.claim == claim).context("it has no place")?.node
        }
        None => &site.first_machine()?.node,
    };
    restore::require_cleared_away(&site.objects_through_any(facts, record)?, record, &node.name).await
}

pub async fn legacy_node_is_gone(
    site: &Site<'_>,
    record: &Record,
    facts: &Facts,
    index: usize,
) -> Result<()> {
    let node = record.legacy.nodes.get(index).context("it is not recorded")?;
    let exists = site.objects_through_any(facts, record)?.exists(&format!("minions/{}", node.name)).await?;
    ensure!(!exists, "the Node {} exists", node.name);
    Ok(())
}
