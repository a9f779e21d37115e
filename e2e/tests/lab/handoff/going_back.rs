//! What an abort and a handoff leave of `kubeadm init`.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{AsFound, Bootstrap, arm_retirement};

use super::*;

#[tokio::test]
async fn an_abort_on_full_disks_undoes_kubeadms_token_and_roles_and_a_handoff_says_what_stays() -> Result<()>
{
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    old.sh(r#"export KUBECONFIG=/etc/kubernetes/admin.conf
        kubectl -n kube-public delete rolebinding kubeadm:bootstrap-signer-clusterinfo
        kubectl patch clusterrolebinding kubeadm:node-autoapprove-bootstrap -p '{"subjects": [{"kind": "Group", "name": "ours"}]}'
        kubectl patch clusterrole kubeadm:get-nodes -p '{"rules": []}'"#)
        .await?;
    let (found, tokens) = (AsFound::note(&legacy).await?, join_tokens(old).await?);
    first.sh("mkdir /var/lib/etcd-handoff; mount -t tmpfs -o size=1m small /var/lib/etcd-handoff").await?;
    let elsewhere = ["--snapshot-dir", "/var/lib/snapshots"];
    first.prekubeadm(&elsewhere).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    assert_eq!(join_tokens(old).await?.len(), tokens.len() + 1);
    let own_token = old.sh("kubeadm token create").await?;

    first.sh("mount -o remount,size=1m /run").await?;
    for directory in ["/run", "/var/lib/etcd-handoff"] {
        fill(&first, directory).await?;
    }
    let abort = first.sh("etcd-handoff abort").await?;
    assert_says(&abort, &["as it was found", "snapshots that were saved stay"]);
    aborted(&first).await?;
    old.sh(&format!("kubeadm token delete {own_token}")).await?;
    found.verify(&legacy).await?;

    first.sh("rm /run/filler /var/lib/etcd-handoff/filler").await?;
    arm_retirement(&legacy).await?;
    let warnings = Bootstrap::run(&first, &elsewhere, &[]).await?.post.json()["warnings"].to_string();
    assert_says(
        &warnings,
        &[
            "created rolebindings/kube-public/kubeadm:bootstrap-signer-clusterinfo",
            "reset clusterroles/kubeadm:get-nodes",
        ],
    );
    assert_eq!(join_tokens(&first).await?, tokens);
    Ok(())
}

#[tokio::test]
async fn prekubeadm_writes_no_record_while_admission_is_closed() -> Result<()> {
    const KEY: &str = "/etcd-handoff/admission-closed";
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let (first, etcd) = (legacy.first_machine().await?, legacy.etcd_at(&legacy.etcd[0]).await?);
    let close =
        async || Ok(etcd.client().put(KEY, r#"{"format": 1, "machine": "doomed"}"#, None).await.map(drop)?);
    let command = first.command(
        &[&["etcd-handoff", "prekubeadm", "-o", "json", &first.endpoints[0]], NO_KUBERNETES].concat(),
    )?;
    let reopen = async {
        wait::until_true("admission to close", async || Ok(etcd.get(KEY).await?.is_some())).await?;
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        assert!(etcd.get("/etcd-handoff/record").await?.is_none());
        anyhow::Ok(etcd.client().delete(KEY, None).await?)
    };
    let (ran, _) = tokio::try_join!(lab::repair::paused::at("save-snapshot", command, close), reopen)?;
    assert_says(&ran.ok()?.stderr, &["until the Machine doomed is gone"]);
    assert!(new_member(&legacy, &first).await?.is_some());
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
