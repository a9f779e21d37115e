//! This node's keepalived, be it a static pod or a service.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::kubeadm::{Component, this_node};
use clients::network;
use clients::pki::tls;
use clients::process::{self, Process};

use super::manifests::{self, ManifestStash};
use super::systemd;
use crate::virtual_ip::keepalived::{self, Instance};

const UNIT: &str = "keepalived";
const TIMEOUT: Duration = Duration::from_secs(2);

fn processes() -> impl Iterator<Item = Process> {
    Process::on_host_network(UNIT)
}

/// Whether keepalived runs in a way that [`stop`] can stop, which excludes a DaemonSet.
pub fn is_in_service() -> Result<bool> {
    Ok(manifests::in_service(Component::Keepalived)? || processes().any(|process| process.is_of_unit(UNIT)))
}

/// The configured VRRP instances, if keepalived is in service or retired.
pub fn instances() -> Result<Vec<Instance>> {
    let is_in_use = this_node::manifest(Component::Keepalived)?.is_some() || is_in_service()?;
    if is_in_use { keepalived::on_this_node() } else { Ok(Vec::new()) }
}

/// Whether keepalived is in service for the address of `host`, and for nothing else.
pub async fn holds_only(host: &str) -> Result<bool> {
    if !is_in_service()? {
        return Ok(false);
    }
    let host = network::spellings_of(host).await;
    Ok(matches!(&keepalived::on_this_node()?[..], [only] if only.holder().holds(&host)))
}

/// Fails unless keepalived runs. As a service it also needs `curl`, for the health check in a new machine's
/// config.
pub async fn require_running() -> Result<()> {
    ensure!(processes().next().is_some(), "keepalived does not run");
    if !manifests::in_service(Component::Keepalived)? {
        process::output_of("curl", &["--version"], TIMEOUT).await.context("keepalived's check needs curl")?;
    }
    Ok(())
}

/// Whether clients would find no API server, were this node to hold the address.
pub async fn leads_nowhere((host, port): &(String, u16)) -> bool {
    let (mut own, local) = (network::resolve(host).await.unwrap_or_default(), network::local_addresses());
    own.retain(|address| local.contains(address));
    for address in own.into_iter().chain([IpAddr::from([127, 0, 0, 1])]) {
        if tls::served_certificate(&address.to_string(), *port, TIMEOUT).await.is_ok() {
            return false;
        }
    }
    true
}

/// Stops keepalived, also across reboots. It releases its addresses as it stops, and tells the other nodes.
pub async fn stop(stash: ManifestStash) -> Result<()> {
    stash.take(&[Component::Keepalived])?;
    if stash.holds(Component::Keepalived)? {
        Ok(())
    } else {
        systemd::systemctl(&["disable", "--now", UNIT]).await
    }
}

pub async fn start(stash: ManifestStash) -> Result<()> {
    stash.put_back(&[Component::Keepalived])?;
    match manifests::in_service(Component::Keepalived)? || !systemd::is_init() {
        true => Ok(()),
        false => systemd::systemctl(&["enable", "--now", UNIT]).await,
    }
}
