//! A kill and a power cut after each step.

use super::*;
use crate::handoff::crash_after;

const FLAGS: &str = "--lost etcd-2 etcd-3 --confirm-powered-off";
const POINTS: [&str; 11] = [
    "stop",
    "copy",
    "replay",
    "restore",
    "rebuild",
    "move-old-data",
    "set-data-aside",
    "move-new-data",
    "install-data",
    "start-etcd",
    "note-recovery",
];

async fn sums(host: &Machine, directory: &str) -> Result<String> {
    host.sh(&format!("cd {directory}; find member -type f | sort | xargs cksum")).await
}

#[tokio::test]
async fn a_rerun_completes_and_the_old_data_never_changes() -> Result<()> {
    let legacy = start(Layout::EtcdOnly(3), tools::ETCD).await?;
    let (kept, lost) = (&legacy.etcd[0], &legacy.etcd[1..]);
    let (member, writer) = (legacy.etcd_at(kept).await?, legacy.etcd_writer(&[])?);
    let id = member.status().await?.member;
    legacy.etcd_at(&legacy.leader(kept).await?).await?.move_leader(id).await?;
    let writes = writer.stop()?;
    lose_after_an_unanswered_write(&legacy, kept, lost, "in the log").await?;
    kept.rejoin(lost).await?;

    let mut before = None;
    for point in POINTS {
        crash_after(kept, point, &["recover"].into_iter().chain(FLAGS.split(' ')).collect::<Vec<_>>())
            .await?;
        kept.reboot().await?;
        if before.is_none() {
            before = Some(sums(kept, "/var/lib/etcd").await?);
        }
        if point == "install-data" {
            refused(recover(kept, "--undo").await?, &["other-recovery"])?;
            refused(recover(kept, &format!("{FLAGS} --from-snapshot /x")).await?, &["other-recovery"])?;
            // The new cluster must not start beside members that have come back.
            try_join_all(lost.iter().map(Machine::power_on)).await?;
            legacy.members(&lost[0]).await?;
            refused(recover(kept, FLAGS).await?, &["has-quorum"])?;
            try_join_all(lost.iter().map(Machine::destroy)).await?;
        }
    }
    let recovered = recover(kept, FLAGS).await?.ok()?.json();
    assert_eq!(
        Some(sums(kept, recovered["dataSetAside"][0].as_str().context("no old data")?).await?),
        before
    );
    let member = legacy.etcd_at(kept).await?;
    assert!(writes.lost_in(&member).await?.is_empty() && member.get("in the log").await?.is_some());

    let points = ["begin", "stop-pod", "set-data-aside", "add-learner", "start-pod", "promote", "verify"];
    lost[0].power_on().await?;
    for point in points {
        wait::until("the network", async || recover(&lost[0], "--rejoin --dry-run").await?.ok()).await?;
        crash_after(&lost[0], point, &["recover", "--rejoin"]).await?;
        lost[0].reboot().await?;
    }
    lost[1].power_on().await?;
    rejoin_all(&legacy, kept).await
}
