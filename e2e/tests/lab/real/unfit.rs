//! Clusters that look adoptable in etcd, and are not.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::{Bootstrap, arm_retirement};
use lab::wait;

use super::*;
use crate::handoff::{assert_says, refused};

#[tokio::test]
async fn a_crash_looping_api_server_is_named_and_refused() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (node, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    let healthy = node.handoff(&["check"]).await?.ok()?;
    node.sh("sed -i 's/^    - kube-apiserver$/&\\n    - --no-such-flag/' /etc/kubernetes/manifests/kube-apiserver.yaml").await?;
    wait::until_true("the API server to crash", async || {
        Ok(node.read("/var/log/kube-apiserver.log")?.contains("unknown flag: --no-such-flag"))
    })
    .await?;

    let named = format!("the API server on legacy-1 ({}:6443) refuses connections", node.address());
    let (plan, hook, status) =
        tokio::try_join!(node.handoff(&["check"]), first.prekubeadm(&[]), node.handoff(&["status"]))?;
    for ran in [plan, hook] {
        assert_says(&refused(ran, &["legacy-api-server"])?, &[&named]);
    }
    assert_eq!(status.json()["topology"]["apiServers"][0]["ready"], false, "{status}");
    assert_says(
        &node.sh("etcd-handoff status").await?,
        &[&named, "no API server serves", "Next step: repair"],
    );
    assert_eq!(result_of(&healthy, "legacy-api-server"), "passed");
    assert_eq!(legacy.member_names(node).await?, ["legacy-1"]);
    Ok(())
}

/// As Cluster API's Machine controller annotates a Node.
async fn give_an_owner(machine: &Machine, kind: &str) -> Result<()> {
    let annotations =
        [("owner-kind", kind), ("owner-name", "old-control-plane"), ("cluster-namespace", "fleet")]
            .map(|(name, value)| format!("cluster.x-k8s.io/{name}={value}"));
    let annotate = format!("annotate --overwrite node {} {}", machine.name(), annotations.join(" "));
    wait::until("the Node", async || kubectl(machine, &annotate).await).await.map(drop)
}

#[tokio::test]
async fn a_control_plane_that_cluster_api_owns_is_refused() -> Result<()> {
    const OWNED: &[&str] = &["managed-control-plane"];
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (node, machines) = (&legacy.control_planes[0], legacy.new_machines(2).await?);
    give_an_owner(node, "KubeadmControlPlane").await?;
    for ran in [node.handoff(&["check"]).await?, machines[0].prekubeadm(&[]).await?] {
        assert_says(&refused(ran, OWNED)?, &["fleet/old-control-plane owns legacy-1", "clusterctl move"]);
    }
    node.handoff(&["check", "--skip-check", OWNED[0]]).await?.ok()?;

    give_an_owner(node, "MachineSet").await?;
    Bootstrap::run(&machines[0], &["--members=3"], &["--hold"]).await?;
    give_an_owner(&machines[0], "KubeadmControlPlane").await?;
    machines[1].prekubeadm(&["--members=3", "--dry-run"]).await?.ok().map(drop)
}

#[tokio::test]
async fn after_a_handoff_neither_side_is_taken_for_a_legacy_control_plane() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &[]).await?;
    wait::until_true("the legacy etcd to stop", async || Ok(old.processes(&["etcd"])?.is_empty())).await?;
    for command in [&["check"][..], &["generate", "template", "prod"]] {
        let said = refused(old.handoff(command).await?, &["not-a-control-plane"])?;
        assert_says(&said, &["has retired", "etcd-handoff status"]);
    }

    give_an_owner(&first, "KubeadmControlPlane").await?;
    let again = first.handoff(&["check", "--skip-check=handoff-complete"]).await?;
    assert_says(&refused(again, &["managed-control-plane"])?, &["owns capi-1"]);
    Ok(())
}
