//! An operator removes or replaces a legacy member during the handoff.

use anyhow::{Context, Result};
use clients::kube::Resource;
use lab::cluster::Layout;
use lab::wait;

use super::stage::{Stage, THREE, open_the_last_place, places, status};
use crate::handoff::{assert_says, refused};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn a_replaced_member_stops_the_handoff_until_it_is_taken_as_legacy() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(3)).await?;
    let (first, second, replaced) =
        (stage.join().await?, stage.join().await?, &stage.legacy.control_planes[2]);
    stage.write_off(replaced, &first).await?;
    let has_stopped = async || Ok(replaced.exists("/etc/kubernetes/manifests-retired/etcd.yaml"));
    wait::until_true("its agent to stop its control plane", has_stopped).await?;
    // What `kubeadm reset` does.
    replaced.reboot().await?;
    replaced.sh("rm -rf /var/lib/etcd/member /etc/kubernetes/*.conf /etc/kubernetes/pki/*").await?;
    replaced.reboot().await?;
    stage.legacy.api()?.delete(&Resource::new("v1", "nodes").named(replaced.name()), None).await?;
    stage.legacy.join_as_control_plane(replaced.clone(), stage.old(), &stage.legacy.settings).await?;

    let members = status(&first).await?.json()["members"].clone();
    let stranger = members.as_array().into_iter().flatten().find(|member| member["name"] == replaced.name());
    let stranger = stranger.context("it has not joined")?;
    assert_eq!(stranger["side"], "unknown");
    let take = ["--take-as-legacy", stranger["id"].as_str().context("it has no ID")?];
    assert_says(&refused(first.handoff(&["finish"]).await?, &["unknown-member"])?, &[&take.join(" ")]);

    replaced.handoff(&["retire", "--on-handoff"]).await?.ok()?;
    open_the_last_place(&second, &take).await?;
    let third = stage.init().await?;
    assert_says(&third.sh("etcd-handoff postkubeadm").await?, &["etcd runs on capi-1, capi-2, capi-3."]);
    stage.legacy_api_servers_have_stopped().await?;
    stage.end_handed_to([&first, &second, &third]).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn with_one_of_four_members_gone_the_last_place_waits_for_the_proofs() -> Result<()> {
    let stage = Stage::set(Layout::External(4)).await?;
    stage.old().handoff(&["retire", "--undo"]).await?.ok()?;
    let first = stage.init().await?;
    first.postkubeadm(&[]).await?.ok()?;
    stage.write_off(&stage.legacy.etcd[3], &first).await?;
    let second = stage.init().await?;
    assert_says(
        &second.postkubeadm(&[]).await?.ok()?.stderr,
        &["the next place stays closed", "retire --on-handoff"],
    );

    assert_eq!(places(&status(&first).await?), ["capi-1 verified", "capi-2 verified", "closed"]);
    refused(stage.boot().await?.prekubeadm(THREE).await?, &["no-open-place"])?;
    stage.end().await.map(drop)
}
