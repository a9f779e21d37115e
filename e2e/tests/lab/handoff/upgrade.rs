//! Holds that the binaries of earlier releases began, and that this one ends.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::product;
use lab::scenario::{AsFound, Evidence};

use super::*;

const RELEASED: &str = "/usr/local/bin/released";

async fn hold_as_released(commit: &str, legacy: &Legacy, first: &FirstMachine) -> Result<()> {
    let (old, program) = (&legacy.control_planes[0], std::fs::read(product::released(commit)?)?);
    for machine in [old, first] {
        machine.write_with_mode(RELEASED, &program, 0o700)?;
    }
    old.sh(&format!("{RELEASED} retire --on-handoff")).await?;
    first.sh(&format!("{RELEASED} prekubeadm {}", first.endpoints[0])).await?;
    first.kubeadm_init().await?.ok()?;
    first.sh(&format!("{RELEASED} postkubeadm --hold")).await.map(drop)
}

/// An abort copes with the release's guardian and agent. `finish` has them restarted.
async fn a_hold_of_one_machine_is_aborted_and_finished(commit: &str) -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    let (evidence, found) = (Evidence::plant(&legacy).await?, AsFound::note(&legacy).await?);
    let (tokens, writer) = (join_tokens(old).await?, legacy.api_writer()?);

    hold_as_released(commit, &legacy, &first).await?;
    let said = first.sh("etcd-handoff abort --reopen").await?;
    assert_eq!(said.contains("An earlier release began this handoff"), commit == product::FORMAT_1, "{said}");
    found.verify(&legacy).await?;

    hold_as_released(commit, &legacy, &first).await?;
    assert_says(&refused(first.handoff(&["finish"]).await?, &["outdated-agent"])?, &[old.name()]);
    lab::scenario::arm_retirement(&legacy).await?;
    assert_says(
        &refused(first.handoff(&["finish"]).await?, &["outdated-agent"])?,
        &["guardian runs on capi-1"],
    );
    kill_guardian(&first).await?;
    start_guardian(&first).await?;
    assert_eq!(first.handoff(&["finish"]).await?.ok()?.json()["phase"], "complete");
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    wait::until("the agent to leave", async || old.read("/etc/kubernetes/manifests-retired/etcd.yaml"))
        .await?;
    assert_eq!(join_tokens(&first).await?, tokens);
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    evidence.verify(&legacy).await
}

#[tokio::test]
#[ignore = "builds the release: e2e/run scenarios upgrade::"]
async fn the_first_releases_hold_is_aborted_and_finished() -> Result<()> {
    a_hold_of_one_machine_is_aborted_and_finished(product::FORMAT_1).await
}

#[tokio::test]
#[ignore = "builds the release: e2e/run scenarios upgrade::"]
async fn the_second_releases_hold_of_one_machine_is_aborted_and_finished() -> Result<()> {
    a_hold_of_one_machine_is_aborted_and_finished(product::FORMAT_2).await
}

/// The release's own guardian and agent give way to today's, as after an upgrade and a restart.
async fn hold_several_as_released(legacy: &Legacy, machines: &[FirstMachine]) -> Result<()> {
    let (old, program) = (&legacy.control_planes[0], std::fs::read(product::released(product::FORMAT_2)?)?);
    old.write_with_mode(RELEASED, &program, 0o700)?;
    old.sh(&format!("{RELEASED} retire --on-handoff")).await?;
    for machine in machines {
        machine.write_with_mode(RELEASED, &program, 0o700)?;
        machine.sh(&format!("{RELEASED} prekubeadm --members 3 {}", machine.endpoints[0])).await?;
        machine.kubeadm_init().await?.ok()?;
        machine.sh(&format!("{RELEASED} postkubeadm --hold")).await?;
    }
    for machine in machines {
        kill_guardian(machine).await?;
        start_guardian(machine).await?;
    }
    lab::scenario::arm_retirement(legacy).await
}

#[tokio::test]
#[ignore = "builds the release: e2e/run scenarios upgrade::"]
async fn the_second_releases_hold_of_several_is_aborted_and_finished() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let api_server_flags = lab::cluster::flags([("event-ttl", "2h")]);
    let settings = lab::cluster::Settings { api_server_flags, ..legacy.settings.clone() };
    let (old, found) = (&legacy.control_planes[0], AsFound::note(&legacy).await?);
    let aborted = [legacy.first_machine_with("aborted", settings).await?];
    hold_several_as_released(&legacy, &aborted).await?;
    // That release did not note what kubeadm wrote, so any value may be the operator's.
    assert_says(&old.sh("etcd-handoff abort --reopen").await?, &["event-ttl"]);
    found.verify(&legacy).await?;

    let (machines, writer) = (legacy.new_machines(3).await?, legacy.api_writer()?);
    hold_several_as_released(&legacy, &machines[..2]).await?;
    lab::scenario::Bootstrap::run(&machines[2], &["--members", "3"], &[]).await?;
    assert_eq!(machines[0].handoff(&["finish"]).await?.ok()?.json()["phase"], "complete");
    assert_eq!(legacy.member_names(&machines[0]).await?, ["capi-1", "capi-2", "capi-3"]);
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}
