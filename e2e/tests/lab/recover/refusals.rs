//! What `recover` refuses, before anything stops.

use super::*;

const CONFIRMED: &str = "--confirm-powered-off";

#[tokio::test]
async fn each_refusal_leaves_the_member_running() -> Result<()> {
    let legacy = start(Layout::EtcdOnly(3), tools::ETCD).await?;
    let [kept, second, third] = &legacy.etcd[..] else { unreachable!() };
    let (member, process) = (legacy.etcd_at(kept).await?, kept.processes(&["etcd"])?);
    member.client().put("key", "", None).await?;
    clients::etcd::snapshot::save(&member, &kept.path("/var/lib/whole.db")?).await?;
    let all = format!("--lost etcd-2,etcd-3 {CONFIRMED}");
    refused(recover(kept, &all).await?, &["has-quorum"])?;
    refused(recover(&legacy.balancer.machine, &all).await?, &["wrong-place"])?;
    recover(kept, "--rejoin --lost a").await?.exited(2)?;
    recover(kept, "--unit missing").await?.exited(2)?;

    third.destroy().await?;
    wait::until("a quorum of two", async || Ok(member.current_revision().await?)).await?;
    second.destroy().await?;
    until_leaderless(&legacy, kept).await?;
    let said = refused(recover(kept, "").await?, &["voter-unnamed", "not-confirmed"])?;
    assert_says(&said, &["`etcd-handoff recover --lost etcd-2 etcd-3 --confirm-powered-off`"]);
    let said =
        refused(recover(kept, &format!("--lost etcd-2 etcd-4 {CONFIRMED}")).await?, &["voter-unnamed"])?;
    assert_says(&said, &["\"etcd-4\" is none of the other members"]);
    refused(recover(kept, "--rejoin").await?, &["no-quorum"])?;

    kept.sh("cd /var/lib; head -c -32 whole.db >cut.db; gzip -k whole.db; : >empty.db").await?;
    for (file, cause) in [
        ("cut.db", "do not match the SHA-256"),
        ("whole.db.gz", "no database of etcd"),
        ("empty.db", "no database of etcd"),
        ("missing.db", "No such file"),
    ] {
        let failed = recover(kept, &format!("{all} --from-snapshot /var/lib/{file}")).await?.exited(1)?;
        assert_says(&failed.stderr, &[file, cause]);
    }
    kept.sh("rm /usr/local/bin/etcdutl").await?;
    let plan = recover(kept, &format!("{all} --dry-run")).await?.ok()?.json()["plan"].to_string();
    assert_eq!(plan, r#"["stop","rebuild","set-data-aside","install-data","start-etcd","note-recovery"]"#);
    kept.sh("rm /usr/local/bin/etcdctl").await?;
    refused(recover(kept, &all).await?, &["no-etcdutl"])?;
    assert_eq!(kept.processes(&["etcd"])?, process);

    recover(kept, "--stop").await?.ok()?;
    second.power_on().await?;
    recover(kept, "--undo").await?.ok()?;
    assert_eq!(legacy.member_names(kept).await?.len(), 3);
    Ok(())
}

/// Two of five run. The leader's last write has reached no other log, and the follower has restarted since.
#[tokio::test]
async fn the_member_with_the_newest_log_is_the_one_to_keep() -> Result<()> {
    let legacy = start(Layout::EtcdOnly(5), tools::ETCD).await?;
    let (leader, others) = &leader_and_followers(&legacy).await?;
    let (name, follower, mut client) = (leader.name(), &others[0], legacy.etcd_at(leader).await?.client());
    client.put("first", "", None).await?;
    lose_after_an_unanswered_write(&legacy, leader, others, "last").await?;
    leader.rejoin(others).await?;
    follower.power_on().await?;

    let names =
        planner::text::joined(legacy.etcd.iter().map(Machine::name).filter(|it| *it != follower.name()), " ");
    let there = wait::until("the follower to start", async || {
        refused(
            recover(follower, &format!("--lost {names} {CONFIRMED}")).await?,
            &["newer-data", "member-running"],
        )
    });
    assert_says(&there.await?, &[&format!("run this on {name}")]);
    let here = wait::until("the follower to listen", async || {
        refused(recover(leader, "--stop --dry-run").await?, &["newer-data"])
    });
    here.await?;
    assert_says(&follower.handoff(&["status"]).await?.exited(1)?.stderr, &[&format!("run this on {name}")]);
    recover(follower, "--stop").await?.ok()?;
    follow_status(&legacy, leader).await?;
    assert!(legacy.etcd_at(leader).await?.get("last").await?.is_some());
    refused(recover(follower, "--undo").await?, &["has-quorum"]).map(drop)
}

/// The host is only cut off from the other members, and the endpoint shows that.
#[tokio::test]
#[ignore = "slow: e2e/run scenarios recover::"]
async fn a_host_that_is_only_cut_off_is_not_recovered() -> Result<()> {
    let legacy = start(Layout::Stacked(3), tools::ETCD).await?;
    let (alone, others) = (&legacy.etcd[0], &legacy.etcd[1..]);
    alone.part_from(others).await?;
    until_leaderless(&legacy, alone).await?;
    legacy.balancer.give_up_on(alone).await?;
    refused(recover(alone, &format!("--lost legacy-2 legacy-3 {CONFIRMED}")).await?, &["api-server-ready"])
        .map(drop)
}
