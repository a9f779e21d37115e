//! An abort undoes what kubeadm wrote, and leaves the operator's edits.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::scenario::{Bootstrap, arm_retirement};

use super::*;

const KUBECTL: &str = "kubectl --kubeconfig /etc/kubernetes/admin.conf -n kube-system";

async fn show(machine: &Machine, object: &str) -> Result<String> {
    machine.sh(&format!("{KUBECTL} get {object} -o yaml")).await
}

async fn edit(machine: &Machine, config_map: &str, from: &str, to: &str) -> Result<()> {
    let before = show(machine, &format!("configmap {config_map}")).await?;
    assert_says(&before, &[from]);
    machine.write("/run/edited.yaml", before.replace(from, to))?;
    machine.sh(&format!("{KUBECTL} replace -f /run/edited.yaml")).await.map(drop)
}

#[tokio::test]
async fn edits_during_a_hold_outlast_a_later_machines_kubeadm_and_the_abort() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let old = &legacy.control_planes[0];
    let api_server_flags = flags([("event-ttl", "2h"), ("request-timeout", "70s")]);
    let settings = Settings { api_server_flags, ..Settings::default() };
    let join = async |name| {
        let machine = legacy.first_machine_with(name, settings.clone()).await?;
        Bootstrap::run(&machine, &["--members", "3"], &["--hold"]).await.map(|_| machine)
    };
    arm_retirement(&legacy).await?;
    let _first = join("capi-1").await?;
    edit(old, "kubeadm-config", "clusterName: ", "clusterName: edited-").await?;
    edit(
        old,
        "kubelet-config",
        "    kind: KubeletConfiguration",
        "    kind: KubeletConfiguration\n    maxPods: 77",
    )
    .await?;
    old.sh(&format!("{KUBECTL} create clusterrole kubeadm:ours --verb get --resource pods")).await?;
    let _second = join("capi-2").await?;
    edit(old, "kubeadm-config", "value: 2h", "value: 3h").await?;

    let said = old.sh("etcd-handoff abort").await?;
    println!("{said}");
    assert_says(&said, &["event-ttl", "3h", "Your edits to", "kube-system/kubelet-config"]);
    assert!(!said.contains("as it was found"), "{said}");
    let kubeadm_config = show(old, "configmap kubeadm-config").await?;
    assert_says(&kubeadm_config, &["clusterName: edited-"]);
    assert!(!kubeadm_config.contains("event-ttl") && !kubeadm_config.contains("70s"), "{kubeadm_config}");
    assert_says(&show(old, "configmap kubelet-config").await?, &["maxPods: 77"]);
    show(old, "clusterrole kubeadm:ours").await.map(drop)
}
