//! The result of a handoff in the API: publishing it, and finding it from a node whose etcd is gone.

use std::time::Duration;

use anyhow::Result;
use reqwest::Method;

use crate::handoff::model::result::{self, HandoffResult};
use crate::kube::{Access, Client, Resource};
use crate::kubeadm::ADMIN_KUBECONFIG;

const API_TIMEOUT: Duration = Duration::from_secs(5);
/// A balancer may still lead to legacy API servers, which hang without their etcd.
pub const ENOUGH_CONNECTIONS: usize = 12;

/// With `dry_run`, the API server admits it or not, but stores nothing.
pub async fn publish(api: &Client, result: &HandoffResult, dry_run: bool) -> Result<()> {
    let request = match api.get(&HandoffResult::address()).await? {
        Some(_) => api.request(Method::PUT, &HandoffResult::address()).await?,
        None => {
            api.request(Method::POST, &Resource::new("v1", "configmaps").within(result::NAMESPACE)).await?
        }
    };
    let query: &[_] = if dry_run { &[("dryRun", "All")] } else { &[] };
    api.send(request.query(query).json(&result.to_config_map()?)).await.map(drop)
}

/// Through the shared endpoint, on the first of so many connections that answers.
pub async fn find(connections: usize) -> Option<HandoffResult> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None).ok()?;
    let ask =
        async || Client::new(access.clone()).with_timeout(API_TIMEOUT).get(&HandoffResult::address()).await;
    let tries = std::iter::repeat_with(|| Box::pin(ask())).take(connections);
    let config_map = futures::future::select_ok(tries).await.ok()?.0?;
    HandoffResult::from_config_map(&config_map).ok()
}
