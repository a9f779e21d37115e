//! Where the control-plane endpoint leads, as the serving certificates behind it show.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clients::network;
use clients::pki::{Certificate, tls};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use planner::handoff::model::Record;

/// A balancer that spreads evenly over six backends misses one in this many tries 1 time in 6,000.
const CONNECTIONS: usize = 48;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const NEXT_AFTER: Duration = Duration::from_millis(100);
const TIME_FOR_ALL: Duration = Duration::from_secs(3);
/// No `--tls-sni-cert-key` covers this name, so each API server answers with its own certificate.
const UNMATCHED_NAME: &str = "etcd-handoff.invalid";

pub async fn require_leads_here(endpoint: &str, record: &Record, own: &Certificate) -> Result<()> {
    require_beyond_loopback(endpoint).await?;
    find(endpoint, &[record.new_node.api_server()], |served| served == own).await.map_err(|seen| {
        let backend = record.new_node.api_server();
        anyhow::anyhow!("{endpoint} does not lead to this node: {seen}; the backend to add is {backend}")
    })
}

/// Some providers map the endpoint to loopback on a control plane, since their balancer cannot lead back to it.
pub async fn require_beyond_loopback(endpoint: &str) -> Result<()> {
    let (host, _) = host_and_port(endpoint)?;
    ensure!(
        !network::leads_to_loopback(&host).await,
        "{endpoint} is loopback on this machine, so a connection from here proves nothing; \
         try it from a worker, then add --skip-check endpoint"
    );
    Ok(())
}

pub async fn require_one_address(record: &Record) -> Result<()> {
    let resolve = async |endpoint: &Option<String>| {
        let (host, port) = host_and_port(endpoint.as_deref().unwrap_or_default())?;
        anyhow::Ok((BTreeSet::from_iter(network::resolve(&host).await?), port))
    };
    ensure!(
        resolve(&record.legacy.endpoint).await? == resolve(&record.new_node.endpoint).await?,
        "they differ"
    );
    Ok(())
}

/// The names of those `servers` that new connections to `endpoint` reach.
pub async fn destinations(endpoint: &str, servers: &[(String, SocketAddr)]) -> Result<BTreeSet<String>> {
    let ask = async |(name, address): &(String, SocketAddr)| {
        Some((served_at(*address, UNMATCHED_NAME).await?, name.clone()))
    };
    let known: Vec<_> = join_all(servers.iter().map(ask)).await.into_iter().flatten().collect();
    let mut reached = BTreeSet::new();
    let addresses: Vec<_> = servers.iter().map(|(_, address)| *address).collect();
    let outcome = find(endpoint, &addresses, |served| {
        let name = known.iter().find(|(certificate, _)| certificate == served).map(|(_, name)| name.as_str());
        reached.insert(name.unwrap_or("an API server that does not answer at its own address").to_owned());
        known.iter().all(|(_, name)| reached.contains(name))
    });
    match outcome.await {
        Err(error) if reached.is_empty() => Err(error),
        _ => Ok(reached),
    }
}

/// Whether `endpoint` leads to each of `others`, and also lets connections go unanswered. Unless `may_be_alone`, some
/// API server must answer, since a firewall would leave them unanswered too.
pub async fn require_leads_to_all_but_here(
    endpoint: &str,
    others: &[SocketAddr],
    may_be_alone: bool,
) -> Result<()> {
    require_beyond_loopback(endpoint).await?;
    let served = join_all(others.iter().map(|address| served_at(*address, UNMATCHED_NAME))).await;
    let mut missing: Vec<_> =
        served.into_iter().collect::<Option<_>>().context("a machine does not answer")?;
    let (mut has_answered, mut has_hung) = (may_be_alone, false);
    connect_until(endpoint, others, |outcome| {
        match outcome {
            Ok(served) => {
                missing.retain(|it| it != served);
                has_answered = true;
            }
            Err(error) => has_hung |= error.is::<tls::NoAnswer>(),
        }
        missing.is_empty() && has_answered && has_hung
    })
    .await
}

