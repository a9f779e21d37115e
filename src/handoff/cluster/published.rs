//! What a handoff publishes in the API, and how a node whose etcd is gone finds the result.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use clients::etcd::{Cluster, Connection, Endpoint};
use clients::kube::{Access, Client};
use clients::kubeadm::{ADMIN_KUBECONFIG, PKI};
use clients::transient;
use planner::handoff::model::{AttemptId, FailedMachine, HandoffResult, PublishedResult, Record};
use serde_json::json;

use super::objects::{ConfigMap, Objects};
use super::{signed, store};
use crate::handoff::cluster::config_map::{self, NAMESPACE};
use crate::handoff::cluster::unsigned_result;

pub const API_TIMEOUT: Duration = Duration::from_secs(5);
/// How many connections to try at once. A load balancer may still lead to legacy API servers, which hang without
/// their etcd.
pub const ENOUGH_CONNECTIONS: usize = 12;

pub async fn publish(api: &Client, pki: &Path, result: &HandoffResult) -> Result<()> {
    signed::write(api, &signed::own_ca(pki)?, &config_map::of_result(result)?).await.map(drop)
}

/// Fails unless this node can sign the result, and the API server would admit it.
pub async fn try_publishing(api: &Client, pki: &Path, result: &HandoffResult) -> Result<()> {
    signed::try_writing(api, &signed::own_ca(pki)?, &config_map::of_result(result)?).await
}

pub async fn signed_result(api: &Client, pki: &Path) -> Result<Option<HandoffResult>> {
    config_map::RESULT
        .read(&api.get(&config_map::RESULT.address()).await?.unwrap_or_default(), &signed::trusted_cas(pki)?)
}

/// Publishes a failure for `status --cluster`. An error is ignored, since the machine's own log has the cause too.
pub async fn publish_failure(
    api: impl Future<Output = Result<Client>>,
    pki: &Path,
    attempt: Option<AttemptId>,
    failed: &FailedMachine,
) {
    let publish = async {
        let (ca, notice) = (signed::own_ca(pki)?, config_map::FAILURE.holding(attempt, failed)?);
        signed::write(&api.await?, &ca, &notice).await
    };
    if let Err(error) =
        tokio::time::timeout(API_TIMEOUT, publish).await.unwrap_or_else(|late| Err(late.into()))
    {
        tracing::debug!("cannot publish why this machine failed: {error:#}");
    }
}

/// Fails while the progress ConfigMap exists. Only a signed one counts, or anyone who kept creating that name
/// could block an abort.
pub async fn require_no_progress(objects: &Objects, pki: &Path) -> Result<()> {
    let stored = match objects.get::<ConfigMap>(&format!("{NAMESPACE}/{}", config_map::PROGRESS.name)).await {
        Err(error) if transient::may_pass(&error) => return Err(error),
        stored => stored.ok().flatten(),
    };
    let Some(stored) = stored else { return Ok(()) };
    let is_signed = config_map::PROGRESS.is_signed(&json!(stored), &signed::trusted_cas(pki)?);
    ensure!(!is_signed, "the ConfigMap {} exists", config_map::PROGRESS.name);
    Ok(())
}

pub async fn withdraw_progress(api: &Client) -> Result<()> {
    let Some(current) = api.get(&config_map::PROGRESS.address()).await? else { return Ok(()) };
    signed::remove(api, &current).await
}

/// Reads the result through the shared endpoint, on whichever of `connections` answers first.
pub async fn find(connections: usize, cluster: &Cluster) -> Option<PublishedResult> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None).ok()?;
    let ask = async || {
        Client::new(access.clone()).with_timeout(API_TIMEOUT).get(&config_map::RESULT.address()).await
    };
    let tries = std::iter::repeat_with(|| Box::pin(ask())).take(connections);
    let config_map = futures::future::select_ok(tries).await.ok()?.0?;
    let cas = signed::trusted_cas(PKI.as_ref()).unwrap_or_default();
    if let Some(result) = config_map::RESULT.read(&config_map, &cas).ok()? {
        return Some(PublishedResult { result, is_proven: true });
    }
    let claimed = unsigned_result::read(&config_map)?;
    match is_in_the_record(&claimed, cluster.clone()).await {
        Ok(is_confirmed) => is_confirmed.then_some(PublishedResult { result: claimed, is_proven: true }),
        Err(_) => Some(PublishedResult { result: claimed, is_proven: false }),
    }
}

/// Whether etcd's record confirms an unsigned result. Its addresses are safe to dial, since whatever answers needs
/// a certificate of etcd's CA.
async fn is_in_the_record(claimed: &HandoffResult, mut cluster: Cluster) -> Result<bool> {
    add_members(claimed, &mut cluster);
    Ok(record_that_confirms(claimed, &cluster.any_member().await?).await?.is_some())
}

pub async fn record_that_confirms(claimed: &HandoffResult, voter: &Connection) -> Result<Option<Record>> {
    Ok(store::read(voter).await?.record.filter(|record| unsigned_result::is_confirmed(claimed, record)))
}

pub fn add_members(result: &HandoffResult, cluster: &mut Cluster) {
    /// More than any handoff has, so a forged result cannot name thousands.
    const MOST: usize = 9;
    for member in result.members().iter().take(MOST) {
        cluster.add_endpoint(&Endpoint::at(member.node_address, 2379));
    }
}
