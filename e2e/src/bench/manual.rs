//! The baseline: `etcdctl member add` as a voter, `kubeadm init`, `move-leader`, `member remove`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::stalls::{Phase, Run};
use crate::cluster::{Legacy, Settings, etcd_endpoint, flags};
use crate::machine::Machine;
use crate::process::Ran;
use crate::scenario::{Controller, Gauge, Traffic};
use crate::wait;

const CREDENTIALS: [&str; 3] = [
    "--cacert=/etc/kubernetes/pki/etcd/ca.crt",
    "--cert=/etc/kubernetes/pki/etcd/healthcheck-client.crt",
    "--key=/etc/kubernetes/pki/etcd/healthcheck-client.key",
];

/// The operator is careful: retries what etcd refuses, and waits for the balancer before removing anything.
pub async fn hand_over(legacy: &Legacy, rest: Duration, controller: Controller) -> Result<Run> {
    let machine = legacy.lab.machine("capi-1", legacy.settings.kubernetes).await?;
    let (old, peer_url) = (&legacy.etcd[0], format!("https://{}:2380", machine.address()));
    let members = legacy.members(old).await?;
    let peers: String =
        members.iter().map(|member| format!("{}={},", member.name, member.peer_urls[0])).collect();
    let peers = format!("{peers}capi-1={peer_url}");
    let etcd_flags = flags([("initial-cluster", &peers), ("initial-cluster-state", "existing")]);
    let first = legacy.make_first(machine, Settings { etcd_flags, ..legacy.settings.clone() }).await?;
    let (gauge, traffic) = (Gauge::start(legacy)?, Traffic::start(legacy, rest).await?);

    let add = etcdctl(old, &[old], &["member", "add", "capi-1", "--peer-urls", &peer_url]).await?;
    let init = first.kubeadm_init().await?.ok()?;
    legacy.balancer.wait_until_it_uses(&first).await?;
    let id = legacy
        .members(&first)
        .await?
        .into_iter()
        .find(|member| member.name == "capi-1")
        .context("not a member")?
        .id;
    let everyone: Vec<&Machine> = legacy.etcd.iter().chain([&first.machine]).collect();
    let mut own_time = add.took + etcdctl(&first, &everyone, &["move-leader", &id.to_string()]).await?.took;
    for member in members {
        own_time += etcdctl(&first, &[&first], &["member", "remove", &member.id.to_string()]).await?.took;
    }
    let (init_ended, ended) = (init.started + init.took, Instant::now());
    // The old API servers are stopped at some point; until then they hold their clients.
    tokio::time::sleep(Duration::from_secs(5)).await;
    for machine in &legacy.control_planes {
        machine.sh("mv /etc/kubernetes/manifests/* /run").await?;
        machine.signal(&["kube-apiserver"], nix::sys::signal::Signal::SIGKILL).await?;
    }
    Ok(Run {
        observed: traffic.stop(legacy).await?,
        margins: gauge.stop()?,
        felt: controller.stop().await?,
        init: init.took,
        phases: [
            Phase { name: "member add", from: add.started, to: init.started },
            Phase { name: "kubeadm init", from: init.started, to: init_ended },
            Phase { name: "move, remove", from: init_ended, to: ended },
        ],
        own_seconds: own_time.as_secs_f64(),
        waits: None,
    })
}

async fn etcdctl(on: &Machine, members: &[&Machine], arguments: &[&str]) -> Result<Ran> {
    let endpoints = planner::text::joined(members.iter().map(|member| etcd_endpoint(member)), ",");
    let words = [&["etcdctl", "--endpoints", &endpoints], &CREDENTIALS[..], arguments].concat();
    wait::until("etcd to accept", async || on.run(&words).await?.ok()).await
}
