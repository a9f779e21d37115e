//! What a handoff to one machine says and does follows from the members as they are, not as they were recorded.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::Bootstrap;

use super::*;

#[tokio::test]
async fn members_are_recognised_after_their_peer_urls_have_changed() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    let etcd = legacy.etcd_at(old).await?;
    let respell = async |member: &Member| {
        let urls = [member.peer_urls[0].replace(":2380", ":02380")];
        wait::until("etcd to take the URL", async || {
            Ok(etcd.client().member_update(member.id.0, &urls[..]).await?)
        })
        .await
    };
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    kill_guardian(&first).await?;
    respell(&promoted(&legacy, &first).await?).await?;
    crash_after(&first, "remove-member", &["abort"]).await?;

    respell(&legacy.members(old).await?[0]).await?;
    let said = first.sh("etcd-handoff abort").await?;
    assert!(said.contains("as it was found") && !said.contains("reset"), "{said}");
    assert_eq!(legacy.member_names(old).await?, ["legacy-1"]);
    Ok(())
}

#[tokio::test]
async fn a_new_member_with_a_full_disk_is_named_and_takes_nothing_over() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    first.sh("mkdir -p /var/lib/etcd; mount -t tmpfs -o size=380m small /var/lib/etcd").await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    // With a little left, so that etcd lives to be asked.
    fill(&first, "/var/lib/etcd").await?;
    first.sh("truncate -s -8M /var/lib/etcd/filler").await?;

    let is_named = async || Ok(old.sh("etcd-handoff status").await?.contains("has a full disk"));
    wait::until_true("status to name the disk", is_named).await?;
    assert_eq!(old.handoff(&["status"]).await?.json()["members"][0]["healthy"], false);
    assert_says(&refused(first.handoff(&["finish"]).await?, &["disk-space"])?, &["full on capi-1"]);
    assert_eq!(legacy.member_names(old).await?, ["capi-1", "legacy-1"]);
    Ok(())
}

#[tokio::test]
async fn postkubeadm_fails_where_kubeadm_init_had_no_prekubeadm() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let post = legacy.first_machine().await?.postkubeadm(&[]).await?;
    assert_says(&post.exited(1)?.stderr, &["no cluster was adopted"]);
    Ok(())
}
