//! The troubleshooting page's steps for external etcd. The lab's etcd hosts run it as a static pod.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, arm_retirement};

use super::recovery::{block, follow_block};
use super::*;

const MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";
const FORCE: &str = "--force-new-cluster";

pub(crate) async fn stop_etcd(host: &Machine) -> Result<()> {
    host.withhold("etcd")?;
    // A removed member exits by itself.
    let _ = host.signal(&["etcd"], Signal::SIGTERM).await;
    wait::until_true("etcd to exit", async || Ok(host.processes(&["etcd"])?.is_empty())).await
}

/// Gives what `abort` said.
pub(crate) async fn keep_the_member(host: &Machine, control_plane: &Machine) -> Result<String> {
    let manifest = host.read(MANIFEST)?;
    stop_etcd(host).await?;
    host.write(MANIFEST, manifest.replace("    - etcd\n", &format!("    - etcd\n    - {FORCE}\n")))?;
    host.release("etcd")?;
    let said = follow_block("Keep the legacy member", 1, control_plane).await?;
    host.write(MANIFEST, manifest)?;
    wait::until_true("etcd to run as before", async || Ok(host.processes(&["etcd", FORCE])?.is_empty()))
        .await?;
    Ok(said)
}

/// The host's etcd must be stopped.
pub(crate) async fn rejoin(legacy: &Legacy, host: &Machine, member: &Machine) -> Result<()> {
    let add = format!("{}\n{}", variables(host), block("Rejoin an external etcd member", 0)?);
    let printed = wait::until("etcd to accept the member", async || member.sh(&add).await).await?;
    let peers =
        printed.lines().find_map(|line| line.strip_prefix("ETCD_INITIAL_CLUSTER=")).unwrap_or_default();
    host.sh(&format!(
        r#"mv /var/lib/etcd/member /var/lib/etcd.before-recovery
        sed -i -e '/--initial-cluster-state/d' \
          -e 's|^\( *\)- --initial-cluster=.*|\1- --initial-cluster={}\n\1- --initial-cluster-state=existing|' {MANIFEST}"#,
        peers.trim_matches('"')
    ))
    .await?;
    host.release("etcd")?;
    legacy.members(host).await.map(drop)
}

fn variables(host: &Machine) -> String {
    format!("name={} peer=https://{}:2380", host.name(), host.address())
}

#[tokio::test]
async fn one_member_outlives_the_loss_of_the_first_machine() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(1)).await?;
    let (as_found, writer) = (AsFound::note(&legacy).await?, legacy.api_writer()?);
    let first = legacy.first_machine().await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    first.postkubeadm(&["--hold"]).await?.ok()?;
    first.destroy().await?;

    keep_the_member(&legacy.etcd[0], &legacy.control_planes[0]).await?;
    as_found.verify(&legacy).await?;
    let (writes, api) = (writer.stop()?, legacy.api()?);
    assert_eq!(wait::until("the API server", async || writes.lost_at(&api).await).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_snapshot_replaces_the_only_machine_and_the_other_members_rejoin() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let (old, host) = (&legacy.control_planes[0], &legacy.etcd[0]);
    let (as_found, writer) = (AsFound::note(&legacy).await?, legacy.api_writer()?);
    let first = legacy.first_machine().await?;
    arm_retirement(&legacy).await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    let before_the_snapshot = writer.stop()?;
    first.postkubeadm(&[]).await?.ok()?;
    wait::until_true("the node to retire", async || {
        Ok(old.sh("ls /etc/kubernetes/manifests").await?.is_empty())
    })
    .await?;
    first.destroy().await?;

    for host in &legacy.etcd {
        stop_etcd(host).await?;
    }
    let snapshot = old.sh("ls -t /var/lib/etcd-handoff/snapshot-*.db | head -n 1").await?;
    std::fs::copy(old.path(snapshot.trim())?, host.path("/var/lib/snapshot.db")?)?;
    let restore = block("Restore a snapshot", 1)?;
    host.sh(&format!("{} snapshot=/var/lib/snapshot.db\n{restore}", variables(host))).await?;
    host.release("etcd")?;
    follow_block("Restore a snapshot", 2, old).await?;
    for other in &legacy.etcd[1..] {
        rejoin(&legacy, other, host).await?;
    }

    as_found.with_members_of(&legacy).await?.verify(&legacy).await?;
    assert_eq!(legacy.member_names(host).await?, ["etcd-1", "etcd-2", "etcd-3"]);
    assert_eq!(before_the_snapshot.lost_at(&legacy.api()?).await?, [""; 0]);
    old.handoff(&["check"]).await?.ok().map(drop)
}
