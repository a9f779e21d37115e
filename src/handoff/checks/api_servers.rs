//! Does a legacy API server serve? The handoff compares the new ones with it, and an abort goes back to it.

use std::time::Duration;

use anyhow::Result;
use clients::progress::Wait;
use planner::handoff::model::Check::LegacyApiServer;
use planner::text;

use super::{Findings, Subject};
use crate::handoff::cluster::api_health::{self, Health};
use crate::handoff::cluster::legacy::{API_LEASES, LegacyCluster};

/// `prekubeadm` runs once, at boot, so a single failed probe must not fail it.
const SETTLING_TIME: Duration = Duration::from_secs(5);

pub async fn judge(subject: &Subject<'_>, legacy: &LegacyCluster, findings: &mut Findings) -> Result<()> {
    let (is_remote, mut wait) = (subject.machine.is_some(), Wait::up_to(SETTLING_TIME));
    let (servers, serves) = loop {
        let servers = api_health::of(legacy).await;
        let has_lease = !legacy.objects.names(API_LEASES).await?.is_empty();
        let serves = any_serves(&Vec::from_iter(servers.iter().map(|it| it.health)), has_lease, is_remote);
        if serves != Some(false) || wait.pause("a legacy API server to be ready").await.is_err() {
            break (servers, serves);
        }
    };
    match serves {
        Some(false) => {
            let observed = format!("no legacy API server serves: {}", text::list(&servers));
            findings.refuse(LegacyApiServer, observed, api_health::FIX);
        }
        Some(true) => {
            findings.judges([LegacyApiServer]);
            for server in servers.iter().filter(|it| it.node.is_some() && is_down(it.health, is_remote)) {
                findings.warn(LegacyApiServer, server.to_string());
            }
        }
        None if is_remote && legacy.objects.api_servers.is_empty() => {
            let warning = format!(
                "no legacy API server is in reach at its own address ({}), so once this node votes, \
                 only `etcd-handoff abort` on a legacy control plane can go back",
                text::list(&legacy.api_addresses)
            );
            findings.warn(LegacyApiServer, warning);
        }
        None => {}
    }
    Ok(())
}

fn is_down(health: Health, is_remote: bool) -> bool {
    health == Health::NotReady || (health == Health::Closed && !is_remote)
}

/// Whether any API server serves; `None` if this machine cannot tell. A running one keeps a lease in etcd, which
/// shows even through a firewall.
fn any_serves(servers: &[Health], has_lease: bool, is_remote: bool) -> Option<bool> {
    if servers.contains(&Health::Ready) {
        return Some(true);
    }
    (!has_lease || servers.iter().all(|health| is_down(*health, is_remote))).then_some(false)
}

#[cfg(test)]
mod tests {
    use super::Health::*;
    use super::*;

    #[test]
    fn a_firewall_is_not_taken_for_a_dead_api_server() {
        for (servers, has_lease, is_remote, expected) in [
            (&[Closed, Ready][..], false, true, Some(true)),
            (&[Closed], true, false, Some(false)),
            (&[NotReady], true, true, Some(false)),
            (&[Closed], true, true, None),
            (&[Closed, Unknown], true, false, None),
            (&[Closed, Unknown], false, true, Some(false)),
        ] {
            assert_eq!(any_serves(servers, has_lease, is_remote), expected, "{servers:?}");
        }
    }
}
