//! Kills the process after every step that several machines add, under writes. No guardian is left to help the rerun.

use anyhow::Result;
use etcd_client::DeleteOptions;
use lab::cluster::{FirstMachine, Layout};
use lab::machine::Machine;
use lab::wait;

use super::stage::{Stage, THREE, kill_after, places, status};
use crate::handoff::{assert_blocked, crash_after, kill_guardian, refused};

const DRIVER: &str = "/etcd-handoff/driver";
const GUARDIANS: &str = "/etcd-handoff/guardians/";

async fn crash_at_each(stage: &Stage, machine: &Machine, command: &str, points: &[&str]) -> Result<()> {
    for point in points {
        kill_after(machine, command, point).await?;
        end_the_leases(stage).await?;
    }
    Ok(())
}

/// Saves the 15 s in which those of the dead processes would lapse.
async fn end_the_leases(stage: &Stage) -> Result<()> {
    let machines = stage.legacy.lab.machines();
    let new: Vec<_> = machines.iter().filter(|machine| machine.name().starts_with("capi-")).collect();
    let mut etcd = stage.legacy.etcd_cluster(&new)?;
    wait::until("etcd to delete the keys", async || {
        let source = etcd.view().await?.source;
        for prefix in [DRIVER, GUARDIANS] {
            etcd.member(source)?.client().delete(prefix, Some(DeleteOptions::new().with_prefix())).await?;
        }
        Ok(())
    })
    .await
}

async fn init_despite_crashes(stage: &Stage, points: &[&str]) -> Result<FirstMachine> {
    let machine = stage.boot().await?;
    for point in points {
        crash_after(&machine, point, &[&["prekubeadm", &machine.endpoints[0]], THREE].concat()).await?;
        assert_blocked(&machine, "prekubeadm has not finished").await?;
    }
    machine.prekubeadm(THREE).await?.ok()?;
    machine.kubeadm_init().await?.ok()?;
    Ok(machine)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_rerun_goes_on_to_the_end() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let first = init_despite_crashes(&stage, &["save-state", "write-record", "add-learner"]).await?;
    crash_at_each(&stage, &first, "postkubeadm --hold", &["state-goal", "verify-place"]).await?;
    let later = ["save-state", "claim-place", "start-guardian", "edit-config", "add-learner"];
    let second = init_despite_crashes(&stage, &later).await?;
    crash_at_each(&stage, &second, "postkubeadm --hold", &["compare-data", "verify-place"]).await?;

    stage.legacy.balancer.remove(&first).await?;
    let to_a_refusal = ["state-goal", "take-lead", "note-setback", "resign"];
    crash_at_each(&stage, &second, "finish --endpoint-timeout 1s", &to_a_refusal).await?;
    stage.legacy.balancer.add(&first).await?;
    crash_at_each(&stage, &second, "finish", &["try-api-servers", "save-snapshot", "open-places"]).await?;
    assert_eq!(places(&status(&first).await?), ["capi-1 verified", "capi-2 verified", "open"]);

    let third = stage.init().await?;
    crash_at_each(&stage, &third, "postkubeadm", &["verify-place"]).await?;
    // Any machine can go on from any step.
    let to_the_end = ["enter-removing", "request-pause", "move-leader", "remove-member", "remove-member"];
    let to_the_end = to_the_end.into_iter().chain(["remove-member", "publish-result", "enter-complete"]);
    for (point, machine) in to_the_end.zip([&first, &second, &third].into_iter().cycle()) {
        crash_at_each(&stage, machine, "finish", &[point]).await?;
    }
    for machine in [&first, &second, &third] {
        assert_eq!(machine.handoff(&["finish"]).await?.ok()?.json()["phase"], "complete");
        assert!(!machine.exists("/run/etcd-handoff/client.key"));
    }
    wait::until_true("the progress ConfigMap", async || Ok(stage.progress().await?["phase"] == "complete"))
        .await?;
    stage.end_handed_to([&first, &second, &third]).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_rerun_of_abort_takes_out_one_machine_and_then_all() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let (first, second) = (stage.join().await?, stage.join().await?);
    let third = stage.reach_the_tie(&second).await?;
    for machine in [&first, &second, &third] {
        kill_guardian(machine).await?;
    }

    let one = ["leave-place", "stop-api-server", "remove-member", "stop-etcd", "clear-away", "free-place"];
    crash_at_each(&stage, &first, "abort --machine capi-1", &one).await?;
    first.handoff(&["abort"]).await?.ok()?;
    assert_eq!(places(&status(&third).await?), ["closed", "capi-2 verified", "capi-3 verified"]);

    stage.lose(&second).await?;
    let dead_one = ["enter-aborting", "remove-member", "clear-away", "free-place"];
    let own = ["stop-api-server", "remove-member", "stop-etcd", "clear-away", "free-place"];
    crash_at_each(&stage, &third, "abort", &dead_one[..2]).await?;
    crash_at_each(&stage, &third, "abort", &own).await?;
    crash_at_each(&stage, &third, "abort", &dead_one[2..]).await?;
    crash_at_each(&stage, &third, "abort", &["take-lead", "restore-objects", "delete-record"]).await?;
    stage.abort_from(&third).await?;
    stage.end().await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_place_that_was_closed_for_a_lost_legacy_member_stays_closed() -> Result<()> {
    let mut stage = Stage::set(Layout::External(3)).await?;
    let first = stage.join().await?;
    kill_guardian(&first).await?;
    stage.write_off(&stage.legacy.etcd[2], &first).await?;
    crash_at_each(&stage, &first, "finish", &["close-places"]).await?;
    assert_eq!(places(&status(&first).await?), ["capi-1 verified", "closed", "closed"]);
    refused(stage.boot().await?.prekubeadm(THREE).await?, &["no-open-place"])?;

    first.handoff(&["abort"]).await?.ok()?;
    assert_eq!(stage.legacy.member_names(&stage.legacy.etcd[0]).await?, ["etcd-1", "etcd-2"]);
    stage.found = stage.found.with_members_of(&stage.legacy).await?;
    stage.found.verify(&stage.legacy).await?;
    stage.end().await.map(drop)
}
