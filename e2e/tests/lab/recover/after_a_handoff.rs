//! The states of a handoff in which one failure stops etcd.

use std::time::Duration;

use lab::cluster::FirstMachine;
use lab::delay::Delay;
use lab::writer::Writer;

use super::*;
use crate::handoff::{await_phase, phase, start_guardian};
use crate::several::split::split;
use crate::several::stage::Stage;

/// The handoff is gone, and the cluster is as it was found but for its members' IDs.
async fn assert_aborted(stage: &mut Stage) -> Result<()> {
    stage.serves().await?;
    assert!(phase(stage.old()).await?.is_null());
    let found = std::mem::take(&mut stage.found);
    stage.found = found.with_members_of(&stage.legacy).await?;
    stage.found.verify(&stage.legacy).await
}

async fn hold_at_one_plus_one(
    layout: Layout,
    etcd: &'static str,
) -> Result<(Stage, Controller, FirstMachine)> {
    let stage = Stage::around(start(layout, etcd).await?).await?;
    let (controller, new) = (Controller::start(&stage.legacy).await?, stage.boot().await?);
    new.prekubeadm(&[]).await?.ok()?;
    new.kubeadm_init().await?.ok()?;
    new.postkubeadm(&["--hold"]).await?.ok()?;
    Ok((stage, controller, new))
}

/// The new machine is lost, and later comes back.
async fn one_plus_one(etcd: &'static str, layout: Layout) -> Result<()> {
    let (mut stage, controller, new) = hold_at_one_plus_one(layout, etcd).await?;
    new.destroy_silently().await?;
    until_leaderless(&stage.legacy, &stage.legacy.etcd[0]).await?;
    let (kept, recovered) = follow_status(&stage.legacy, stage.old()).await?;
    assert_eq!(recovered.json()["mayLoseWrites"], false);
    next_steps(&recovered, &["capi-1 must stay off"]);
    rejoin_all(&stage.legacy, &kept).await?;
    assert_aborted(&mut stage).await?;

    new.power_on().await?;
    wait::until_true("`status` to notice the machine", async || {
        Ok(stage.old().handoff(&["status"]).await?.ok()?.json()["returned"][0] == "capi-1")
    })
    .await?;
    refused(recover(&new, "--rejoin").await?, &["handed-off"])?;
    refused(recover(&new, &format!("--lost {}", kept.name())).await?, &["has-quorum"])?;
    start_guardian(&new).await?;
    wait::until_true("its guardian to stop it", async || {
        Ok(new.processes(&["etcd"])?.is_empty()
            && !new.exists("/etc/kubernetes/manifests/kube-apiserver.yaml"))
    })
    .await?;
    assert_eq!(stage.legacy.member_names(&kept).await?, [kept.name()]);
    assert_eq!(informer_ends_equal(controller).await?, 0);
    stage.end().await.map(drop)
}

#[tokio::test]
async fn one_legacy_member_outlives_the_new_machine() -> Result<()> {
    one_plus_one(tools::ETCD, Layout::Stacked(1)).await
}

on_each_etcd!(one_plus_one_stacked: one_plus_one(Layout::Stacked(1)));
on_each_etcd!(one_plus_one_external: one_plus_one(Layout::External(1)));

#[tokio::test]
#[ignore = "slow: e2e/run scenarios recover::"]
async fn the_new_machine_outlives_the_one_legacy_member_and_finishes() -> Result<()> {
    let (stage, controller, new) = hold_at_one_plus_one(Layout::Stacked(1), tools::ETCD).await?;
    stage.old().destroy_silently().await?;
    stage.legacy.balancer.give_up_on(stage.old()).await?;
    until_leaderless(&stage.legacy, &new).await?;
    next_steps(&follow_status(&stage.legacy, &new).await?.1, &["etcd-handoff finish"]);
    new.handoff(&["finish"]).await?.ok()?;
    await_phase(&new, "complete").await?;
    assert_eq!(informer_ends_equal(controller).await?, 0);
    stage.end().await.map(drop)
}

