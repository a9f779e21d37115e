//! Runs the commands of the manual's troubleshooting page, as they stand there.

use anyhow::{Context, Result};
use clients::kube::Resource;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, arm_retirement};
use serde_json::json;

use super::*;

async fn follow(heading: &str, machine: &Machine) -> Result<()> {
    follow_block(heading, 0, machine).await.map(drop)
}

/// One of a section's blocks of commands.
pub(crate) fn block(heading: &str, index: usize) -> Result<&'static str> {
    let (_, section) = include_str!("../../../../docs/troubleshooting.md")
        .split_once(&format!("\n## {heading}\n"))
        .context("no such section")?;
    let rest = section.split("```sh\n").nth(index + 1).context("no commands")?;
    Ok(rest.split_once("```").context("no end of the commands")?.0)
}

/// In a shell that goes on after a failure, as an operator's does.
pub(crate) async fn follow_block(heading: &str, index: usize, machine: &Machine) -> Result<String> {
    machine.sh(&format!("set +e\n{}", block(heading, index)?)).await
}

#[tokio::test]
async fn one_legacy_member_outlives_the_loss_of_the_first_machine() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, as_found, writer) =
        (&legacy.control_planes[0], AsFound::note(&legacy).await?, legacy.api_writer()?);
    let first = legacy.first_machine().await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    assert_says(
        &first.postkubeadm(&["--hold"]).await?.ok()?.stderr,
        &["both machines are needed for quorum"],
    );
    first.destroy().await?;
    assert_says(&old.handoff(&["status"]).await?.exited(1)?.stderr, &["no quorum", "troubleshooting page"]);

    follow("Keep the legacy member", old).await?;
    as_found.verify(&legacy).await?;
    let (writes, api) = (writer.stop()?, legacy.api()?);
    assert_eq!(wait::until("the API server", async || writes.lost_at(&api).await).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_legacy_nodes_snapshot_replaces_the_only_machine() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, as_found, writer) =
        (&legacy.control_planes[0], AsFound::note(&legacy).await?, legacy.api_writer()?);
    let first = legacy.first_machine().await?;
    arm_retirement(&legacy).await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    let before_the_snapshot = writer.stop()?;
    first.postkubeadm(&[]).await?.ok()?;
    let (api, config_maps) = (legacy.api()?, Resource::new("v1", "configmaps").within("default"));
    api.create(&config_maps, &json!({"metadata": {"name": "after"}})).await?;
    let last_revision = legacy.etcd_at(&first).await?.current_revision().await?;
    wait::until("the node to retire", async || old.read("/etc/kubernetes/manifests-retired/etcd.yaml"))
        .await?;
    first.destroy().await?;

    old.sh("mv /var/lib/etcd-handoff /var/lib/mislaid").await?;
    assert!(follow("Restore a snapshot", old).await.is_err());
    old.sh("mv /var/lib/mislaid /var/lib/etcd-handoff; mv /var/lib/etcd/member /var/lib/mislaid").await?;
    let without_data = old.handoff(&["retire", "--undo", "--skip-check", "member-removed"]).await?;
    assert_says(&without_data.exited(1)?.stderr, &["/var/lib/etcd holds no etcd data"]);
    old.sh("mv /var/lib/mislaid /var/lib/etcd/member").await?;

    follow("Restore a snapshot", old).await?;
    as_found.with_members_of(&legacy).await?.verify(&legacy).await?;
    assert_eq!(legacy.member_names(old).await?, ["legacy-1"]);
    assert_eq!(before_the_snapshot.lost_at(&api).await?, [""; 0]);
    assert_eq!(api.get(&config_maps.named("after")).await?, None);
    assert!(legacy.etcd_at(old).await?.current_revision().await? > last_revision);
    Ok(())
}

/// kubeadm's phases stand for an init that was cut off during the abort, and then reached the endpoint.
#[tokio::test]
async fn the_first_machine_undoes_what_kubeadm_wrote_after_an_abort_from_a_legacy_node() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let api_server_flags = lab::cluster::flags([("event-ttl", "2h")]);
    let settings = lab::cluster::Settings { api_server_flags, ..legacy.settings.clone() };
    let (first, found) =
        (legacy.first_machine_with("capi-1", settings).await?, AsFound::note(&legacy).await?);
    first.prekubeadm(&[]).await?.ok()?;
    kill_guardian(&first).await?;
    legacy.control_planes[0].handoff(&["abort"]).await?.ok()?;

    for phase in ["kubeconfig admin", "upload-config kubeadm"] {
        first.sh(&format!("kubeadm init phase {phase} --config {CONFIG}")).await?;
    }
    assert!(found.verify(&legacy).await.is_err(), "kubeadm changed nothing");
    first.reboot().await?;
    first.handoff(&["abort"]).await?.ok()?;
    assert!(!first.exists("/var/lib/etcd-handoff/record.json"));
    found.verify(&legacy).await
}
