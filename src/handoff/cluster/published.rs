//! What a handoff publishes in the API, and how a node whose etcd is gone finds the result.

use std::time::Duration;

use anyhow::Result;
use reqwest::Method;
use serde_json::Value;

use crate::handoff::model::bulletin::Bulletin;
use crate::handoff::model::result::{self, FullResult, HandoffResult};
use crate::kube::{Access, Client, Resource};
use crate::kubeadm::ADMIN_KUBECONFIG;

const API_TIMEOUT: Duration = Duration::from_secs(5);
/// A balancer may still lead to legacy API servers, which hang without their etcd.
pub const ENOUGH_CONNECTIONS: usize = 12;

/// With `dry_run`, the API server admits it or not, but stores nothing.
pub async fn publish(api: &Client, result: &FullResult, dry_run: bool) -> Result<()> {
    let request = match api.get(&HandoffResult::address()).await? {
        Some(_) => api.request(Method::PUT, &HandoffResult::address()).await?,
        None => {
            api.request(Method::POST, &Resource::new("v1", "configmaps").within(result::NAMESPACE)).await?
        }
    };
    let query: &[_] = if dry_run { &[("dryRun", "All")] } else { &[] };
    api.send(request.query(query).json(&result.to_config_map()?)).await.map(drop)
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
        None => {
            api.create(&Resource::new("v1", "configmaps").within(result::NAMESPACE), &wanted).await.map(drop)
        }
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