/// The links are slow, so the legacy members' logs hold acknowledged writes past their commit index.
async fn lasting_split(etcd: &'static str, layout: Layout, new_side_leads: bool) -> Result<()> {
    let mut stage = Stage::around(start(layout, etcd).await?).await?;
    let (legacy, controller) = (&stage.legacy, Controller::start(&stage.legacy).await?);
    let (mut writers, mut delays) = (Vec::new(), Vec::new());
    let new = split(&stage, async |new| {
        for (host, milliseconds) in legacy.etcd.iter().zip([60, 20, 40]) {
            delays.push(Delay::insert(host, Duration::from_millis(milliseconds)).await?);
        }
        let leader: &Machine = if new_side_leads { &new[0] } else { &legacy.etcd[2] };
        let id = legacy.etcd_at(leader).await?.status().await?.member;
        wait::until("leadership to move", async || {
            Ok(legacy.etcd_at(&legacy.leader(leader).await?).await?.move_leader(id).await?)
        })
        .await?;
        for _ in 0..8 {
            writers.push(Writer::to_etcd(
                vec![lab::cluster::etcd_endpoint(leader)],
                legacy.etcd_credentials()?,
            )?);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        ensure!(legacy.leader(leader).await?.name() == leader.name(), "leadership has moved back");
        Ok(())
    })
    .await?;
    delays.iter().for_each(Delay::end);
    let stopping = writers.into_iter().map(|writer| std::thread::spawn(|| writer.stop())).collect::<Vec<_>>();
    for machine in &new {
        machine.destroy_silently().await?;
        legacy.balancer.give_up_on(machine).await?;
    }

    let (kept, recovered) = follow_status(legacy, &legacy.etcd[0]).await?;
    next_steps(&recovered, &["capi-1, capi-2, capi-3 must stay off", "If 4 of"]);
    // With external etcd, the armed control plane comes back by itself.
    stage.serves().await?;
    for writes in stopping {
        assert_eq!(writes.join().unwrap()?.lost_in(&legacy.etcd_at(&kept).await?).await?, [""; 0]);
    }
    rejoin_all(legacy, &kept).await?;
    assert_aborted(&mut stage).await?;
    assert_eq!(informer_ends_equal(controller).await?, 0);
    stage.end().await.map(drop)
}

on_each_etcd!(split_stacked_new_side_leads: lasting_split(Layout::Stacked(3), true));
on_each_etcd!(split_external_legacy_side_leads: lasting_split(Layout::External(3), false));

async fn lose_the_only_machine(
    etcd: &'static str,
    layout: Layout,
    recovery: impl AsyncFnOnce(&Stage) -> Result<Machine>,
) -> Result<()> {
    let (mut stage, controller, new) = hold_at_one_plus_one(layout, etcd).await?;
    let before = stage.legacy.api_writer()?;
    tokio::time::sleep(Duration::from_millis(300)).await;
    let before = before.stop()?;
    new.handoff(&["finish"]).await?.ok()?;
    let last_revision = stage.legacy.etcd_at(&new).await?.current_revision().await?;
    for plane in &stage.legacy.control_planes {
        wait::until_true("the node to retire", async || {
            Ok(plane.sh("ls /etc/kubernetes/manifests").await?.is_empty())
        })
        .await?;
    }
    let early = recover(&stage.legacy.etcd[0], "--lost capi-1 --confirm-powered-off").await?;
    refused(early, &["has-quorum"])?;
    new.destroy_silently().await?;

    let kept = recovery(&stage).await?;
    rejoin_all(&stage.legacy, &kept).await?;
    assert_aborted(&mut stage).await?;
    assert!(stage.legacy.etcd_at(&kept).await?.current_revision().await? > last_revision);
    assert_eq!(before.lost_at(&stage.legacy.api()?).await?, [""; 0]);
    assert!(informer_ends_equal(controller).await? > 0, "the informer had nothing to forget");
    stage.end_with_losses().await.map(drop)
}

async fn from_the_last_removed_member(stage: &Stage) -> Result<Machine> {
    let mut by_index = Vec::new();
    for host in &stage.legacy.etcd {
        // A bare machine has no image from which to take etcd.
        host.sh(&format!("ln -s {} /usr/local/bin", tools::etcd(stage.legacy.settings.etcd)?.display()))
            .await?;
        assert_says(&host.handoff(&["status"]).await?.exited(1)?.stderr, &["recover --dry-run"]);
        let asked = recover(host, "--dry-run").await?.exited(3)?;
        by_index.push((asked.json()["members"][0]["lastIndex"].as_u64().context(asked.to_string())?, host));
    }
    let (_, kept) = by_index.into_iter().max_by_key(|(index, _)| *index).context("no host")?;
    refused(recover(kept, "--lost capi-1").await?, &["not-confirmed"])?;
    let recovered = recover(kept, "--lost capi-1 --confirm-powered-off").await?.ok()?;
    assert_eq!(recovered.json()["mayLoseWrites"], true);
    Ok(kept.clone())
}

async fn from_a_snapshot(stage: &Stage) -> Result<Machine> {
    let (old, kept) = (stage.old(), &stage.legacy.etcd[0]);
    let snapshot = old.sh("ls -t /var/lib/etcd-handoff/snapshot-*.db | head -n 1").await?;
    std::fs::copy(old.path(snapshot.trim())?, kept.path("/var/lib/snapshot.db")?)?;
    let flags = "--from-snapshot /var/lib/snapshot.db --lost capi-1 etcd-2 etcd-3 --confirm-powered-off";
    for other in &stage.legacy.etcd[1..] {
        recover(other, "--stop").await?.ok()?;
    }
    next_steps(&recover(kept, flags).await?.ok()?, &["on each legacy control plane"]);
    Ok(kept.clone())
}

on_each_etcd!(last_removal_stacked: lose_the_only_machine(Layout::Stacked(3), from_the_last_removed_member));
on_each_etcd!(last_removal_external: lose_the_only_machine(Layout::External(3), from_a_snapshot));
