//! A legacy node that has been armed, and then is cancelled or crashes.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::Bootstrap;
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_retirement_that_is_cancelled_under_finish_holds_the_handoff() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    old.sh("mkdir /run/small; mount -t tmpfs -o size=200m small /run/small").await?;
    old.handoff(&["retire", "--on-handoff", "--snapshot-dir", "/run/small"]).await?.ok()?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    fill(old, "/run/small").await?;

    let cancel = async {
        await_phase(old, "retiring").await?;
        old.handoff(&["retire", "--undo"]).await?.ok()
    };
    let (finish, _) = tokio::try_join!(first.handoff(&["finish"]), cancel)?;
    assert_says(
        &refused(finish, &["retirement"])?,
        &["ran on legacy-1, but was cancelled", "the handoff holds"],
    );
    let status = old.handoff(&["status"]).await?.ok()?.json();
    assert_eq!((&status["phase"], &status["vanishedRetirers"]), (&json!("verified"), &json!(["legacy-1"])));
    api_serves(&legacy, old).await?;

    let excused = first.handoff(&["finish", "--skip-check", "retirement"]).await?.ok()?.stderr;
    let (before_retiring, _) = excused.split_once("enter the phase retiring").unwrap();
    assert_says(before_retiring, &["skipping the check retirement", "does not run on legacy-1"]);
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    Ok(())
}

#[tokio::test]
async fn an_abort_reaches_a_running_finish_across_a_gap_in_quorum_and_names_what_stays_retired() -> Result<()>
{
    let legacy = Legacy::bare(Layout::Stacked(2)).await?;
    let (one, two, first) =
        (&legacy.control_planes[0], &legacy.control_planes[1], legacy.first_machine().await?);
    one.sh("mkdir /run/small; mount -t tmpfs -o size=200m small /run/small").await?;
    one.handoff(&["retire", "--on-handoff", "--snapshot-dir", "/run/small"]).await?.ok()?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    two.handoff(&["retire"]).await?.ok()?;
    fill(one, "/run/small").await?;

    let signal_etcd =
        async |signal| tokio::try_join!(one.signal(&["etcd"], signal), two.signal(&["etcd"], signal));
    let cancel = async {
        await_phase(one, "retiring").await?;
        signal_etcd(Signal::SIGSTOP).await?;
        let heal = async {
            tokio::time::sleep(std::time::Duration::from_secs(12)).await;
            signal_etcd(Signal::SIGCONT).await
        };
        tokio::try_join!(first.handoff(&["abort"]), heal)?.0.ok()
    };
    let (finish, abort) = tokio::try_join!(first.handoff(&["finish"]), cancel)?;
    assert_says(&finish.exited(1)?.stderr, &["aborted"]);
    assert_says(&abort.json()["remains"].to_string(), &["No API server listens on legacy-2."]);
    assert_eq!(legacy.member_names(one).await?, ["legacy-1", "legacy-2"]);
    Ok(())
}

#[tokio::test]
async fn retire_and_its_agent_go_on_after_a_crash_at_every_step() -> Result<()> {
    const AGENT: &[&str] = &["retire-agent"];
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    // The agent that this starts is killed, so that the test runs each in its place.
    let arm = async || {
        crash_after(old, "retire-start-agent", &["retire", "--on-handoff"]).await?;
        old.handoff(&["retire", "--on-handoff"]).await?.ok()?;
        old.signal(&["etcd-handoff", "retire-agent"], Signal::SIGKILL).await
    };
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    legacy.balancer.wait_until_it_uses(&first).await?;
    kill_guardian(&first).await?;
    let writer = legacy.api_writer()?;

    arm().await?;
    crash_after(&first, "enter-retiring", &["finish"]).await?;
    for step in ["retire-save-snapshot", "retire-stop-serving"] {
        crash_after(old, step, AGENT).await?;
    }
    for step in ["retire-stop-agent", "retire-call-off", "retire-resume"] {
        crash_after(old, step, &["retire", "--undo"]).await?;
    }
    assert_eq!(old.handoff(&["retire", "--undo"]).await?.ok()?.json()["outcome"], "nothing-to-do");
    assert_eq!(phase(old).await?, "returning");
    api_serves(&legacy, old).await?;

    arm().await?;
    let (finish, ()) = tokio::try_join!(first.handoff(&["finish"]), crash_after(old, "retire-leave", AGENT))?;
    assert_eq!(finish.ok()?.json()["phase"], "complete");
    old.handoff(&["retire"]).await?.ok()?;
    assert_eq!(old.sh("ls /etc/kubernetes/manifests").await?, "");
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}
