//! `retire` outside the phase `retiring`.

use std::time::Duration;

use anyhow::Result;
use clients::network::knock;
use etcd_client::GetOptions;
use lab::cluster::{Layout, Legacy};
use lab::loopback::is_ready;
use lab::repair::paused;
use lab::scenario::{Bootstrap, arm_retirement};
use lab::writer::{Connections, Writer};

use super::*;

#[tokio::test]
async fn retire_spares_the_last_api_server_and_etcds_disk() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(2)).await?;
    let (one, two) = (&legacy.control_planes[0], &legacy.control_planes[1]);

    one.sh("mkdir /run/small; mount -t tmpfs -o size=64m small /run/small").await?;
    let cramped = one.handoff(&["retire", "--on-handoff", "--snapshot-dir", "/run/small"]).await?;
    assert_says(&cramped.exited(1)?.stderr, &["/run/small", "make room"]);
    assert!(one.processes(&["etcd-handoff"])?.is_empty());

    let second_api = legacy.api_at(two)?;
    wait::until("the second API server", async || is_ready(&second_api).await).await?;

    // As when the command is suspended for longer than its lease.
    let lose_the_turn = async || {
        let mut etcd = legacy.etcd_at(one).await?.client();
        let locks = etcd.get("/etcd-handoff/retire-lock", Some(GetOptions::new().with_prefix())).await?;
        etcd.lease_revoke(locks.kvs()[0].lease()).await?;
        Ok(())
    };
    let late =
        paused::at("retire-take-turn", one.command(&["etcd-handoff", "retire"])?, lose_the_turn).await?;
    assert_says(&late.exited(1)?.stderr, &["lost its lock", "again"]);
    assert!(!one.exists("/etc/kubernetes/manifests-retired"));

    let (on_one, on_two) = tokio::try_join!(one.handoff(&["retire"]), two.handoff(&["retire"]))?;
    let (retired, spared, refusal) = if on_one.status == 0 { (one, two, on_two) } else { (two, one, on_one) };
    refused(refusal, &["last-api-server"])?;
    is_ready(&legacy.api_at(spared)?).await?;
    let api = legacy.api_at(retired)?;
    assert!(is_ready(&api).await.is_err());

    retired.handoff(&["retire", "--undo"]).await?.ok()?;
    wait::until("the API server to return", async || is_ready(&api).await).await
}

#[tokio::test]
async fn a_retiring_api_server_refuses_new_clients_serves_its_own_and_can_be_called_back() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let old = &legacy.control_planes[0];
    let (connected, process) = (legacy.api_at(old)?, old.processes(&["kube-apiserver"])?);
    is_ready(&connected).await?;

    // Ctrl-C ends it, and Ctrl-Z leaves it to the failsafe's timer.
    let retire = ["retire", "--skip-check", "last-api-server"];
    for signal in [Signal::SIGINT, Signal::SIGSTOP] {
        // Behind a shell, since nsenter stops with its child. A test run in the background inherits SIGINT ignored.
        let script = format!("env --default-signal=INT etcd-handoff {}; exit", retire.join(" "));
        let command = old.command(&["sh", "-c", &script])?;
        let interrupt = async || {
            assert_says(
                &format!("{:#}", knock((old.address(), 6443).into()).await.unwrap_err()),
                &["refused"],
            );
            is_ready(&connected).await?;
            old.signal(&["etcd-handoff", "retire"], signal).await?;
            api_serves(&legacy, old).await?;
            if signal == Signal::SIGSTOP {
                old.signal(&["etcd-handoff", "retire"], Signal::SIGKILL).await?;
            }
            Ok(())
        };
        assert_ne!(paused::at("turn-clients-away", command, interrupt).await?.status, 0);
        assert!(!old.exists("/etc/kubernetes/manifests-retired"));
    }
    assert_eq!(old.processes(&["kube-apiserver"])?, process);

    let undrained = [&retire[..], &["--no-drain-or-pause"]].concat();
    handoff_with(old, "ETCD_HANDOFF_CRASH_AFTER=turn-clients-away", &undrained).await?.ok()?;
    old.handoff(&["retire", "--undo"]).await?.ok()?;
    api_serves(&legacy, old).await?;

    // No kubelet stops it, so it must serve on while `retire` waits.
    old.freeze_kubelet()?;
    let serves_on = async {
        wait::until("the manifest to move", async || {
            old.read("/etc/kubernetes/manifests-retired/kube-apiserver.yaml")
        })
        .await?;
        wait::until("the API server to admit clients", async || is_ready(&legacy.api_at(old)?).await).await?;
        old.thaw_kubelet()
    };
    tokio::try_join!(old.handoff(&retire), serves_on)?.0.ok().map(drop)
}

/// Whether a request crosses the closing is a matter of milliseconds, so this counts over many connections.
#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn busy_clients_on_kept_connections_lose_no_request() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(3)).await?;
    let old = &legacy.control_planes[0];
    let (mut failed, mut longest) = (Vec::new(), Duration::ZERO);
    for _ in 0..3 {
        let writers = (0..12).map(|_| Writer::to_api(legacy.admin()?, Connections::Kept));
        let writers = writers.collect::<Result<Vec<_>>>()?;
        old.handoff(&["retire"]).await?.ok()?;
        for writer in writers {
            let writes = writer.stop()?;
            failed.extend(writes.failures().into_iter().map(String::from));
            longest = longest.max(writes.longest_stall());
        }
        old.handoff(&["retire", "--undo"]).await?.ok()?;
        legacy.balancer.wait_until_it_uses(old).await?;
    }
    println!("the longest stall was {longest:?}");
    assert_eq!(failed, [""; 0]);
    Ok(())
}

/// As a KubeadmControlPlane without the gate does.
#[tokio::test]
async fn an_armed_node_retires_when_someone_else_removes_its_member() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    let (old_etcd, new_etcd) = (legacy.etcd_at(old).await?, legacy.etcd_at(&first).await?);
    let old_member = old_etcd.status().await?.member;
    old_etcd.move_leader(new_etcd.status().await?.member).await?;
    wait::until("the removal", async || Ok(new_etcd.remove(old_member).await?)).await?;

    wait::until_true("the legacy node to retire", async || {
        Ok(old.processes(&["kube-apiserver"])?.is_empty()
            && !old.exists("/etc/kubernetes/manifests/etcd.yaml"))
    })
    .await?;
    refused(first.handoff(&["abort"]).await?, &["no-way-back"])?;
    assert_eq!(first.handoff(&["finish"]).await?.ok()?.json()["phase"], "complete");
    Ok(())
}
