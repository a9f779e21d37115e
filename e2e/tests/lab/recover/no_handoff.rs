//! An ordinary kubeadm cluster that loses two of its three members.

use etcd_client::{AlarmType, WatchOptions};
use lab::cluster::flags;
use lab::scenario::Traffic;

use super::*;
use crate::handoff::{raise_alarm, steps};

/// Both lost hosts come back together, and form a second cluster.
async fn two_of_three(etcd: &'static str, layout: Layout) -> Result<()> {
    let legacy = start(layout, etcd).await?;
    let (controller, traffic) =
        (Controller::start(&legacy).await?, Traffic::start(&legacy, Duration::ZERO).await?);
    let (kept, lost) = (&legacy.etcd[0], &legacy.etcd[1..]);
    for host in lost {
        host.destroy_silently().await?;
        if matches!(layout, Layout::Stacked(_)) {
            legacy.balancer.give_up_on(host).await?;
        }
    }
    until_leaderless(&legacy, kept).await?;
    let (_, recovered) = follow_status(&legacy, &legacy.control_planes[0]).await?;
    next_steps(&recovered, &["recover --rejoin", "If 2 of", lost[0].name(), lost[1].name()]);
    crate::handoff::api_serves(&legacy, &legacy.control_planes[0]).await?;
    // An API server of external etcd would use the second cluster too, which is why the hosts must stay off.
    assert_eq!(informer_ends_equal(controller).await?, 0);
    traffic.stop(&legacy).await?.ensure_nothing_lost()?;

    try_join_all(lost.iter().map(Machine::power_on)).await?;
    legacy.members(&lost[0]).await?;
    let status = kept.handoff(&["status"]).await?.ok()?;
    assert_says(&status.stderr, &["second cluster", lost[0].name(), lost[1].name()]);
    assert_eq!(legacy.member_names(kept).await?, [kept.name()]);
    rejoin_all(&legacy, kept).await?;
    assert_eq!(kept.handoff(&["status"]).await?.ok()?.json()["warnings"], serde_json::json!([]));
    Ok(())
}

on_each_etcd!(two_of_three_stacked: two_of_three(Layout::Stacked(3)));
on_each_etcd!(two_of_three_external: two_of_three(Layout::External(3)));

/// The kept member leads, is cut off, and takes a write that never commits. The cluster also has a learner.
async fn what_only_the_log_has(etcd: &'static str) -> Result<()> {
    let etcd_flags = flags([("wal-dir", "/var/lib/etcd-log")]);
    let legacy =
        start_with(Layout::EtcdOnly(3), Settings { etcd, etcd_flags, ..Settings::default() }).await?;
    let (kept, lost) = &leader_and_followers(&legacy).await?;
    let member = legacy.etcd_at(kept).await?;
    wait::until("a learner", async || Ok(member.add_learner(&["https://10.77.0.250:2380".into()]).await?))
        .await?;
    let seen = member.client().put("committed", "", None).await?.header().context("no header")?.revision();

    lose_after_an_unanswered_write(&legacy, kept, lost, "in the log").await?;
    assert!(steps(&follow_status(&legacy, kept).await?.1).contains(&"replay".into()));

    let member = legacy.etcd_at(kept).await?;
    assert!(member.get("committed").await?.is_some() && member.get("in the log").await?.is_some());
    for revision in [seen, seen + 1000] {
        let mut watch =
            member.client().watch("any", Some(WatchOptions::new().with_start_revision(revision))).await?;
        while !watch.message().await?.context("the watch was not cancelled")?.canceled() {}
    }
    kept.rejoin(lost).await?;
    for host in lost {
        host.power_on().await?;
        recover(host, "--rejoin").await?.ok()?;
    }
    assert_whole(&legacy).await
}

#[tokio::test]
async fn a_write_that_only_the_log_has_is_kept_and_every_watch_ends() -> Result<()> {
    what_only_the_log_has(tools::ETCD).await
}

on_each_etcd!(only_in_the_log: what_only_the_log_has());

#[tokio::test]
#[ignore = "slow: e2e/run scenarios recover::"]
async fn a_lost_members_alarm_ends_and_a_second_restore_reuses_no_revision() -> Result<()> {
    let legacy = start(Layout::EtcdOnly(3), tools::ETCD).await?;
    let (kept, member) = (&legacy.etcd[0], legacy.etcd_at(&legacy.etcd[0]).await?);
    member.client().put("key", "", None).await?;
    clients::etcd::snapshot::save(&member, &kept.path("/var/lib/snapshot.db")?).await?;
    raise_alarm(&member, legacy.members(kept).await?[1].id, AlarmType::Corrupt).await?;
    try_join_all(legacy.etcd[1..].iter().map(Machine::destroy)).await?;
    until_leaderless(&legacy, kept).await?;
    recover(kept, "--lost etcd-2 etcd-3 --confirm-powered-off").await?.ok()?;

    for _ in 0..2 {
        let member = legacy.etcd_at(kept).await?;
        let last = member.client().put("later", "", None).await?.header().context("no header")?.revision();
        refused(recover(kept, "--from-snapshot /var/lib/snapshot.db").await?, &["has-quorum"])?;
        refused(recover(kept, "--stop").await?, &["member-needed"])?;
        recover(kept, "--stop --skip-check member-needed").await?.ok()?;
        recover(kept, "--from-snapshot /var/lib/snapshot.db").await?.ok()?;
        let member = legacy.etcd_at(kept).await?;
        assert!(member.current_revision().await? > last && member.get("later").await?.is_none());
    }
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios recover::"]
async fn a_member_at_its_quota_with_a_ruined_log_is_recovered_from_its_database() -> Result<()> {
    let settings =
        Settings { etcd_flags: flags([("quota-backend-bytes", "8000000")]), ..Settings::default() };
    let legacy = start_with(Layout::EtcdOnly(3), settings).await?;
    let (kept, lost) = (&legacy.etcd[0], &legacy.etcd[1..]);
    let mut client = legacy.etcd_at(kept).await?.client();
    wait::until_true("the quota", async || Ok(client.put("key", vec![1; 500_000], None).await.is_err()))
        .await?;
    try_join_all(lost.iter().map(Machine::destroy)).await?;
    until_leaderless(&legacy, kept).await?;
    recover(kept, "--stop").await?.ok()?;
    kept.sh("printf ruined | dd of=$(ls /var/lib/etcd/member/wal/*.wal) bs=1 seek=1000000 conv=notrunc")
        .await?;

    let all = "--lost etcd-2 etcd-3 --confirm-powered-off";
    assert_says(&refused(recover(kept, all).await?, &["no-data"])?, &["is damaged"]);
    recover(kept, &format!("{all} --from-snapshot /var/lib/etcd/member/snap/db")).await?.ok()?;
    let member = legacy.etcd_at(kept).await?;
    member.client().put("later", "", None).await?;
    assert!(member.get("key").await?.is_some());

    try_join_all(lost.iter().map(Machine::power_on)).await?;
    legacy.members(&lost[0]).await?;
    assert_says(&kept.handoff(&["status"]).await?.ok()?.stderr, &["second cluster"]);
    rejoin_all(&legacy, kept).await
}
