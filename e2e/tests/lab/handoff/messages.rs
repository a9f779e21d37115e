//! What the operator is told on the way through a handoff to a new endpoint.

use anyhow::Result;
use lab::cluster::{Balancer, Layout, Legacy, Settings};
use lab::scenario::arm_retirement;
use serde_json::json;

use super::*;

#[tokio::test]
async fn warnings_come_while_there_is_a_way_back_and_dry_runs_name_what_would_go() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, balancer) = (
        &legacy.control_planes[0],
        Balancer::start(&legacy.lab, "new-balancer", legacy.settings.kubernetes).await?,
    );
    let settings = Settings {
        cluster_patch: json!({"controlPlaneEndpoint": balancer.endpoint()}),
        ..Settings::default()
    };
    let first = legacy.first_machine_with("capi-1", settings).await?;
    legacy.balancer.remove(&first).await?;
    balancer.add(&first).await?;

    assert_says(&first.prekubeadm(&[]).await?.ok()?.stderr, &["does not run on legacy-1"]);
    assert_eq!(old.handoff(&["status"]).await?.ok()?.json()["topology"]["layout"], "stacked");
    first.kubeadm_init().await?.ok()?;
    let abandoned = format!("the legacy endpoint {} does not lead to this node", legacy.endpoint);
    assert_says(
        &first.postkubeadm(&["--hold"]).await?.ok()?.stderr,
        &["does not run on legacy-1", &abandoned],
    );
    let leads = [
        format!("{} (legacy) leads to legacy-1\n", legacy.endpoint),
        format!("{} (new) leads to capi-1\n", balancer.endpoint()),
    ];
    assert_says(&old.sh("etcd-handoff status").await?, &[&leads[0], &leads[1]]);

    assert_says(&first.sh("etcd-handoff finish --dry-run").await?, &["would run on without etcd: legacy-1"]);
    arm_retirement(&legacy).await?;
    let writer = legacy.etcd_writer(&[])?;
    for (machine, command, goes) in
        [(&*first, "finish", "legacy-1"), (&first, "abort", "capi-1"), (old, "abort", "capi-1")]
    {
        let said = machine.sh(&format!("etcd-handoff {command} --dry-run")).await?;
        assert_says(
            &said,
            &[&format!("members that would go: {goes} ("), &format!("API servers that would stop: {goes}\n")],
        );
        assert!(!said.contains("wait for"), "{said}");
    }
    drop(writer);

    let finish = first.handoff(&["finish"]).await?.ok()?.stderr;
    assert_says(finish.split_once("enter the phase retiring").unwrap().0, &[&abandoned]);
    assert_says(&first.sh("etcd-handoff status").await?, &["Next step: none; the handoff is complete"]);
    wait::until("the node to retire", async || old.read("/etc/kubernetes/manifests-retired/etcd.yaml"))
        .await?;
    let log = old.read("/var/lib/etcd-handoff/retire.log")?;
    assert!(!log.contains("quorum") && !log.contains("cannot reach"), "{log}");
    Ok(())
}
