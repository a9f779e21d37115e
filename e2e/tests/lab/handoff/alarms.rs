//! Alarms and stale proofs, in a hold and in the phase `removing`.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::repair::paused;
use lab::scenario::{AsFound, Bootstrap, arm_retirement};

use super::equality::{AS_WRITTEN, ROTTEN, replace_on_disk};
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
    raise_alarm(&etcd, members[1].id, AlarmType::Nospace).await?;
    refused(first.handoff(&["finish"]).await?, &["alarm"])?;
    kill_guardian(&first).await?;
    assert_eq!(legacy.members(&first).await?, members);

    etcd.disarm(etcd.alarms().await?[0]).await?;
    let finish = first.handoff(&["finish"]).await?.ok()?;
    assert_eq!(steps(&finish)[..4], ["take-lead", "compare-data", "save-snapshot", "remove-member"]);
    assert_says(
        &finish.json()["remains"].to_string(),
        &[finish.json()["snapshot"]["path"].as_str().unwrap()],
    );
    Ok(())
}

/// etcd raises that one if no majority of the members' hashes agrees.
#[tokio::test]
async fn an_abort_disarms_a_corrupt_alarm_of_no_member_only_once_the_legacy_members_are_equal() -> Result<()>
{
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let (old, victim, first) = (&legacy.control_planes[0], &legacy.etcd[2], legacy.first_machine().await?);
    let etcd = legacy.etcd_at(&legacy.etcd[0]).await?;
    etcd.client().put("key", AS_WRITTEN, None).await?;
    first.prekubeadm(&[]).await?.ok()?;
    replace_on_disk(&legacy, victim, AS_WRITTEN, ROTTEN).await?;
    raise_alarm(&etcd, MemberId(0), AlarmType::Corrupt).await?;

    let said = refused(old.handoff(&["abort"]).await?, &["data-equality"])?;
    assert_says(&said, &["CORRUPT", "the members that would stay differ"]);
    assert_eq!(etcd.alarms().await?.len(), 1);

    let members = legacy.members(&legacy.etcd[0]).await?;
    let differing = members.iter().find(|member| member.name == victim.name()).unwrap().id;
    wait::until("etcd to accept the removal", async || Ok(etcd.remove(differing).await?)).await?;
    aborted(&first).await?;
    assert_eq!(etcd.alarms().await?, []);
    assert_eq!(legacy.member_names(&legacy.etcd[0]).await?, ["etcd-1", "etcd-2"]);
    Ok(())
}
