//! `generate template` with the habits of real providers.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings};
use lab::network::Lab;
use serde_json::json;

use super::*;
use crate::capi::operator::patched;
use crate::handoff::{assert_says, refused};

const VIRTUAL_IP: &str = include_str!("providers/virtual-ip.yaml");
const CLOUD: &str = include_str!("providers/cloud.yaml");
const BARE_METAL: &str = include_str!("providers/bare-metal.yaml");

#[tokio::test]
async fn the_running_cluster_wins_and_every_other_habit_is_named() -> Result<()> {
    let settings =
        Settings { cluster_patch: json!({"networking": {"podSubnet": null}}), ..Settings::default() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let node = &legacy.control_planes[0];
    in_a_cloud(node).await?;
    with_secrets_and_add_ons(node).await?;
    one_address_has_one_holder(&legacy).await?;
    super::class::is_copied_or_refused(node).await?;

    let cluster_patch = json!({"networking": {"podSubnet": "192.168.0.0/16"}});
    let settings = Settings { cluster_patch, ..Settings::default() };
    let first = legacy.first_machine_with("capi-1", settings).await?;
    assert_says(
        &refused(first.prekubeadm(&[]).await?, &["pod-cidr"])?,
        &["is none", "192.168.0.0/16", "cannot be undone"],
    );
    Ok(())
}

async fn in_a_cloud(node: &Machine) -> Result<()> {
    assert_says(
        &generate(node, CLOUD, &[]).await?.exited(3)?.stderr,
        &["endpoint-choice", "--endpoint legacy"],
    );
    assert_says(
        &generate(node, CLOUD, &["--endpoint=legacy"]).await?.ok()?.stderr,
        &["loadBalancerType to disabled"],
    );

    let merged = generate(node, CLOUD, &["--endpoint=provider"]).await?.ok()?;
    assert!(object(&merged.stdout, "Cluster")["spec"]["clusterNetwork"]["pods"].is_null());
    let spec = config_spec(&merged.stdout);
    let configuration = &spec["clusterConfiguration"];
    assert!(
        configuration["networking"].is_null() && configuration["apiServer"]["extraArgs"].is_null(),
        "{merged}"
    );
    assert_eq!(configuration["etcd"]["local"]["dataDir"], "/var/lib/disk/etcd");
    assert_eq!(
        spec["initConfiguration"]["nodeRegistration"]["kubeletExtraArgs"],
        json!({"cloud-provider": "external"})
    );
    assert_says(
        &merged.stderr,
        &[
            r#"["192.168.0.0/16"] gave way to this cluster's none"#,
            "https://issuer.example gave way to this cluster's https://kubernetes.default.svc.cluster.local",
            "Hostname gave way to this cluster's InternalIP,ExternalIP,Hostname",
            "kubelet --cloud-provider changes from none to external: with",
            "spec.network.vpc.id",
            "additionalControlPlaneIngressRules",
            "apiserver.prod.example is loopback",
        ],
    );
    let plan = check(node, &merged.stdout).await?.ok()?;
    let of_the_template = |warning: &&str| !warning.contains("one voter");
    for warning in items(&plan.json()["warnings"]).iter().filter_map(Value::as_str).filter(of_the_template) {
        assert_says(&merged.stderr, &[warning]);
    }

    let of_kind =
        |kind: &str, spec: Value| patched(&CLOUD.replace("AWSCluster", kind), kind, &json!({"spec": spec}));
    let rule = json!({"protocol": "tcp", "fromPort": 2379, "toPort": 2380});
    let prepared = of_kind(
        "AWSCluster",
        json!({"network": {"vpc": {"id": "a"}, "additionalControlPlaneIngressRules": [rule]}}),
    )?;
    let prepared = generate(node, &prepared, &["--endpoint=provider"]).await?.ok()?;
    assert_eq!(result_of(&check(node, &prepared.stdout).await?.ok()?, "provider-network"), "passed");
    let managed = json!({"apiServer": {"managedLoadBalancer": {"enabled": true}}, "managedSecurityGroups": {}, "managedSubnets": [{}]});
    for (provider, field) in [
        (of_kind("OpenStackCluster", managed)?, "controlPlaneNodesSecurityGroupRules"),
        (of_kind("AzureCluster", json!({}))?, "spec.networkSpec.vnet"),
    ] {
        assert_says(&generate(node, &provider, &[]).await?.exited(3)?.stderr, &["endpoint-choice"]);
        assert_says(&generate(node, &provider, &["--endpoint=provider"]).await?.ok()?.stderr, &[field]);
    }
    for (kind, spec) in [
        ("AWSCluster", json!({"controlPlaneLoadBalancer": {"loadBalancerType": "disabled"}})),
        ("OpenStackCluster", json!({"apiServer": {"enableFloatingIP": false}})),
    ] {
        let told = generate(node, &of_kind(kind, spec)?, &[]).await?.ok()?.stdout;
        let endpoint = |kind| object(&told, kind)["spec"]["controlPlaneEndpoint"].clone();
        assert!(endpoint(kind).is_object() && endpoint(kind) == endpoint("Cluster"), "{told}");
    }
    assert_says(
        &generate(node, &of_kind("OpenStackCluster", json!({}))?, &[]).await?.exited(3)?.stderr,
        &["floating IP"],
    );
    let overriding = json!({"spec": {"kubeadmConfigSpec": {"clusterConfiguration": {
        "networking": {"podSubnet": "172.16.0.0/16"}, "dns": {"imageTag": "v9"}, "featureGates": {"RootlessControlPlane": true},
    }}}});
    assert_says(
        &check(node, &patched(&merged.stdout, "KubeadmControlPlane", &overriding)?).await?.stderr,
        &[
            "podSubnet is 172.16.0.0/16",
            "dns.imageTag changes from none to v9",
            "RootlessControlPlane",
            "join later",
        ],
    );
    for (bytes, limit) in [(8_000, "16 kB"), (60_000, "64 kB")] {
        let files = json!({"spec": {"kubeadmConfigSpec": {"files": [{"path": "/etc/big", "content": "x".repeat(bytes)}]}}});
        let large = generate(node, &patched(CLOUD, "KubeadmControlPlane", &files)?, &["--endpoint=provider"])
            .await?
            .ok()?;
        assert_says(&large.stderr, &["bootstrap data", limit, "/etc/big"]);
    }
    Ok(())
}

async fn with_secrets_and_add_ons(node: &Machine) -> Result<()> {
    let merged = generate(node, VIRTUAL_IP, &[]).await?.ok()?;
    assert_says(
        &merged.stderr,
        &["Secret cloud-login", "--provider-secrets", "ClusterResourceSet storage", "csi-driver"],
    );
    assert!(
        ["for-others", "hunter2", "loopback"].iter().all(|word| !merged.stderr.contains(word)),
        "{merged}"
    );
    assert_says(&check(node, VIRTUAL_IP).await?.stderr, &["holds credentials (Secret cloud-login)"]);

    for _ in 0..2 {
        let apart = generate(node, VIRTUAL_IP, &["--provider-secrets=/run/apart.yaml"]).await?.ok()?;
        assert!(!apart.stdout.contains("hunter2") && !apart.stderr.contains("cloud-login"), "{apart}");
    }
    assert_says(&node.sh("stat -c %a /run/apart.yaml; cat /run/apart.yaml").await?, &["600", "hunter2"]);
    let over_the_input =
        generate(node, VIRTUAL_IP, &["--provider-secrets=/run/provider.yaml"]).await?.exited(1)?;
    assert_eq!((over_the_input.stdout.as_str(), node.read("/run/provider.yaml")?.as_str()), ("", VIRTUAL_IP));
    Ok(())
}

async fn one_address_has_one_holder(legacy: &Legacy) -> Result<()> {
    let (node, address) = (&legacy.control_planes[0], legacy.balancer.machine.address().to_string());
    let is_refused = async |provider: &str, flags: &[&str], because: &str| {
        assert_says(
            &generate(node, provider, flags).await?.exited(3)?.stderr,
            &["refused (endpoint-holder)", because],
        );
        anyhow::Ok(())
    };
    is_refused(VIRTUAL_IP, &["--endpoint=legacy"], "kube-vip with the address 10.77.0.200").await?;
    is_refused(&VIRTUAL_IP.replace("10.77.0.200", &address), &[], "holds that address now").await?;
    let on_another_port = format!("--endpoint={address}:8443");
    is_refused(&VIRTUAL_IP.replace("10.77.0.200", &address), &[&on_another_port], "holds that address now")
        .await?;
    generate(node, VIRTUAL_IP, &["--endpoint=legacy", "--skip-check=endpoint-holder"]).await?.ok()?;

    // Retired, so that the lab does not try to run it.
    let variables = [("address", address.as_str()), ("vip_nodename", "legacy-1")]
        .map(|(name, value)| json!({"name": name, "value": value}));
    let kube_vip = json!({"kind": "Pod", "metadata": {"name": "kube-vip"}, "spec": {"containers": [{"env": variables}]}}).to_string();
    node.write("/etc/kubernetes/manifests-retired/kube-vip.yaml", &kube_vip)?;
    is_refused(&BARE_METAL.replace("10.77.0.200", &address), &[], "two holders").await?;
    let merged = generate(node, VIRTUAL_IP, &["--endpoint=legacy"]).await?.ok()?.stdout;
    assert!(
        !merged.contains("10.77.0.200") && !merged.contains("legacy-1") && merged.contains("spec.nodeName"),
        "{merged}"
    );
    let plan = check(node, &merged).await?.ok()?.json();
    assert_says(
        &plan["changes"].to_string(),
        &["kube-vip on the legacy control planes", "kube-vip on the new"],
    );
    assert!(!plan["tasks"].to_string().contains("backend"), "{plan}");

    let with_files = |files: Value| {
        patched(&merged, "KubeadmControlPlane", &json!({"spec": {"kubeadmConfigSpec": {"files": files}}}))
    };
    let copied = json!([{"path": "/etc/kubernetes/manifests/kube-vip.yaml", "content": kube_vip}]);
    assert_says(
        &refused(check(node, &with_files(copied)?).await?, &["endpoint-holder"])?,
        &["vip_nodename legacy-1"],
    );
    assert_says(
        &refused(check(node, &with_files(Value::Null)?).await?, &["endpoint-holder"])?,
        &["has no holder"],
    );
    let behind_a_floating_ip = kube_vip.replace(&address, "10.77.0.201");
    node.write("/etc/kubernetes/manifests-retired/kube-vip.yaml", behind_a_floating_ip)?;
    assert_says(&generate(node, "", &[]).await?.ok()?.stdout, &["10.77.0.201"]);
    node.sh("rm -r /etc/kubernetes/manifests-retired").await.map(drop)
}
