//! `recover`, on real etcd. Most scenarios run once for each release of etcd.

mod after_a_handoff;
mod crash_points;
mod kind;
mod no_handoff;
mod refusals;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::etcd::hash;
use futures::future::try_join_all;
use lab::cluster::{Layout, Legacy, Settings};
use lab::machine::Machine;
use lab::network::Lab;
use lab::process::Ran;
use lab::scenario::Controller;
use lab::{product, tools, wait};

use crate::handoff::{assert_says, refused};

/// A module of four slow tests. Each calls `$run` with one release of etcd, and then the other arguments.
macro_rules! on_each_etcd {
    ($name:ident: $run:ident($($argument:expr),*)) => {
        mod $name {
            use super::*;

            async fn run(etcd: &'static str) -> Result<()> {
                $run(etcd, $($argument),*).await
            }

            on_each_etcd!(etcd_3_4 ETCD_3_4, etcd_3_5 ETCD, etcd_3_6 ETCD_3_6, etcd_3_7 ETCD_3_7);
        }
    };
    ($($test:ident $etcd:ident),+) => {$(
        #[tokio::test]
        #[ignore = "slow: e2e/run scenarios recover::"]
        async fn $test() -> Result<()> {
            run(tools::$etcd).await
        }
    )+};
}
use on_each_etcd;

async fn start(layout: Layout, etcd: &'static str) -> Result<Legacy> {
    start_with(layout, Settings { etcd, ..Settings::default() }).await
}

/// Every etcd host has the etcdutl of its release on the path.
async fn start_with(layout: Layout, settings: Settings) -> Result<Legacy> {
    let etcdutl = tools::etcdutl(settings.etcd)?;
    let legacy = Legacy::start(&Lab::bare_running(product::with_crash_points()?)?, layout, settings).await?;
    for host in &legacy.etcd {
        host.sh(&format!("ln -sf {} /usr/local/bin/etcdutl", etcdutl.display())).await?;
    }
    Ok(legacy)
}

async fn recover(host: &Machine, flags: &str) -> Result<Ran> {
    host.handoff(&["recover"].into_iter().chain(flags.split_whitespace()).collect::<Vec<_>>()).await
}

async fn until_leaderless(legacy: &Legacy, host: &Machine) -> Result<()> {
    let member = legacy.etcd_at(host).await?;
    wait::until_true("the member to miss its leader", async || Ok(member.status().await?.leader.is_none()))
        .await
}

async fn leader_and_followers(legacy: &Legacy) -> Result<(Machine, Vec<Machine>)> {
    let leader = legacy.leader(&legacy.etcd[0]).await?;
    let followers = legacy.etcd.iter().filter(|host| host.name() != leader.name()).cloned().collect();
    Ok((leader, followers))
}

/// Leaves `key` in the leader's log alone, and kills the others. A leader that hears nothing takes writes for one
/// more second, which their death may outlast, so they are cut off first, and stay so.
async fn lose_after_an_unanswered_write(
    legacy: &Legacy,
    leader: &Machine,
    others: &[Machine],
    key: &str,
) -> Result<()> {
    let member = legacy.etcd_at(leader).await?;
    let status = member.status().await?;
    ensure!(status.leader == Some(status.member), "{} does not lead", leader.name());
    leader.part_from(others).await?;
    let mut client = member.client();
    let answer = tokio::time::timeout(Duration::from_millis(500), client.put(key, "", None)).await;
    ensure!(answer.is_err(), "the write was answered: {answer:?}");
    try_join_all(others.iter().map(Machine::destroy)).await?;
    until_leaderless(legacy, leader).await
}

/// Does what `status` on `asked` says. Gives the host that is kept, and the output of its recovery.
async fn follow_status(legacy: &Legacy, asked: &Machine) -> Result<(Machine, Ran)> {
    let said = asked.handoff(&["status"]).await?.exited(1)?.stderr;
    let between = |start, end| Some(said.split_once(start)?.1.split_once(end)?.0);
    let host =
        |name: &str| legacy.lab.machines().into_iter().find(|it| it.name() == name).context("no such host");
    let (look, kept) = (said.find("first look from the other side"), between("run this on ", ":"));
    ensure!(look.is_some() && look < said.find("etcd-handoff recover"), "{said}");
    let (kept, flags) =
        (host(kept.context(said.clone())?)?, between(": `etcd-handoff recover ", "`").context(said.clone())?);

    let to_stop: Vec<_> =
        between("--stop` on ", ";").into_iter().flat_map(|names| names.split(", ")).collect();
    if !to_stop.is_empty() {
        let early = recover(&kept, &format!("{flags} --dry-run")).await?;
        let members = clients::kube::items(&early.json()["members"]).to_vec();
        let known = members.iter().filter(|member| member["lastIndex"].is_u64());
        ensure!(known.count() == to_stop.len() + 1 && early.json()["mayLoseWrites"] == false, "{early}");
        refused(early, &["member-running"])?;
    }
    for name in to_stop {
        recover(&host(name)?, "--stop").await?.ok()?;
    }
    let recovered = recover(&kept, flags).await?.ok()?;
    assert_eq!(legacy.member_names(&kept).await?, [kept.name()]);
    Ok((kept, recovered))
}

/// Rejoins every legacy host but `kept`. Fails unless etcd then has its former size, and nothing is left over.
async fn rejoin_all(legacy: &Legacy, kept: &Machine) -> Result<()> {
    let planes =
        legacy.control_planes.iter().filter(|it| legacy.etcd.iter().all(|host| host.name() != it.name()));
    for host in legacy.etcd.iter().chain(planes).filter(|host| host.name() != kept.name()) {
        recover(host, "--rejoin").await?.ok()?;
        assert_eq!(recover(host, "--rejoin").await?.ok()?.json()["outcome"], "nothing-to-do");
    }
    assert_whole(legacy).await
}

async fn assert_whole(legacy: &Legacy) -> Result<()> {
    let members = legacy.members(&legacy.etcd[0]).await?;
    assert!(members.len() == legacy.etcd.len() && members.iter().all(|it| !it.is_learner), "{members:?}");
    let voters = try_join_all(legacy.etcd.iter().map(|host| legacy.etcd_at(host))).await?;
    assert!(hash::compare(&voters).await?.are_equal());
    for host in legacy.etcd.iter().chain(&legacy.control_planes) {
        let left = "ls -d /etc/kubernetes/manifests-* /var/lib/etcd/recovering /var/lib/etcd-handoff/re*.json \
                    /var/lib/etcd-handoff/recover-programs /etc/systemd/system/etcd.service.d 2>/dev/null || true";
        assert_eq!(host.sh(left).await?, "", "{}", host.name());
    }
    for host in &legacy.control_planes {
        crate::handoff::api_serves(legacy, host).await?;
    }
    Ok(())
}

/// Stops the client-go program, whose informer must end equal to the store. Gives how many of its writes are lost.
async fn informer_ends_equal(controller: Controller) -> Result<usize> {
    let felt = controller.stop().await?;
    ensure!(felt.writes > 0 && felt.stale_objects == 0, "{felt:#?}");
    Ok(felt.missed_events)
}

fn next_steps(ran: &Ran, phrases: &[&str]) {
    assert_says(&ran.json()["nextSteps"].to_string(), phrases);
}
