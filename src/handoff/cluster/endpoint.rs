//! Where the control-plane endpoint leads, as the serving certificates behind it show.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::handoff::model::record::Record;
use crate::network;
use crate::pki::{Certificate, tls};

/// A balancer that spreads evenly over six backends misses one in this many tries 1 time in 6,000.
const CONNECTIONS: usize = 48;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const TIME_FOR_ALL: Duration = Duration::from_secs(3);

/// The new endpoint must lead here, and so must the legacy one if workers use it.
pub async fn require_leads_here(record: &Record, own: &Certificate) -> Result<()> {
    let (new, legacy) = (record.new_node.endpoint.as_ref(), record.legacy.endpoint.as_ref());
    let for_workers = legacy.filter(|_| record.legacy.has_workers && legacy != new);
    for endpoint in new.into_iter().chain(for_workers) {
        find(endpoint, |served| served == own).await.map_err(|seen| {
            let backend = record.new_node.api_server();
            anyhow::anyhow!("{endpoint} does not lead to this node: {seen}; the backend to add is {backend}")
        })?;
    }
    Ok(())
}

pub async fn require_leads_elsewhere(record: &Record, own: &Certificate) -> Result<()> {
    let Some(endpoint) = record.legacy.endpoint.as_ref().or(record.new_node.endpoint.as_ref()) else {
        return Ok(());
    };
    find(endpoint, |served| served != own)
        .await
        .with_context(|| format!("{endpoint} leads to no other API server"))
}

async fn find(endpoint: &str, wanted: impl Fn(&Certificate) -> bool) -> Result<()> {
    let (host, port) = network::host_and_port(endpoint, 6443).context("it is no address")?;
    let (started, mut answers, mut failure) = (Instant::now(), 0, None);
    for _ in (0..CONNECTIONS).take_while(|_| started.elapsed() < TIME_FOR_ALL) {
        match tls::served_certificate(&host, port, CONNECT_TIMEOUT).await {
            Ok(served) if wanted(&served) => return Ok(()),
            Ok(_) => answers += 1,
            Err(error) => failure = Some(error),
        }
    }
    match failure {
        Some(error) if answers == 0 => Err(error),
        _ => bail!("{answers} new connections all showed another certificate"),
    }
}
