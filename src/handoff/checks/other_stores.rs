//! Is this etcd all of the cluster's data, and is the cluster its only client?

use std::collections::BTreeSet;

use anyhow::Result;
use clients::etcd::scan::{KeyRange, key_after};
use etcd_client::GetOptions;
use planner::handoff::model::Check;
use planner::text;

use super::findings::Findings;
use super::subject::Planned;
use crate::handoff::cluster::legacy::LegacyCluster;

pub const OVERRIDES: &str = "etcd-servers-overrides";
/// Finding each prefix takes one request.
const MAX_PREFIXES: usize = 30;
const OUR_OWN: [&str; 2] = ["/etcd-handoff/", "compact_rev_key"];
/// The usual owner of a prefix, without which the cluster loses its network or its names, and the setting that gives it etcd's endpoints.
const KNOWN_CLIENTS: [(&str, &str); 4] = [
    (
        "/calico/",
        "Calico: etcd_endpoints in the ConfigMap kube-system/calico-config, and calico-kube-controllers",
    ),
    ("cilium/", "Cilium: etcd-config in the ConfigMap kube-system/cilium-config"),
    ("/coreos.com/", "flannel: its --etcd-endpoints"),
    ("/skydns/", "CoreDNS or external-dns: their etcd endpoints"),
];

/// The resources that the API servers keep in another etcd, each with that etcd's servers.
pub fn kept_elsewhere<'a>(overrides: &[&'a str], main: &[&str]) -> Vec<(&'a str, &'a str)> {
    let main: BTreeSet<_> = main.iter().flat_map(|servers| servers.split(',')).collect();
    let entries = overrides.iter().flat_map(|list| list.split(',')).filter_map(|entry| entry.split_once('#'));
    entries.filter(|(_, servers)| !servers.split(';').all(|server| main.contains(server))).collect()
}

pub fn is_events(resource: &str) -> bool {
    ["/events", "events.k8s.io/events"].contains(&resource)
}

pub fn second_etcd(planned: Option<&Planned>, legacy: &LegacyCluster, findings: &mut Findings) {
    findings.judges([Check::SecondEtcd]);
    let old = kept_elsewhere(&legacy.api_server_flag(OVERRIDES), &legacy.api_server_flag("etcd-servers"));
    let new = planned.and_then(|planned| planned.api_server_flag(OVERRIDES));
    let new = kept_elsewhere(new.as_slice(), &[]);
    let others = |side: &[(&str, &str)]| {
        let others = side.iter().filter(|(resource, _)| !is_events(resource));
        BTreeSet::from_iter(others.map(|(resource, _)| resource.trim_start_matches('/').to_owned()))
    };
    if !others(&old).is_empty() {
        findings.refuse(
            Check::SecondEtcd,
            format!("--{OVERRIDES} keeps {} in a second etcd, which does not move", text::list(others(&old))),
            "first move those into the main etcd, and take the flag off every API server; \
             or keep that etcd for good, and add --skip-check second-etcd",
        );
    } else if !others(&new).is_empty() {
        findings.refuse(
            Check::SecondEtcd,
            format!(
                "--{OVERRIDES} would make the new API server look for {} in another etcd",
                text::list(others(&new))
            ),
            "remove it from apiServer.extraArgs",
        );
    } else if let Some((_, servers)) = new.first() {
        let warning = format!(
            "the new API server keeps Events at {servers}; from Kubernetes 1.34 its /livez fails once that etcd is off, \
             so remove {OVERRIDES} from apiServer.extraArgs"
        );
        findings.warn(Check::SecondEtcd, warning);
    } else if let Some((_, servers)) = old.first() {
        let warning = format!(
            "--{OVERRIDES} keeps Events in a second etcd ({servers}), which does not move; \
             the new API servers keep theirs in the main etcd, and do not show the earlier ones"
        );
        findings.warn(Check::SecondEtcd, warning);
    }
}

pub async fn other_clients(legacy: &LegacyCluster, findings: &mut Findings) -> Result<()> {
    findings.judges([Check::OtherClients]);
    let (own, mut cursor) = (format!("{}/", legacy.objects.prefix), vec![0]);
    for _ in 0..MAX_PREFIXES {
        // The range leaves out the cluster's own keys, since etcd counts every key in it even with a limit.
        let is_before = cursor.as_slice() < own.as_bytes();
        let end = if is_before { own.clone().into_bytes() } else { vec![0] };
        let options = GetOptions::new().with_range(end).with_keys_only().with_limit(1);
        let found = legacy.objects.etcd.range(cursor, options).await?;
        let Some(key) = found.kvs().first().map(|entry| entry.key()) else {
            if !is_before {
                return Ok(());
            }
            cursor = KeyRange::under(own.as_bytes()).end;
            continue;
        };
        let prefix = first_directory(key, own.as_bytes());
        cursor = if prefix.ends_with(b"/") { KeyRange::under(prefix).end } else { key_after(key) };
        let prefix = String::from_utf8_lossy(prefix);
        if !OUR_OWN.contains(&&*prefix) {
            let shown: String = prefix.chars().take(80).collect();
            let observed = format!("etcd also holds keys under {shown:?}, and every legacy member goes");
            let repoint = "before the handoff ends, give the new machines' port 2379 to";
            match KNOWN_CLIENTS.iter().find(|(known, _)| *known == prefix) {
                Some((_, client)) => findings.refuse(
                    Check::OtherClients,
                    format!("{observed}; {repoint} {client}"),
                    "once that is planned, or if those keys are no longer used, give `generate template` or \
                     prekubeadm --skip-check other-clients",
                ),
                None => {
                    findings.warn(Check::OtherClients, format!("{observed}; {repoint} whatever uses them"))
                }
            }
        }
    }
    findings.warn(Check::OtherClients, "etcd holds further keys outside the cluster's, which are not listed");
    Ok(())
}

/// The shortest directory of `key` that does not hold the cluster's own, or else the whole key.
fn first_directory<'a>(key: &'a [u8], own: &[u8]) -> &'a [u8] {
    let directories = (1..key.len()).filter(|at| key[*at] == b'/').map(|at| &key[..=at]);
    directories.into_iter().find(|directory| !own.starts_with(directory)).unwrap_or(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_that_names_the_main_etcd_keeps_nothing_elsewhere() {
        let overrides = ["/events#https://a:2383;https://b:2383,coordination.k8s.io/leases#https://a:2379"];
        assert_eq!(kept_elsewhere(&overrides, &["https://a:2379,https://b:2379"]).len(), 1);
        assert_eq!(kept_elsewhere(&overrides, &[]).len(), 2);
    }

    #[test]
    fn a_foreign_prefix_may_share_a_directory_with_the_cluster() {
        let keys = ["/calico/v1/a", "/k8s/other/a", "cilium/a", "lock"];
        let found = keys.map(|key| first_directory(key.as_bytes(), b"/k8s/prod/"));
        assert_eq!(found, ["/calico/", "/k8s/other/", "cilium/", "lock"].map(str::as_bytes));
    }
}
