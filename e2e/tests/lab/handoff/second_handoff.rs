//! A cluster that has been handed over before.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{Bootstrap, arm_retirement};

use super::*;

#[tokio::test]
async fn a_control_plane_at_a_legacy_address_keeps_its_etcd_until_a_second_handoff() -> Result<()> {
    const AGAIN: &[&str] = &["--skip-check", "handoff-complete"];
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &[]).await?;
    old.destroy().await?;
    first.sh("kubectl --kubeconfig /etc/kubernetes/admin.conf delete node legacy-1").await?;
    let successor =
        legacy.lab.machine_at("capi-2", legacy.settings.kubernetes, old.address().octets()[3]).await?;
    let successor = legacy.join_as_control_plane(successor, &first, &legacy.settings).await?;
    let writer = legacy.api_writer()?;

    // As the first release left such a node. Two members have no quorum without it.
    successor.sh("cd /etc/kubernetes; mkdir manifests-retired; touch manifests-retired/.etcd-moved; mv manifests/* manifests-retired").await?;
    wait::until_true("etcd to stop", async || Ok(successor.processes(&["etcd"])?.is_empty())).await?;
    successor.handoff(&["retire", "--undo"]).await?.ok()?;
    api_serves(&legacy, &successor).await?;

    for machine in [&successor, &first] {
        machine.handoff(&["retire", "--on-handoff"]).await?.ok()?;
    }
    let mut next = legacy.first_machine_with("next-1", legacy.settings.clone()).await?;
    next.endpoints = vec![first.address().to_string()];
    refused(next.prekubeadm(&[]).await?, &["handoff-complete"])?;
    Bootstrap::run(&next, AGAIN, &["--hold"]).await?;
    assert!(!successor.exists("/etc/kubernetes/manifests-retired"));

    first.handoff(&["abort"]).await?.ok()?;
    aborted(&next).await?;
    let status = successor.handoff(&["status"]).await?.ok()?.json();
    assert_eq!((&status["phase"], &status["newNode"]["name"]), (&"complete".into(), &"capi-1".into()));

    assert_says(&successor.sh("etcd-handoff abort --reopen").await?, &["Reopened"]);
    Bootstrap::run(&next, AGAIN, &[]).await?;
    assert_eq!(legacy.member_names(&next).await?, ["next-1"]);
    for machine in [&successor, &first] {
        wait::until("the node to retire", async || {
            machine.read("/etc/kubernetes/manifests-retired/etcd.yaml")
        })
        .await?;
    }
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    Ok(())
}
