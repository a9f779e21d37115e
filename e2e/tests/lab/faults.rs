//! Faults of whole machines, each under writes, and the way back from each.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::cluster::{FirstMachine, Layout, Legacy, Settings, VirtualIp, flags};
use lab::machine::Machine;
use lab::network::Lab;
use lab::scenario::{AsFound, Bootstrap, Evidence, Handoff, Observed, Traffic, arm_retirement, stays_ready};
use lab::wait;
use nix::sys::signal::Signal;
use serde_json::json;

crate::scenarios::in_both_labs!(
    destroyed_as_a_learner,
    destroyed_as_a_voter_beside_three,
    reboot_during_a_hold,
    disk_full_during_the_snapshot,
    kubeadm_init_fails_and_postkubeadm_still_runs,
    hold_then_abort_then_a_second_handoff,
    behind_a_virtual_ip,
);

/// A legacy cluster in use, and a new machine on which nothing has run yet.
struct Stage {
    legacy: Legacy,
    first: FirstMachine,
    evidence: Evidence,
    found: AsFound,
    traffic: Traffic,
}

impl Stage {
    async fn set(lab: &Lab, layout: Layout, new: Settings) -> Result<Self> {
        let legacy = Legacy::start(lab, layout, Settings::default()).await?;
        let first = legacy.first_machine_with("capi-1", new).await?;
        let (evidence, found) = (Evidence::plant(&legacy).await?, AsFound::note(&legacy).await?);
        let traffic = Traffic::start(&legacy, Duration::ZERO).await?;
        Ok(Self { legacy, first, evidence, found, traffic })
    }

    async fn abort_from_a_legacy_node(&self) -> Result<()> {
        self.legacy.control_planes[0].handoff(&["abort"]).await?.ok()?;
        self.found.verify(&self.legacy).await
    }

    async fn end(self) -> Result<Observed> {
        let observed = self.traffic.stop(&self.legacy).await?;
        println!("{observed}");
        observed.ensure_nothing_lost()?;
        self.evidence.verify(&self.legacy).await.map(|()| observed)
    }

    async fn end_handed_over(self) -> Result<Observed> {
        assert_eq!(self.legacy.member_names(&self.first).await?, ["capi-1"]);
        self.end().await
    }
}

/// Settings that show in `kubeadm-config`, so that an abort has something to put back.
fn different() -> Settings {
    Settings { api_server_flags: flags([("event-ttl", "2h")]), ..Settings::default() }
}

async fn destroyed_as_a_learner(lab: Lab) -> Result<()> {
    let stage = Stage::set(&lab, Layout::Stacked(1), different()).await?;
    let Stage { legacy, first, .. } = &stage;
    first.prekubeadm(&[]).await?.ok()?;
    // It would promote the learner within a second of its start.
    first.signal(&["etcd-handoff"], Signal::SIGSTOP).await?;
    let started = wait::until("the learner to start", async || {
        let members = legacy.members(&legacy.etcd[0]).await?;
        members.into_iter().find(|member| member.is_learner && member.has_started()).context("not yet")
    });
    tokio::select! {
        init = first.kubeadm_init() => panic!("kubeadm ended beside a learner: {}", init?),
        started = started => started?,
    };
    first.destroy().await?;
    stage.abort_from_a_legacy_node().await?;
    stage.end().await?.ensure_no_outage()
}

/// Here and after a reboot, the requests that the dying API server held fail.
async fn destroyed_as_a_voter_beside_three(lab: Lab) -> Result<()> {
    let stage = Stage::set(&lab, Layout::External(3), different()).await?;
    Bootstrap::run(&stage.first, &[], &["--hold"]).await?;
    let members = stage.legacy.members(&stage.first).await?;
    assert_eq!(members.iter().filter(|member| !member.is_learner).count(), 4);
    stage.first.destroy().await?;
    stage.abort_from_a_legacy_node().await?;
    stage.end().await?.ensure_no_relist()
}

async fn reboot_during_a_hold(lab: Lab) -> Result<()> {
    let stage = Stage::set(&lab, Layout::External(3), different()).await?;
    let Stage { legacy, first, .. } = &stage;
    arm_retirement(legacy).await?;
    Bootstrap::run(first, &[], &["--hold"]).await?;
    first.reboot().await?;
    let api = legacy.api_at(first)?;
    wait::until("the API server to return", async || lab::loopback::is_ready(&api).await).await?;
    assert_eq!(first.handoff(&["status"]).await?.ok()?.json()["phase"], "verified");
    assert_eq!(legacy.member_names(first).await?, ["capi-1", "etcd-1", "etcd-2", "etcd-3"]);
    first.handoff(&["finish"]).await?.ok()?;
    stage.end_handed_over().await?.ensure_no_relist()
}

