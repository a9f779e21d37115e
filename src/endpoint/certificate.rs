//! On a control plane: proves that the endpoint leads to this cluster's API servers, and lets this one serve it.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::files;
use clients::kubeadm::PKI;
use clients::pki::Certificate;
use clients::progress::Wait;
use planner::handoff::model::Check;
use planner::refusal::Refusal;
use planner::text;

use super::Change;
use crate::capi::Reason;
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::legacy::ControlPlane;
use crate::handoff::checks::shared_endpoint::bound_to_a_node;
use crate::handoff::cluster::{endpoint, signed};
use crate::host::survey::Stored;

/// An API server is told of a new file at once, and also reads it every minute.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(90);

pub async fn add_the_name(change: &Change) -> Result<Vec<String>> {
    let (Some(endpoint), node) = (&change.endpoint, ControlPlane::on_this_node()?) else {
        return Ok(Vec::new());
    };
    if change.dry_run {
        require_leads_here(endpoint).await?;
    }
    let path = node.api_server.file("tls-cert-file").context("the API server has no --tls-cert-file")?;
    let own = (node.address().context("the API server has no --advertise-address")?, node.api_port()).into();
    let is_served = async || endpoint::own_certificate(own).await.is_some_and(|it| it.covers(&endpoint.host));
    let mut chain = Certificate::load_bundle(&path)?;
    let is_written = chain[0].covers(&endpoint.host);
    if is_written && is_served().await {
        return Ok(Vec::new());
    }
    if !is_written {
        let signed =
            signed::own_ca(PKI.as_ref()).and_then(|ca| ca.with_another_name(&chain[0], &endpoint.host));
        chain[0] = signed.map_err(|error| {
            let observed = format!("{} cannot be issued again on {}: {error:#}", path.display(), change.node);
            let fix = format!("put the CA's key there; or issue it with the name {} yourself", endpoint.host);
            Refusal::new(Reason::KeyMissing, observed, fix)
        })?;
    }
    if !change.dry_run {
        files::rewrite(&path, text::joined(chain.iter().map(Certificate::pem), ""))?;
        let mut wait = Wait::up_to(RELOAD_TIMEOUT);
        while !is_served().await {
            wait.pause(format_args!("the API server to load {}", path.display())).await?;
        }
        tracing::info!("the API server's certificate has the name {}", endpoint.host);
    }
    Ok(vec![format!(
        "Add {} to the API server's certificate, with the same key and no restart",
        endpoint.host
    )])
}

async fn require_leads_here(endpoint: &ApiEndpoint) -> Result<()> {
    let cluster = Stored::read().await?.cluster;
    let servers = Vec::from_iter(cluster.api_addresses.iter().map(|address| (address.to_string(), *address)));
    let is_known = |name: &String| servers.iter().any(|(known, _)| known == name);
    let fault = match bound_to_a_node(&endpoint.host, &cluster).await {
        Some(fault) => fault,
        None => match endpoint::destinations(&endpoint.to_string(), &servers).await {
            Ok(reached) if reached.iter().all(is_known) => return Ok(()),
            Ok(_) => "leads to a server that is not one of this cluster's API servers".into(),
            Err(error) => format!("does not answer: {error:#}"),
        },
    };
    let backends = text::list(&cluster.api_addresses);
    let fix = format!("set up a virtual IP, or a load balancer that passes TCP on to {backends}");
    Err(Check::Endpoint.refuse(format!("{endpoint} {fault}"), fix).into())
}
