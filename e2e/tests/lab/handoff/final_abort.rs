//! Once an operator has asked for an abort, it happens, and no other machine begins again.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, Bootstrap, arm_retirement};

use super::*;

#[tokio::test]
async fn after_an_abort_only_the_aborted_machine_may_begin_until_admission_is_reopened() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let [first, late] = &legacy.new_machines(2).await?[..] else { unreachable!() };
    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    let abort = first.sh(&format!("etcd-handoff abort --machine {}", first.address())).await?;
    assert_says(&abort, &["No other machine may begin a handoff", "abort --reopen"]);

    let refusal = late.prekubeadm(NO_KUBERNETES).await?;
    assert!(refusal.json()["waits"]["admission"].is_null(), "{refusal}");
    assert_says(&refused(refusal, &["admission-closed"])?, &["the handoff to capi-1 was aborted", "--retry"]);
    assert_blocked(late, "admission-closed").await?;
    assert_says(&first.sh("etcd-handoff status").await?, &["no other machine may begin one"]);

    // A run that fails before it has written the record does not cost the machine its right.
    crash_after(first, "save-state", &[&["prekubeadm", &first.endpoints[0]], NO_KUBERNETES].concat()).await?;
    first.prekubeadm(NO_KUBERNETES).await?.ok()?;
    assert_says(&first.sh("etcd-handoff abort --reopen").await?, &["Reopened"]);
    late.prekubeadm(NO_KUBERNETES).await?.ok()?;

    // An abort that began by itself leaves admission open, unless an operator asks for it too.
    kill_guardian(late).await?;
    crash_after(late, "leave-place", &["postkubeadm"]).await?;
    late.handoff(&["abort"]).await?.ok()?;
    refused(first.prekubeadm(NO_KUBERNETES).await?, &["admission-closed"])?;
    first.prekubeadm(&["--skip-check", "no-cluster,admission-closed"]).await?.ok().map(drop)
}

#[tokio::test]
async fn an_abort_waits_out_an_alarm_a_suspended_finish_and_a_node_that_was_retired_early() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    let (found, etcd) = (AsFound::note(&legacy).await?, legacy.etcd_at(old).await?);
    let legacy_member = legacy.members(old).await?[0].id;
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;

    old.handoff(&["retire"]).await?.ok()?;
    let status =
        async || Ok(first.sh("etcd-handoff status").await?.contains("Stopped by `retire`: legacy-1"));
    wait::until_true("status to say that the node is stopped", status).await?;

    let finish = ["etcd-handoff", "finish"];
    let abort_meanwhile = async || {
        first.signal(&finish, Signal::SIGSTOP).await?;
        raise_alarm(&etcd, legacy_member, AlarmType::Nospace).await?;
        let next_step = old.handoff(&["status"]).await?.ok()?.json()["nextStep"].to_string();
        assert_says(&next_step, &["alarm disarm"]);
        assert_says(&refused(old.handoff(&["abort"]).await?, &["alarm"])?, &["the abort stands"]);
        etcd.disarm(etcd.alarms().await?[0]).await?;
        assert_says(&aborted(&first).await?, &["`etcd-handoff abort` was run"]);
        found.verify(&legacy).await?;
        first.signal(&finish, Signal::SIGCONT).await
    };
    let resumed = lab::repair::paused::at(
        "save-snapshot",
        first.command(&[IN_A_SHELL, &finish].concat())?,
        abort_meanwhile,
    )
    .await?;
    assert_says(&resumed.exited(1)?.stderr, &["the handoff was aborted"]);
    assert_eq!(old.processes(&["etcd-handoff", "pending-abort"])?, [0; 0]);
    found.verify(&legacy).await
}

#[tokio::test]
async fn a_phase_that_an_abort_has_overtaken_is_not_reported_as_entered() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    kill_guardian(&first).await?;
    let etcd = legacy.etcd_at(old).await?;
    let overtake = async || {
        let record = etcd.get("/etcd-handoff/record").await?.unwrap();
        let aborting = record.value_str()?.replace(r#""phase":"verified""#, r#""phase":"aborting""#);
        Ok(etcd.client().put(record.key(), aborting, None).await.map(drop)?)
    };
    let finish = first.command(&["etcd-handoff", "finish", "--output", "json"])?;
    let finish = lab::repair::paused::at("before-enter-retiring", finish, overtake).await?.exited(1)?;
    let steps = steps(&finish);
    assert!(
        steps.contains(&"delete-record".into()) && !steps.contains(&"enter-retiring".into()),
        "{steps:?}"
    );
    Ok(())
}
