//! What the providers' templates would do to a running cluster: each is mended, or refused before anything boots.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use serde_json::json;

use super::*;
use crate::capi::operator::patched;
use crate::handoff::{assert_says, refused};

const VIRTUAL_IP: &str = include_str!("providers/virtual-ip.yaml");
const CLOUD: &str = include_str!("providers/cloud.yaml");
const BARE_METAL: &str = include_str!("providers/bare-metal.yaml");
const NEW_ADDRESS: &str = "10.77.0.200";
const MANIFEST: &str = "/etc/kubernetes/manifests/kube-vip.yaml";
/// Retired, so that the lab does not try to run it.
const LEGACY_MANIFEST: &str = "/etc/kubernetes/manifests-retired/kube-vip.yaml";

#[tokio::test]
async fn each_is_mended_or_refused_with_its_fix() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (node, endpoint) = (&legacy.control_planes[0], &legacy.balancer.machine.address().to_string());
    hetzners_balancer_takes_machines_only_after_the_gate(node).await?;
    openstack_must_let_a_virtual_ip_through(node).await?;
    proxmox_must_not_assign_a_legacy_address(node).await?;
    the_network_plugin_must_start_without_a_cloud_controller(node).await?;
    a_daemon_set_is_no_outside_balancer(node, endpoint).await?;
    services_keep_their_one_holder(node, endpoint).await?;
    a_new_keepalived_needs_its_own_router_id(node, endpoint).await?;
    a_new_address_gets_its_own_lease(node, endpoint).await
}

/// `settings` are `NAME=VALUE`, with spaces between them.
fn kube_vip(settings: &str) -> Value {
    let variables = settings.split(' ').filter_map(|it| it.split_once('='));
    let variables = Value::from_iter(variables.map(|(name, value)| json!({"name": name, "value": value})));
    let container =
        json!({"name": "kube-vip", "image": "registry.example/kube-vip:v0.6.4", "env": variables});
    json!({"kind": "Pod", "metadata": {"name": "kube-vip"}, "spec": {"containers": [container]}})
}

fn with_kube_vip(template: &str, settings: &str) -> Result<String> {
    let content = clients::yaml::to_string(&kube_vip(&format!("address={NEW_ADDRESS} {settings}")));
    let files = json!({"spec": {"kubeadmConfigSpec": {"files": [{"path": MANIFEST, "content": content}]}}});
    patched(template, "KubeadmControlPlane", &files)
}

fn variable_in(template: &str, name: &str) -> Result<Value> {
    let content = config_spec(template)["files"][0]["content"].as_str().unwrap_or_default().to_owned();
    let pod = clients::yaml::parse_mapping(content.as_bytes())?.value;
    let found = items(&pod["spec"]["containers"][0]["env"]).iter().find(|it| it["name"] == name);
    Ok(found.map(|it| it["value"].clone()).unwrap_or_default())
}

/// `template` as another provider's, whose kinds begin with `cluster` and `machine`.
fn of_provider(template: &str, [cluster, machine]: [&str; 2], spec: Value) -> Result<String> {
    let mut template = template.to_owned();
    for prefix in ["AWS", "VSphere", "Metal3"] {
        template = template.replace(&format!("{prefix}Cluster"), &format!("{cluster}Cluster"));
        template = template.replace(&format!("{prefix}Machine"), &format!("{machine}Machine"));
    }
    patched(&template, &format!("{cluster}Cluster"), &json!({"spec": spec}))
}

async fn is_refused(node: &Machine, template: &str, flags: &[&str], words: &[&str]) -> Result<()> {
    assert_says(&generate(node, template, flags).await?.exited(3)?.stderr, words);
    Ok(())
}

async fn apply(node: &Machine, object: Value) -> Result<()> {
    node.write("/run/object.json", object.to_string())?;
    kubectl(node, "apply -f /run/object.json").await.map(drop)
}

/// It selects no Node.
async fn apply_daemon_set(node: &Machine, name: &str, mut pod: Value) -> Result<()> {
    let labels = json!({"run": name});
    pod["nodeSelector"] = labels.clone();
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    apply(
        node,
        json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec}),
    )
    .await
}

