//! What the new machines need from the cluster, and the harm that the operator must say is handled.

use anyhow::Result;
use lab::cluster::{FirstMachine, Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use lab::wait;
use serde_json::json;

use super::*;
use crate::handoff::{assert_says, refused};

struct Cluster {
    legacy: Legacy,
    first: FirstMachine,
    template: String,
}

impl Cluster {
    fn node(&self) -> &Machine {
        &self.legacy.control_planes[0]
    }

    /// Plain `check`, the plan and the hook, once the API server has noticed what the test has changed.
    async fn assert_refused(&self, name: &str, phrases: &[&str]) -> Result<()> {
        let plain =
            wait::until(name, async || refused(self.node().handoff(&["check"]).await?, &[name])).await?;
        assert_says(&plain, phrases);
        let (plan, hook) =
            (check(self.node(), &self.template), self.first.prekubeadm(&["--members=3", "--dry-run"]));
        let (plan, hook) = tokio::try_join!(plan, hook)?;
        for ran in [plan, hook] {
            assert_says(&refused(ran, &[name])?, phrases);
        }
        Ok(())
    }

    async fn passes(&self) -> Result<Ran> {
        wait::until("the plan to pass", async || check(self.node(), &self.template).await?.ok()).await
    }
}

async fn start(settings: Settings) -> Result<Cluster> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let template = generate(&legacy.control_planes[0], "", &[]).await?.ok()?.stdout;
    Ok(Cluster { first: legacy.first_machine().await?, legacy, template })
}

#[tokio::test]
async fn the_cluster_must_have_room_for_the_new_nodes_and_admit_them() -> Result<()> {
    let cluster_patch = json!({"networking": {"podSubnet": "10.244.0.0/22"}});
    let cluster = start(Settings { cluster_patch, ..Settings::default() }).await?;
    let node = cluster.node();
    assert_eq!(result_of(&cluster.passes().await?, "node-admission"), "passed");

    apply(node, json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gone"}})).await?;
    cluster.assert_refused("pod-cidr", &["10.244.0.0/22 has 2 free ranges of /24, and 3 new Nodes"]).await?;
    kubectl(node, "delete node gone").await?;

    // It has room for any one of the pods.
    kubectl(node, "create quota few --hard=pods=12").await?;
    cluster
        .assert_refused("node-admission", &["ResourceQuota kube-system/few", "pods of 3 new machines need"])
        .await?;
    kubectl(node, "delete quota few; kubectl -n kube-system create quota limited --hard=limits.memory=1Ti")
        .await?;
    cluster.assert_refused("node-admission", &["the mirror pod etcd", "must specify limits.memory"]).await?;
    kubectl(node, "delete quota limited; kubectl label namespace kube-system pod-security.kubernetes.io/enforce=baseline").await?;
    cluster.assert_refused("node-admission", &["violates PodSecurity"]).await?;
    kubectl(node, "label namespace kube-system pod-security.kubernetes.io/enforce-").await?;

    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["nodes"]});
    let validation = json!({"expression": "!request.userInfo.username.startsWith('system:node:')", "message": "no new Nodes"});
    for (kind, spec) in [
        (
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
        ),
        ("ValidatingAdmissionPolicyBinding", json!({"policyName": "closed", "validationActions": ["Deny"]})),
    ] {
        let api_version = "admissionregistration.k8s.io/v1";
        apply(
            node,
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "closed"}, "spec": spec}),
        )
        .await?;
    }
    cluster.assert_refused("node-admission", &["would reject the Node", "no new Nodes"]).await?;
    kubectl(node, "delete validatingadmissionpolicybinding closed").await?;
    cluster.passes().await?;
    assert_eq!(kubectl(node, "get nodes -o name").await?, "node/legacy-1\n");

    the_machine_must_satisfy_the_kubelet(&cluster).await
}