pub async fn require_leads_elsewhere(record: &Record, own: &Certificate) -> Result<()> {
    let Some(endpoint) = record.legacy.endpoint.as_ref().or(record.new_node.endpoint.as_ref()) else {
        return Ok(());
    };
    find(endpoint, &[record.new_node.api_server()], |served| served != own)
        .await
        .with_context(|| format!("{endpoint} leads to no other API server"))
}

pub async fn require_leads_to_legacy(record: &Record) -> Result<()> {
    let (Some(endpoint), servers) = (&record.legacy.endpoint, &record.legacy.api_servers) else {
        return Ok(());
    };
    let legacy = join_all(servers.iter().map(|address| served_at(*address, UNMATCHED_NAME))).await;
    find(endpoint, servers, |served| legacy.iter().flatten().any(|it| it == served))
        .await
        .with_context(|| format!("{endpoint} leads to no legacy API server"))
}

fn host_and_port(endpoint: &str) -> Result<(String, u16)> {
    network::host_and_port(endpoint, 6443).context("it is no address")
}

/// The certificate of `--tls-cert-file`, as the API server has it now.
pub async fn own_certificate(server: SocketAddr) -> Option<Certificate> {
    served_at(server, UNMATCHED_NAME).await
}

async fn served_at(server: SocketAddr, name: &str) -> Option<Certificate> {
    tls::served_for(name, (&server.ip().to_string(), server.port()), CONNECT_TIMEOUT).await.ok()
}

/// The TLS server name to send. A balancer may route by the endpoint's name, so that is preferred.
/// But a certificate that the servers share for that name would not tell them apart.
async fn name_to_ask_for<'a>(host: &'a str, servers: &[SocketAddr]) -> &'a str {
    let has_another = async |server: &SocketAddr| {
        let (named, own) = futures::join!(served_at(*server, host), served_at(*server, UNMATCHED_NAME));
        named.zip(own).is_some_and(|(named, own)| named != own)
    };
    let is_address = host.parse::<IpAddr>().is_ok();
    if is_address || join_all(servers.iter().map(has_another)).await.contains(&true) {
        UNMATCHED_NAME
    } else {
        host
    }
}

/// Connects to `endpoint` again and again, until it serves a certificate that is `wanted`.
async fn find(
    endpoint: &str,
    servers: &[SocketAddr],
    mut wanted: impl FnMut(&Certificate) -> bool,
) -> Result<()> {
    connect_until(endpoint, servers, |outcome| outcome.as_ref().is_ok_and(&mut wanted)).await
}

/// A connection that is slow to answer does not hold up the next, since some backends may never answer.
async fn connect_until(
    endpoint: &str,
    servers: &[SocketAddr],
    mut is_enough: impl FnMut(&Result<Certificate>) -> bool,
) -> Result<()> {
    let (host, port) = host_and_port(endpoint)?;
    let name = name_to_ask_for(&host, servers).await;
    let (started, mut begun, mut answers, mut failure) = (Instant::now(), 0, 0, None);
    let mut open = FuturesUnordered::new();
    loop {
        if begun < CONNECTIONS && started.elapsed() < TIME_FOR_ALL {
            open.push(tls::served_for(name, (&host, port), CONNECT_TIMEOUT));
            begun += 1;
        }
        match tokio::time::timeout(NEXT_AFTER, open.next()).await {
            Ok(Some(outcome)) if is_enough(&outcome) => return Ok(()),
            Ok(Some(Ok(_))) => answers += 1,
            Ok(Some(Err(error))) => failure = Some(error),
            Ok(None) => break,
            Err(_) => {}
        }
    }
    match failure {
        Some(error) if answers == 0 => Err(error),
        _ => bail!("{answers} new connections all showed another certificate"),
    }
}
