//! A member's `--quota-backend-bytes`. Before 3.6, only its metrics tell.

use anyhow::{Context, Result};

use super::{CALL_TIMEOUT, Credentials, Endpoint};
use crate::https::{self, NoAnswer};

pub const DEFAULT_BYTES: u64 = 2 << 30;
const METRIC: &str = "etcd_server_quota_backend_bytes ";

/// `None` if the member has no quota.
pub async fn of(endpoint: &Endpoint, credentials: &Credentials) -> Result<Option<u64>> {
    let metrics = page(endpoint, credentials, "/metrics").await?;
    let value = metrics.lines().find_map(|line| line.strip_prefix(METRIC)?.trim().parse::<f64>().ok());
    let value = value.with_context(|| format!("the metrics of {endpoint} name no quota"))?;
    Ok((value > 0.0).then_some(value as u64))
}

/// What the client port serves over plain HTTP requests.
pub async fn page(endpoint: &Endpoint, credentials: &Credentials, path: &str) -> Result<String> {
    let url = format!("{endpoint}{path}");
    let answer = https::get(&url, credentials.for_http(endpoint)?, CALL_TIMEOUT).await?;
    let status = answer.status();
    anyhow::ensure!(
        status.is_success(),
        NoAnswer { request: format!("GET {url}"), cause: status.to_string() }
    );
    Ok(answer.into_body())
}