async fn the_machine_must_satisfy_the_kubelet(cluster: &Cluster) -> Result<()> {
    let demanding =
        r"s,^    maxPods.*,&\n    reservedSystemCPUs: 4094-4095\n    kubeReserved: {memory: 9Pi},";
    edit_config_map(cluster.node(), "kubelet-config", demanding).await?;
    let phrases = ["reservedSystemCPUs needs a CPU number 4095", "needs more than 9.00 PiB of memory"];
    assert_says(&cluster.passes().await?.stderr, &phrases);
    assert_says(&refused(cluster.first.prekubeadm(&[]).await?, &["kubelet-settings"])?, &phrases);

    // The lab may not set the host's sysctls, so the machine gets its own view of them, and of containerd.
    edit_config_map(
        cluster.node(),
        "kubelet-config",
        "/kubeReserved/d; s/reservedSystemCPUs.*/protectKernelDefaults: true/",
    )
    .await?;
    let containerd = r"#!/bin/sh
        [ $# = 2 ] && sleep 600
        [ $2 = /own.toml ] && printf 'version = 2\n  SystemdCgroup = false\n'";
    cluster.first.write_with_mode("/usr/local/bin/containerd", containerd, 0o755)?;
    cluster.first.sh("containerd --config /own.toml >/dev/null 2>&1 &").await?;
    cluster.first.sh("echo 0 >/run/panic; mount --bind /run/panic /proc/sys/kernel/panic").await?;
    let said = refused(cluster.first.prekubeadm(&[]).await?, &["kubelet-settings"])?;
    assert_says(
        &said,
        &["kernel.panic=10", "kernel.panic=0", "SystemdCgroup = true, and this machine has false"],
    );
    assert_eq!(cluster.legacy.member_names(cluster.node()).await?, ["legacy-1"]);
    Ok(())
}

#[tokio::test]
async fn known_harm_is_refused_until_the_operator_waives_it() -> Result<()> {
    let cluster = start(Settings::default()).await?;
    let node = cluster.node();

    let mut etcd = cluster.legacy.etcd_at(node).await?.client();
    for key in ["/calico/ipam/a", "/calico/ipam/b", "cilium/state", "/zoo/keeper"] {
        etcd.put(key, "", None).await?;
    }
    cluster.assert_refused("other-clients", &["calico-config", "cilium-config", "/zoo/"]).await?;
    let only_here =
        node.handoff(&["check", "--template", TEMPLATE, "--skip-check=other-clients"]).await?.ok()?;
    assert_says(&only_here.stderr, &["prekubeadm lacks --skip-check other-clients"]);
    let waived = generate(node, "", &["--skip-check=other-clients,missing-file"]).await?.ok()?.stdout;
    assert_says(&waived, &["prekubeadm --members 3 --skip-check other-clients 'https"]);
    let plan = check(node, &waived).await?.ok()?;
    assert_eq!(plan.stderr.matches("etcd also holds keys").count(), 3, "{plan}");
    assert_says(&plan.json()["tasks"].to_string(), &["calico-config", "cilium-config", "/zoo/"]);
    for key in ["/calico/ipam/a", "/calico/ipam/b", "cilium/state"] {
        etcd.delete(key, None).await?;
    }

    edit_config_map(node, "kubelet-config", r"s,^    maxPods.*,&\n    serverTLSBootstrap: true,").await?;
    cluster.assert_refused("kubelet-certificates", &["nothing approves"]).await?;
    let role = "--clusterrole system:certificates.k8s.io:kubelet-serving-approver";
    kubectl(node, &format!("create clusterrolebinding approver {role} --serviceaccount tools:approver"))
        .await?;
    assert_says(&cluster.passes().await?.stderr, &["the approver tools/approver"]);

    kubectl(node, "delete clusterrolebinding kubeadm:node-autoapprove-bootstrap").await?;
    assert_says(
        &cluster.passes().await?.stderr,
        &["bring back clusterrolebindings/kubeadm:node-autoapprove-bootstrap"],
    );

    let manifest = "/etc/kubernetes/manifests/kube-scheduler.yaml";
    node.freeze_kubelet()?;
    node.sh(&format!("cp {manifest} {manifest}.bak")).await?;
    // The same key, so that the cluster still trusts it.
    node.sh("cd /etc/kubernetes/pki; openssl x509 -in ca.crt -signkey ca.key -days 30 -out soon.crt; mv soon.crt ca.crt").await?;
    let plain = node.handoff(&["check"]).await?.ok()?;
    assert_says(&plain.stderr, &["kube-scheduler.yaml.bak", "/etc/kubernetes/pki/ca.crt expires at"]);

    let foreign = Pair::authority("corporate")?.issue("front-proxy-client", None, &[])?;
    node.write("/etc/kubernetes/pki/front-proxy-client.crt", foreign.certificate)?;
    edit_config_map(node, "kubeadm-config", r"s/^\(    certificateValidityPeriod:\).*/\1 87600h0m0s/")
        .await?;
    let changes = [
        "front-proxy-client.crt changes from another CA",
        "certificateValidityPeriod changes from 87600h to 8760h",
    ];
    assert_says(&cluster.passes().await?.stderr, &changes);

    kubectl(node, "delete clusterrolebinding kubeadm:cluster-admins").await?;
    cluster.assert_refused("access-rules", &["every earlier admin.conf"]).await
}

#[tokio::test]
async fn a_name_that_etcd_demands_of_its_peers_is_carried_or_refused() -> Result<()> {
    let settings =
        Settings { etcd_flags: flags([("peer-cert-allowed-cn", "legacy-1")]), ..Settings::default() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let node = &legacy.control_planes[0];
    let named = ["--peer-cert-allowed-cn legacy-1", "take that flag off"];
    wait::until("etcd's mirror pod", async || refused(node.handoff(&["check"]).await?, &["etcd-ca"])).await?;
    assert_says(&generate(node, "", &[]).await?.exited(3)?.stderr, &named);

    node.sh("sed -i 's/allowed-cn=legacy-1/allowed-hostname=localhost/' /etc/kubernetes/manifests/etcd.yaml")
        .await?;
    wait::until("etcd's new flag", async || node.handoff(&["check"]).await?.ok()).await?;
    let template = generate(node, "", &[]).await?.ok()?.stdout;
    assert_eq!(
        config_spec(&template)["clusterConfiguration"]["etcd"]["local"]["peerCertSANs"],
        json!(["localhost"])
    );
    let without = template.replace("peerCertSANs", "serverCertSANs");
    assert_says(
        &refused(check(node, &without).await?, &["etcd-ca"])?,
        &["add it to etcd.local.peerCertSANs"],
    );
    Ok(())
}
