//! What an operator gets who gives no flag.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use serde_json::json;

use super::class::{CLASS, TOPOLOGY};
use super::*;
use crate::capi::operator::patched;
use crate::capi::templates::assert_never_pruned;
use crate::handoff::{assert_says, refused};

const PROVIDER: &str = include_str!("providers/virtual-ip.yaml");

#[tokio::test]
async fn the_fault_tolerance_is_kept_unless_the_operator_chooses_otherwise() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let node = &legacy.control_planes[0];
    let plan = node.handoff(&["check"]).await?.ok()?;
    assert_eq!(plan.json()["nodes"]["newMembers"], 3);
    assert!(!plan.stderr.contains("--members"), "{plan}");
    assert_eq!(
        node.handoff(&["status"]).await?.ok()?.json()["topology"]["afterHandoff"]["membersMayFail"],
        1
    );

    let with_replicas =
        |replicas: u8| patched(PROVIDER, "KubeadmControlPlane", &json!({"spec": {"replicas": replicas}}));
    for (provider, flags, replicas, members, after) in [
        (String::new(), &[][..], 3, 3, "postkubeadm --hold ||"),
        (with_replicas(5)?, &[], 5, 5, "postkubeadm --hold ||"),
        // As clusterctl writes it with no flag.
        (with_replicas(1)?, &["--hold"], 3, 3, "postkubeadm --hold ||"),
        (with_replicas(3)?, &["--members=1", "--no-hold"], 3, 1, "postkubeadm ||"),
    ] {
        let template = generate(node, &provider, flags).await?.ok()?;
        let spec = &object(&template.stdout, "KubeadmControlPlane")["spec"];
        assert_eq!(spec["replicas"], replicas, "{template}");
        assert_says(&spec.to_string(), &[&format!("prekubeadm --members {members} "), after]);
        assert_eq!(template.stderr.contains("leaves etcd with one member"), members == 1, "{template}");
    }
    let single = format!("{CLASS}---\n{}", TOPOLOGY.replace("replicas: 3", "replicas: 1"));
    let copy = generate(node, &single, &[]).await?.ok()?;
    assert_says(&copy.stdout, &["prekubeadm --members 3", "postkubeadm --hold", "replicas: 3"]);
    assert_says(&copy.stderr, &["raised from 1 to 3"]);

    let bare = generate(node, "", &[]).await?.ok()?.stdout.replace(" --members 3", "");
    assert_says(&refused(check(node, &bare).await?, &["member-count"])?, &["--members 3", "--members 1"]);
    check(node, &bare.replace("etcd-handoff prekubeadm", "etcd_migration.sh prekubeadm")).await?.ok()?;

    let first = legacy.first_machine().await?;
    let hook = async || first.handoff(&["prekubeadm", &first.endpoints[0]]).await;
    assert_says(&refused(hook().await?, &["member-count"])?, &["--members 3", "--members 1"]);
    assert_eq!(legacy.members(&legacy.etcd[0]).await?.len(), 3);
    first.sh("ln -s \"$(command -v etcd-handoff)\" /run/etcd_migration.sh").await?;
    first.sh(&format!("/run/etcd_migration.sh prekubeadm {}", first.endpoints[0])).await?;
    hook().await?.ok()?;
    assert_eq!(legacy.members(&legacy.etcd[0]).await?.len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_template_holds_no_secret_and_cannot_be_pruned() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let node = &legacy.control_planes[0];
    let manifests = "kind: Secret\nstringData: {password: hunter2}\n";
    let drivers = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "drivers"}, "data": {"a": manifests}});
    let provider = format!("{PROVIDER}---\n{drivers}\n");
    for flags in [&[][..], &["--output=json"]] {
        let template = generate(node, &provider, flags).await?.ok()?;
        assert!(!template.to_string().contains("hunter2"), "{template}");
        assert_says(&template.stderr, &["Secret cloud-login, ConfigMap drivers", "/run/provider.yaml"]);
    }
    for provider in [String::new(), provider, format!("{CLASS}---\n{TOPOLOGY}")] {
        assert_never_pruned(&generate(node, &provider, &[]).await?.ok()?.stdout)?;
    }
    Ok(())
}
