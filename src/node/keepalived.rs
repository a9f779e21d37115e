//! Stops and starts this node's keepalived, be it a static pod or a service.

use anyhow::Result;

use super::shelf::{self, RETIRED};
use super::systemd;
use crate::kubeadm::Component;
use crate::process::{Namespace, Process};

const UNIT: &str = "keepalived";

pub fn is_running() -> Result<bool> {
    let has_process = || Process::all_named(UNIT).any(|process| process.shares_our(Namespace::Network));
    Ok(shelf::in_service(Component::Keepalived)? || has_process())
}

/// It gives up its addresses as it stops, and tells the other nodes. It stays off after a reboot.
pub async fn stop() -> Result<()> {
    RETIRED.take(&[Component::Keepalived])?;
    if RETIRED.holds(Component::Keepalived)? {
        Ok(())
    } else {
        systemd::systemctl(&["disable", "--now", UNIT]).await
    }
}

pub async fn start() -> Result<()> {
    RETIRED.put_back(&[Component::Keepalived])?;
    match shelf::in_service(Component::Keepalived)? || !systemd::is_init() {
        true => Ok(()),
        false => systemd::systemctl(&["enable", "--now", UNIT]).await,
    }
}
