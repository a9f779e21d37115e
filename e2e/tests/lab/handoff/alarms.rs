//! Alarms and stale proofs, in a hold and in the phase `removing`.

use anyhow::Result;
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::repair::paused;
use lab::scenario::{AsFound, Bootstrap, arm_retirement};

use super::*;

#[tokio::test]
async fn the_guardian_withdraws_a_member_that_has_made_the_cluster_read_only() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, found) = (&legacy.control_planes[0], AsFound::note(&legacy).await?);
    let small = Settings { etcd_flags: flags([("quota-backend-bytes", "12000000")]), ..Settings::default() };
    let first = legacy.first_machine_with("capi-1", small).await?;
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    kill_guardian(&first).await?;

    // Each of its writes raises the alarm again as soon as that is disarmed.
    let (etcd, writer) = (legacy.etcd_at(old).await?, legacy.etcd_writer(&[])?);
    wait::until_true("the quota to run out", async || {
        Ok(etcd.client().put("filler", vec![b'x'; 1 << 20], None).await.is_err()
            && !etcd.alarms().await?.is_empty())
    })
    .await?;
    for machine in [old, &first] {
        let status = machine.sh("etcd-handoff status").await?;
        assert!(status.starts_with("ALARM: capi-1 (") && status.contains("NOSPACE"), "{status}");
    }

    first.handoff(&["guardian"]).await?.ok()?;
    assert_says(&aborted(&first).await?, &["NOSPACE"]);
    assert_eq!(etcd.alarms().await?, []);
    assert_eq!(writer.stop()?.lost_in(&etcd).await?, [""; 0]);
    found.verify(&legacy).await
}

#[tokio::test]
async fn a_removal_that_is_resumed_a_day_later_makes_its_proofs_again() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let first = legacy.first_machine().await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    kill_guardian(&first).await?;
    // As under Ctrl-Z, `finish` stands still while the API server is paused.
    let suspend = async || {
        api_serves(&legacy, &first).await?;
        first.signal(&["etcd-handoff", "finish"], Signal::SIGKILL).await
    };
    paused::at("pause-api-server", first.command(&["etcd-handoff", "finish"])?, suspend)
        .await?
        .exited(KILLED)?;
    let unpaused = ["finish", "--no-drain-or-pause"];
    crash_after(&first, "remove-member", &unpaused).await?;

    first.sh("touch -d yesterday /var/lib/etcd-handoff/snapshot-*").await?;
    let (etcd, members) = (legacy.etcd_at(&first).await?, legacy.members(&first).await?);
    let mut raiser = AlarmOptions::new();
    raiser.with_member(members[1].id.0);
    etcd.client().alarm(AlarmAction::Activate, AlarmType::Nospace, Some(raiser)).await?;
    refused(first.handoff(&["finish"]).await?, &["alarm"])?;
    kill_guardian(&first).await?;
    assert_eq!(legacy.members(&first).await?, members);

    etcd.disarm(etcd.alarms().await?[0]).await?;
    let finish = first.handoff(&["finish"]).await?.ok()?;
    assert_eq!(steps(&finish)[..3], ["compare-data", "save-snapshot", "remove-member"]);
    assert_says(
        &finish.json()["remains"].to_string(),
        &[finish.json()["snapshot"]["path"].as_str().unwrap()],
    );
    Ok(())
}
