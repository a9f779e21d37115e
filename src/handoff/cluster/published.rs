//! What a handoff publishes in the API, and how a node whose etcd is gone finds the result.

use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use crate::handoff::model::bulletin::Bulletin;
use crate::handoff::model::group::FailedMachine;
use crate::handoff::model::result::{FullResult, HandoffResult};
use crate::handoff::model::{config_map, failure_notice};
use crate::kube::{Access, Client, name_of};
use crate::kubeadm::ADMIN_KUBECONFIG;

pub const API_TIMEOUT: Duration = Duration::from_secs(5);
/// A balancer may still lead to legacy API servers, which hang without their etcd.
pub const ENOUGH_CONNECTIONS: usize = 12;

/// With `dry_run`, the API server admits it or not, but stores nothing.
pub async fn publish(api: &Client, result: &FullResult, dry_run: bool) -> Result<()> {
    put(api, &result.to_config_map()?, if dry_run { &[("dryRun", "All")] } else { &[] }).await
}

/// For the operator's view from the management cluster. The machine's own log has it all, so this may fail.
pub async fn tell_of_failure(api: impl Future<Output = Result<Client>>, failed: &FailedMachine) {
    let tell = async { put(&api.await?, &failure_notice::SLOT.holding(failed)?, &[]).await };
    if let Err(error) = tokio::time::timeout(API_TIMEOUT, tell).await.unwrap_or_else(|late| Err(late.into()))
    {
        tracing::debug!("cannot publish why this machine failed: {error:#}");
    }
}

async fn put(api: &Client, wanted: &Value, query: &[(&str, &str)]) -> Result<()> {
    let address = config_map::collection().named(name_of(wanted));
    let request = match api.get(&address).await? {
        Some(_) => api.request(Method::PUT, &address).await?,
        None => api.request(Method::POST, &config_map::collection()).await?,
    };
    api.send(request.query(query).json(wanted)).await.map(drop)
}

/// Fails unless the ConfigMap is still `current`.
pub async fn announce(api: &Client, bulletin: &Bulletin, current: Option<&Value>) -> Result<()> {
    let mut wanted = bulletin.to_config_map()?;
    match current {
        Some(current) if current["data"] == wanted["data"] => Ok(()),
        Some(current) => {
            wanted["metadata"] = current["metadata"].clone();
            api.replace(&Bulletin::address(), &wanted).await.map(drop)
        }
        None => api.create(&config_map::collection(), &wanted).await.map(drop),
    }
}

/// Through the shared endpoint, on the first of so many connections that answers.
pub async fn find(connections: usize) -> Option<FullResult> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None).ok()?;
    let ask =
        async || Client::new(access.clone()).with_timeout(API_TIMEOUT).get(&HandoffResult::address()).await;
    let tries = std::iter::repeat_with(|| Box::pin(ask())).take(connections);
    let config_map = futures::future::select_ok(tries).await.ok()?.0?;
    FullResult::from_config_map(&config_map).ok()
}
