//! Kills the process after every step that changes anything, under writes.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, Evidence, arm_retirement};

use super::*;

const PRE: [&str; 9] = [
    "block-kubeadm",
    "save-state",
    "save-snapshot",
    "write-record",
    "write-roster",
    "start-guardian",
    "edit-config",
    "add-learner",
    "unblock-kubeadm",
];
const POST_REVERSIBLE: [&str; 8] = [
    "save-state",
    "state-goal",
    "clean-kubeadm-config",
    "compare-data",
    "verify-place",
    "take-lead",
    "try-api-server",
    "enter-retiring",
];
const POST_FINAL: [&str; 8] = [
    "enter-removing",
    "move-leader",
    "remove-member",
    "remove-member",
    "remove-member",
    "publish-result",
    "enter-complete",
    "tidy",
];
const ABORT: [&str; 12] = [
    "enter-aborting",
    "begin-abort",
    "move-leader",
    "stop-api-server",
    "remove-member",
    "stop-etcd",
    "clear-away",
    "free-place",
    "take-lead",
    "restore-objects",
    "delete-record",
    "tidy",
];

async fn crash(first: &FirstMachine, step: &str, command: &str) -> Result<()> {
    let members: &[&str] = if command == "prekubeadm" { &["--members=1"] } else { &[] };
    crash_after(first, step, &[&[command, &first.endpoints[0]], members].concat()).await
}

/// Up to the end of `kubeadm init`, with no guardian left to act in the test's place.
async fn init(first: &FirstMachine) -> Result<()> {
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    kill_guardian(first).await
}

#[tokio::test]
async fn a_rerun_finishes_after_a_crash_at_every_step() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let (first, evidence, writer) =
        (legacy.first_machine().await?, Evidence::plant(&legacy).await?, legacy.api_writer()?);
    arm_retirement(&legacy).await?;
    for step in PRE {
        crash(&first, step, "prekubeadm").await?;
        if step != "unblock-kubeadm" {
            assert_blocked(&first, "prekubeadm has not finished").await?;
        }
    }

    kill_guardian(&first).await?;
    let guardian = handoff_with(&first, "ETCD_HANDOFF_CRASH_AFTER=promote", &["guardian"]);
    let (guardian, init) = tokio::join!(guardian, first.kubeadm_init());
    guardian?.exited(KILLED)?;
    init?.ok()?;

    for step in POST_REVERSIBLE.into_iter().chain(POST_FINAL) {
        crash(&first, step, "postkubeadm").await?;
    }
    assert_eq!(first.postkubeadm(&[]).await?.ok()?.json()["phase"], "complete");
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    assert!(!first.exists("/run/etcd-handoff/client.key"));
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    evidence.verify(&legacy).await
}

#[tokio::test]
async fn an_abort_restores_the_cluster_after_a_crash_at_every_reversible_step() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (first, as_found, writer) =
        (legacy.first_machine().await?, AsFound::note(&legacy).await?, legacy.api_writer()?);
    arm_retirement(&legacy).await?;
    let abort = async || {
        first.handoff(&["abort", &first.endpoints[0]]).await?.ok()?;
        assert!(phase(&legacy.control_planes[0]).await?.is_null());
        as_found.verify(&legacy).await
    };
    for step in PRE {
        crash(&first, step, "prekubeadm").await?;
        abort().await?;
    }

    handoff_with(&first, "ETCD_HANDOFF_CRASH_AFTER=promote", &["prekubeadm", &first.endpoints[0]])
        .await?
        .ok()?;
    first.start_etcd_only().await?;
    promoted(&legacy, &first).await?;
    abort().await?;

    for step in POST_REVERSIBLE {
        init(&first).await?;
        crash(&first, step, "postkubeadm").await?;
        abort().await?;
    }
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_rerun_of_abort_finishes_after_a_crash_at_every_step_and_the_guardian_resumes_a_removal()
-> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let (first, as_found, writer) =
        (legacy.first_machine().await?, AsFound::note(&legacy).await?, legacy.api_writer()?);
    init(&first).await?;
    let (mut cluster, own) = (legacy.etcd_cluster(&[])?, promoted(&legacy, &first).await?);
    let leader = cluster.view().await?.leader().map(|leader| leader.member);
    cluster.member(leader.unwrap_or(own.id))?.move_leader(own.id).await?;
    for step in ABORT {
        crash(&first, step, "abort").await?;
    }
    first.handoff(&["abort"]).await?.ok()?;
    as_found.verify(&legacy).await?;

    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    crash(&first, "remove-member", "postkubeadm").await?;
    wait::until_true("the guardian to finish", async || Ok(phase(&first).await? == "complete")).await?;
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    assert_eq!(writer.stop()?.lost_at(&legacy.api_at(&first)?).await?, [""; 0]);
    Ok(())
}