async fn hetzners_balancer_takes_machines_only_after_the_gate(node: &Machine) -> Result<()> {
    let with = |machine, balancer: Value| {
        let spec =
            json!({"controlPlaneLoadBalancer": balancer, "controlPlaneEndpoint": {"host": "", "port": 443}});
        of_provider(CLOUD, ["Hetzner", machine], spec)
    };
    let usual = with("HCloud", json!({"region": "fsn1"}))?;
    is_refused(node, &usual, &[], &["endpoint-choice", "controlPlaneLoadBalancer"]).await?;
    let late = ["refused (endpoint)", "only the first new machine", "enabled to false"];
    is_refused(node, &with("HetznerBareMetal", json!({}))?, &["--endpoint=provider"], &late).await?;
    let by_hand = generate(node, &usual, &["--endpoint=provider", "--skip-check=endpoint"]).await?.ok()?;
    refused(check(node, &by_hand.stdout).await?, &["endpoint"])?;
    generate(node, &usual, &["--endpoint=provider", "--members=1"]).await?.ok()?;

    let big = json!({"spec": {"kubeadmConfigSpec": {"files": [{"path": "/etc/big", "content": "x".repeat(22_000)}]}}});
    let off = patched(&with("HCloud", json!({"enabled": false}))?, "KubeadmControlPlane", &big)?;
    let kept = generate(node, &off, &[]).await?.ok()?;
    let endpoint = |kind| object(&kept.stdout, kind)["spec"]["controlPlaneEndpoint"].clone();
    assert_eq!(
        (endpoint("HetznerCluster"), &endpoint("Cluster")["port"]),
        (endpoint("Cluster"), &json!(6443))
    );
    assert_says(&kept.stderr, &["Hetzner Cloud takes 32 kB"]);
    let in_vain = of_provider(
        BARE_METAL,
        ["Hetzner", "HCloud"],
        json!({"controlPlaneLoadBalancer": {"enabled": false}}),
    )?;
    assert_says(&generate(node, &in_vain, &[]).await?.ok()?.stderr, &["only on a call to its API"]);
    Ok(())
}

async fn openstack_must_let_a_virtual_ip_through(node: &Machine) -> Result<()> {
    let with = |rules: Value, ports: Value| {
        let groups = json!({"controlPlaneNodesSecurityGroupRules": rules});
        let spec = json!({"apiServer": {"enableFloatingIP": false}, "managedSecurityGroups": groups});
        let machines = json!({
            "apiVersion": "infrastructure.cluster.x-k8s.io/v1beta2", "kind": "OpenStackMachineTemplate",
            "metadata": {"name": "prod"}, "spec": {"template": {"spec": {"ports": ports}}},
        });
        anyhow::Ok(format!("{}---\n{machines}\n", of_provider(BARE_METAL, ["OpenStack"; 2], spec)?))
    };
    let words = ["refused (endpoint-holder)", "allowedAddressPairs", NEW_ADDRESS, "drop VRRP"];
    is_refused(node, &with(json!([]), json!([]))?, &[], &words).await?;
    let ports = json!([{"allowedAddressPairs": [{"ipAddress": NEW_ADDRESS}]}]);
    generate(node, &with(json!([{"protocol": "vrrp"}]), ports)?, &[]).await?.ok().map(drop)
}

async fn proxmox_must_not_assign_a_legacy_address(node: &Machine) -> Result<()> {
    let with = |range| of_provider(VIRTUAL_IP, ["Proxmox"; 2], json!({"ipv4Config": {"addresses": [range]}}));
    let words = ["refused (advertise-address)", &format!("{} of legacy-1", node.address())];
    is_refused(node, &with("10.77.0.2-10.77.0.50")?, &[], &words).await?;
    generate(node, &with("10.77.0.100-10.77.0.150")?, &[]).await?.ok().map(drop)
}

async fn the_network_plugin_must_start_without_a_cloud_controller(node: &Machine) -> Result<()> {
    let tolerating = |toleration: Value| {
        let container = json!({"name": "a", "image": "a", "volumeMounts": [{"name": "a", "mountPath": "/host/etc/cni/net.d"}]});
        let volumes = json!([{"name": "a", "hostPath": {"path": "/etc/cni/net.d"}}]);
        json!({"hostNetwork": true, "containers": [container], "volumes": volumes, "tolerations": [toleration]})
    };
    let only_control_planes = json!({"key": clients::kubeadm::CONTROL_PLANE_LABEL, "operator": "Exists"});
    apply_daemon_set(node, "plugin", tolerating(only_control_planes)).await?;
    is_refused(node, VIRTUAL_IP, &[], &["refused (new-api-server)", "kube-system/plugin", "uninitialized"])
        .await?;
    generate(node, BARE_METAL, &[]).await?.ok()?;
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "cloud-controller-manager"}});
    apply(node, lease).await?;
    generate(node, VIRTUAL_IP, &[]).await?.ok()?;
    kubectl(node, "delete lease cloud-controller-manager").await?;
    apply_daemon_set(node, "plugin", tolerating(json!({"operator": "Exists", "effect": "NoSchedule"})))
        .await?;
    generate(node, VIRTUAL_IP, &[]).await?.ok().map(drop)
}

