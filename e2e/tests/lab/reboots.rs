//! The first machine loses power in each phase but a hold, which `faults` has. Only kind nodes have
//! the systemd that starts the guardian again.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::cluster::{CONFIG, FirstMachine, Layout, Legacy, Settings};
use lab::loopback::is_ready;
use lab::network::Lab;
use lab::process::KILLED;
use lab::scenario::{AsFound, Evidence, Traffic, arm_retirement};
use lab::{product, wait};

/// The installed binary has no crash points.
const WITH_CRASH_POINTS: &str = "/var/lib/with-crash-points";

/// Runs kubeadm, then leaves the guardian stopped until the next boot.
async fn init(first: &FirstMachine) -> Result<()> {
    first.write(CONFIG, &first.config)?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    first.sh("systemctl stop etcd-handoff-guardian").await.map(drop)
}

async fn crash(first: &FirstMachine, command: &str, after: &str) -> Result<()> {
    let variable = format!("ETCD_HANDOFF_CRASH_AFTER={after}");
    first.run(&["env", &variable, WITH_CRASH_POINTS, command]).await?.exited(KILLED).map(drop)
}

async fn phase(legacy: &Legacy) -> Result<serde_json::Value> {
    Ok(legacy.control_planes[0].handoff(&["status"]).await?.ok()?.json()["phase"].clone())
}

/// Waits until the guardian has come to `intent` by itself.
async fn reboot(legacy: &Legacy, first: &FirstMachine, during: &str, intent: &str) -> Result<()> {
    assert_eq!(phase(legacy).await?, during);
    first.reboot().await?;
    wait::until(&format!("the guardian to go from {during} to {intent}"), async || {
        let state: serde_json::Value =
            serde_json::from_str(&first.read("/var/lib/etcd-handoff/state.json")?)?;
        ensure!(state["intent"] == intent, "the intent is {}", state["intent"]);
        Ok(())
    })
    .await
}

mod kind {
    use super::*;

    #[tokio::test]
    #[ignore = "slow: e2e/run scenarios"]
    async fn the_guardian_takes_over_after_a_reboot_in_each_phase() -> Result<()> {
        let legacy = Legacy::start(&Lab::kind().await?, Layout::External(3), Settings::default()).await?;
        let (first, old) = (legacy.first_machine().await?, &legacy.control_planes[0]);
        let program = std::fs::read(product::with_crash_points()?)?;
        first.write_with_mode(WITH_CRASH_POINTS, program, 0o700)?;
        let (evidence, found) = (Evidence::plant(&legacy).await?, AsFound::note(&legacy).await?);
        arm_retirement(&legacy).await?;
        let traffic = Traffic::start(&legacy, Duration::ZERO).await?;

        init(&first).await?;
        reboot(&legacy, &first, "joining", "aborted").await?;
        found.verify(&legacy).await?;

        init(&first).await?;
        crash(&first, "abort", "enter-aborting").await?;
        reboot(&legacy, &first, "aborting", "aborted").await?;
        found.verify(&legacy).await?;

        init(&first).await?;
        crash(&first, "postkubeadm", "enter-retiring").await?;
        reboot(&legacy, &first, "retiring", "hold").await?;
        assert_eq!(phase(&legacy).await?, "verified");
        let api = legacy.api_at(old)?;
        wait::until("the legacy API server to return", async || is_ready(&api).await).await?;

        first.sh("systemctl stop etcd-handoff-guardian").await?;
        crash(&first, "finish", "enter-removing").await?;
        reboot(&legacy, &first, "removing", "completed").await?;
        assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
        assert!(!first.exists("/etc/systemd/system/etcd-handoff-guardian.service"));

        let observed = traffic.stop(&legacy).await?;
        println!("{} writes acknowledged", observed.acknowledged());
        observed.ensure_nothing_lost()?;
        evidence.verify(&legacy).await
    }
}
