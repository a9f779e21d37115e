//! The four commands, from a workstation, over real OpenSSH. No test here types a command on a node.

mod cluster_api;
mod endpoint;
mod own_hosts;
mod refusals;

use anyhow::{Result, ensure};
use clients::kube::{Resource, name_of};
use lab::cluster::{Layout, Legacy, Settings};
use lab::machine::Machine;
use lab::network::Lab;
use lab::process::Ran;
use serde_json::json;

pub const BINARY: &str = "/usr/local/bin/etcd-handoff";

/// As `kubeadm init` leaves it without --control-plane-endpoint, with `legacy-worker`. A balancer leads to it, unused.
pub async fn plain_cluster(lab: &Lab, layout: Layout) -> Result<(Legacy, Machine)> {
    let settings = Settings { cluster_patch: json!({"controlPlaneEndpoint": null}), ..Settings::default() };
    let mut legacy = Legacy::start(lab, layout, settings).await?;
    let worker = legacy.join_worker("legacy-worker").await?;
    legacy.act_through_the_balancer()?;
    Ok((legacy, worker))
}

pub fn server_of(machine: &Machine, kubeconfig: &str) -> Result<String> {
    let config =
        clients::yaml::parse_mapping(machine.read(&format!("/etc/kubernetes/{kubeconfig}"))?.as_bytes())?;
    Ok(config.value["clusters"][0]["cluster"]["server"].as_str().unwrap_or_default().into())
}

pub async fn node_names(legacy: &Legacy) -> Result<Vec<String>> {
    Ok(legacy
        .api()?
        .list(&Resource::new("v1", "nodes"), &[])
        .await?
        .iter()
        .map(|it| name_of(it).into())
        .collect())
}

/// All that a run has printed, which must hold no key.
#[track_caller]
pub fn said(ran: &Ran) -> String {
    let all = format!("{}{}", ran.stderr, ran.stdout);
    // The second is how a PEM file begins in Base64.
    assert!(!all.contains("PRIVATE KEY") && !all.contains("LS0tLS1CRUdJTi"), "{ran}");
    all
}

/// Reboots decommissioned hosts, and sees that nothing comes back.
pub async fn reboots_have_no_effect(legacy: &Legacy, hosts: &[Machine]) -> Result<()> {
    let before = node_names(legacy).await?;
    for host in hosts {
        host.reboot().await?;
    }
    tokio::time::sleep(std::time::Duration::from_secs(if hosts[0].is_bare() { 2 } else { 20 })).await;
    for (host, program) in hosts
        .iter()
        .flat_map(|it| ["kubelet", "etcd", "kube-apiserver", "etcd-handoff"].map(|name| (it, name)))
    {
        ensure!(host.processes(&[program])?.is_empty(), "{program} runs on {}", host.name());
    }
    ensure!(node_names(legacy).await? == before, "a Node has come back");
    Ok(())
}