async fn a_daemon_set_is_no_outside_balancer(node: &Machine, endpoint: &str) -> Result<()> {
    let template = generate(node, "", &[]).await?.ok()?.stdout;
    apply_daemon_set(node, "vip", kube_vip(&format!("address={endpoint} cp_enable=true"))["spec"].take())
        .await?;
    assert_says(&node.handoff(&["check"]).await?.json()["endpoint"].to_string(), &["kube-vip on the legacy"]);
    let plan = check(node, &template).await?;
    assert_says(&plan.json()["changes"].to_string(), &["kube-vip on the legacy control planes"]);
    assert_says(&refused(plan, &["endpoint-holder"])?, &["the DaemonSet kube-system/vip", MANIFEST]);
    apply_daemon_set(node, "vip", kube_vip(&format!("address={endpoint} svc_enable=true"))["spec"].take())
        .await?;
    generate(node, "", &[]).await?.ok()?;
    kubectl(node, "delete daemonset vip").await?;

    node.sh(&format!("ip address add {endpoint}/32 dev lo")).await?;
    let unknown = generate(node, "", &[]).await?.ok()?;
    assert_says(&unknown.stderr, &["this node has the endpoint's address"]);
    node.sh(&format!("ip address delete {endpoint}/32 dev lo")).await.map(drop)
}

async fn services_keep_their_one_holder(node: &Machine, endpoint: &str) -> Result<()> {
    let for_services = "svc_enable=true svc_election=true";
    let mended = generate(node, &with_kube_vip(VIRTUAL_IP, for_services)?, &[]).await?.ok()?;
    assert_eq!(variable_in(&mended.stdout, "svc_enable")?, "false");
    assert_says(&mended.stderr, &["turned off svc_enable"]);
    let by_hand = with_kube_vip(&mended.stdout, for_services)?;
    check(node, &by_hand).await?.ok()?;
    kubectl(node, "create service loadbalancer ingress --tcp=443").await?;
    let said = refused(check(node, &by_hand).await?, &["endpoint-holder"])?;
    assert_says(&said, &["kube-system/ingress", "MetalLB"]);

    node.write(LEGACY_MANIFEST, kube_vip(&format!("address={endpoint} svc_enable=true")).to_string())?;
    is_refused(node, CLOUD, &["--endpoint=provider"], &["the kube-vip that holds them stops"]).await?;
    let alike = generate(node, &with_kube_vip(VIRTUAL_IP, for_services)?, &[]).await?.ok()?.stdout;
    assert_eq!([variable_in(&alike, "svc_enable")?, variable_in(&alike, "svc_election")?], ["true", "false"]);
    kubectl(node, "delete service ingress").await?;
    node.sh(&format!("rm {LEGACY_MANIFEST}")).await.map(drop)
}

async fn a_new_keepalived_needs_its_own_router_id(node: &Machine, endpoint: &str) -> Result<()> {
    let config =
        format!("vrrp_instance a {{\n virtual_router_id 2\n virtual_ipaddress {{\n {endpoint}\n }}\n}}\n");
    node.write("/etc/keepalived/keepalived.conf", config)?;
    let pod = json!({"kind": "Pod", "metadata": {"name": "keepalived"}, "spec": {"containers": [{"name": "keepalived"}]}});
    node.write("/etc/kubernetes/manifests-retired/keepalived.yaml", pod.to_string())?;
    is_refused(node, BARE_METAL, &[], &["the router ID 2", "another virtual_router_id"]).await?;
    generate(node, &BARE_METAL.replace("router_id 2", "router_id 3"), &[]).await?.ok()?;
    node.sh("rm /etc/keepalived/keepalived.conf /etc/kubernetes/manifests-retired/keepalived.yaml")
        .await
        .map(drop)
}

async fn a_new_address_gets_its_own_lease(node: &Machine, endpoint: &str) -> Result<()> {
    node.write(LEGACY_MANIFEST, kube_vip(&format!("address={endpoint}")).to_string())?;
    // As vSphere's template, which names the default, and as Proxmox's and Nutanix's, which do not.
    for settings in ["vip_leasename=plndr-cp-lock", ""] {
        let provider = with_kube_vip(VIRTUAL_IP, settings)?;
        let mended = generate(node, &provider, &[]).await?.ok()?.stdout;
        assert_eq!(variable_in(&mended, "vip_leasename")?, "plndr-cp-lock-prod");
        let said = refused(check(node, &with_kube_vip(&mended, settings)?).await?, &["endpoint-holder"])?;
        assert_says(&said, &["only one of the two addresses would be up"]);
    }
    let too_old = with_kube_vip(VIRTUAL_IP, "")?.replace("v0.6.4", "v0.5.11");
    is_refused(node, &too_old, &[], &["kube-vip 0.6.1 or later"]).await?;

    apply(node, json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "worker"}})).await?;
    is_refused(node, VIRTUAL_IP, &[], &["1 legacy worker would lose the API", "--endpoint legacy"]).await?;
    let kept = generate(node, VIRTUAL_IP, &["--endpoint=legacy"]).await?.ok()?.stdout;
    assert!(kept.contains(endpoint) && !kept.contains("vip_leasename"), "{kept}");
    Ok(())
}
