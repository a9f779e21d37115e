//! An abort does what it was asked, whoever has a lock and whatever etcd can record.

use anyhow::Result;
use etcd_client::AlarmType;
use lab::cluster::Layout;
use lab::wait;
use nix::sys::signal::Signal;

use super::stage::{Stage, interrupt, open_the_last_place, places, status};
use crate::handoff::{aborted, assert_says, raise_alarm, refused};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn on_a_machine_that_was_taken_out_it_tidies_only_that_machine() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let (first, second) = (stage.join().await?, stage.join().await?);
    second.cut_off().await?;
    stage.serves_without(&second).await?;
    first.handoff(&["abort", "--machine", second.name()]).await?.ok()?;

    // Its guardian has the lock for as long as it waits for etcd. Here something else does, for longer than `abort` waits.
    let keep_the_lock = async {
        second.sh("flock /run/etcd-handoff/run.lock sh -c 'touch /run/locked; sleep 12'").await.map(drop)
    };
    let abort = async {
        wait::until_true("the lock", async || Ok(second.exists("/run/locked"))).await?;
        second.reconnect().await?;
        second.handoff(&["abort"]).await?.ok()
    };
    tokio::try_join!(keep_the_lock, abort)?;
    aborted(&second).await?;
    assert_eq!(places(&status(&first).await?), ["capi-1 verified", "open", "closed"]);
    stage.end().await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn at_the_tie_one_that_an_alarm_has_refused_goes_through_after_the_disarm() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let (first, second) = (stage.join().await?, stage.join().await?);
    open_the_last_place(&first, &[]).await?;
    let (third, etcd) = (stage.init().await?, stage.legacy.etcd_at(&stage.legacy.etcd[0]).await?);
    let raise = async || raise_alarm(&etcd, etcd.status().await?.member, AlarmType::Nospace).await;
    refused(interrupt(&third, "postkubeadm", "verify-place", raise).await?.0, &["alarm"])?;

    assert_says(&refused(stage.old().handoff(&["abort"]).await?, &["alarm"])?, &["the abort stands"]);
    etcd.disarm(etcd.alarms().await?[0]).await?;
    for machine in [&first, &second, &third] {
        aborted(machine).await?;
    }
    stage.found.verify(&stage.legacy).await?;
    stage.end().await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn it_goes_on_past_a_suspended_driver() -> Result<()> {
    const FINISH: &[&str] = &["etcd-handoff", "finish"];
    let stage = Stage::set(Layout::External(3)).await?;
    let (first, _second) = (stage.join().await?, stage.join().await?);
    let (finish, ()) = interrupt(&first, "finish", "take-lead", async || {
        first.signal(FINISH, Signal::SIGSTOP).await?;
        tokio::time::timeout(wait::TIMEOUT, stage.abort_from(stage.old())).await??;
        first.signal(FINISH, Signal::SIGCONT).await
    })
    .await?;
    assert_says(&finish.exited(1)?.stderr, &["this machine has left the handoff"]);
    stage.found.verify(&stage.legacy).await?;
    stage.end().await.map(drop)
}