async fn disk_full_during_the_snapshot(lab: Lab) -> Result<()> {
    let stage = Stage::set(&lab, Layout::Stacked(1), different()).await?;
    let Stage { legacy, first, .. } = &stage;
    first.sh("mkdir /run/small; mount -t tmpfs -o size=256k small /run/small").await?;
    let small = ["--snapshot-dir", "/run/small"];
    // The checks see this coming. Waiving them stands for a disk that something else fills afterwards.
    let foreseen = first.prekubeadm(&small).await?.exited(3)?.refusals();
    let waivers: Vec<&str> = foreseen.iter().flat_map(|name| ["--skip-check", name]).collect();
    let failed = first.prekubeadm(&[&small[..], &waivers].concat()).await?;
    ensure!(failed.status != 0 && failed.stderr.contains("No space left on device"), "{failed}");
    assert_eq!(first.sh("ls -A /run/small").await?, "", "a part of a snapshot is left");
    let init = first.kubeadm_init().await?;
    ensure!(init.status != 0 && init.stderr.contains("etcd-handoff"), "kubeadm is not blocked: {init}");
    stage.found.verify(legacy).await?;

    first.sh("mount -o remount,size=2g /run/small").await?;
    arm_retirement(legacy).await?;
    Bootstrap::run(first, &small, &[]).await?;
    stage.end_handed_over().await?.ensure_no_outage()
}

async fn kubeadm_init_fails_and_postkubeadm_still_runs(lab: Lab) -> Result<()> {
    let broken = Settings { api_server_flags: flags([("no-such-flag", "true")]), ..Settings::default() };
    let stage = Stage::set(&lab, Layout::Stacked(1), broken).await?;
    let Stage { legacy, first, .. } = &stage;
    first.prekubeadm(&[]).await?.ok()?;
    // kubeadm would take four minutes to give up.
    let promoted = async {
        wait::until("the promotion", async || {
            let members = legacy.members(&legacy.etcd[0]).await?;
            ensure!(members.iter().filter(|member| !member.is_learner).count() == 2, "{members:?}");
            Ok(())
        })
        .await?;
        first.signal(&["kubeadm", "init"], Signal::SIGKILL).await
    };
    let (init, ()) = tokio::try_join!(first.kubeadm_init(), promoted)?;
    assert_ne!(init.status, 0);
    first.postkubeadm(&[]).await?.exited(1)?;
    stage.found.verify(legacy).await?;
    stage.end().await?.ensure_no_outage()
}

async fn hold_then_abort_then_a_second_handoff(lab: Lab) -> Result<()> {
    let Stage { legacy, first, evidence, found, traffic } =
        Stage::set(&lab, Layout::Stacked(1), different()).await?;
    let node_stays_ready = stays_ready(legacy.api()?, legacy.control_planes[0].name()).await?;
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    legacy.balancer.wait_until_it_uses(&first).await?;
    assert!(found.verify(&legacy).await.is_err(), "the hold changed nothing that an abort could put back");
    if !first.is_bare() {
        deafen_the_kubelet(&first).await?;
    }
    first.handoff(&["abort"]).await?.ok()?;
    if !first.is_bare() {
        for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            assert!(first.processes(&[program])?.is_empty(), "no kubelet runs that would stop {program}");
        }
    }
    found.verify(&legacy).await?;

    Bootstrap::run(&first, &[], &[]).await?;
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    let observed = traffic.stop(&legacy).await?;
    println!("{observed}");
    observed.ensure_nothing_lost()?;
    observed.ensure_no_outage()?;
    evidence.verify(&legacy).await?;
    node_stays_ready.await
}

/// Until it has heard from an API server a kubelet stops no pod. This draws that first moment out.
async fn deafen_the_kubelet(machine: &Machine) -> Result<()> {
    const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
    let working = machine.read(KUBECONFIG)?;
    machine.write(KUBECONFIG, working.replace(":6443", ":1"))?;
    machine.sh("systemctl restart kubelet").await?;
    let is_up = async || machine.sh("curl -sf --noproxy '*' http://127.0.0.1:10248/healthz").await;
    wait::until("the kubelet", is_up).await?;
    machine.write(KUBECONFIG, working)
}

async fn behind_a_virtual_ip(lab: Lab) -> Result<()> {
    let vip = VirtualIp::start(&lab);
    let cluster_patch = json!({"controlPlaneEndpoint": format!("{}:6443", vip.address)});
    let settings = Settings { cluster_patch, files: vec![vip.manifest()], ..Settings::default() };
    let legacy = Legacy::start(&lab, Layout::Stacked(1), settings).await?;
    let node_stays_ready = stays_ready(legacy.api()?, "legacy-1").await?;
    let first = legacy.first_machine().await?;
    assert_eq!(vip.holder().as_deref(), Some("legacy-1"));
    let observed = Handoff::run(&legacy, &first, Duration::ZERO, &[]).await?.observed;
    println!("{observed}");
    // While the address moves, new connections are refused.
    observed.ensure_no_relist()?;
    assert_eq!(vip.holder().as_deref(), Some("capi-1"));
    node_stays_ready.await
}
