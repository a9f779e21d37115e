use serde_json::{Value, json};

use super::*;
use crate::virtual_ip::{Holder, Program};

fn provider(kind: &str, cluster: Value, machine: Value) -> Provider {
    Provider {
        cloud: Cloud::of(kind).unwrap(),
        cluster: serde_json::from_value(cluster).unwrap(),
        machine: serde_json::from_value(machine).unwrap(),
        machine_kind: String::new(),
    }
}

#[test]
fn hetzners_balancer_is_on_unless_it_is_turned_off_and_takes_only_its_first_machine() {
    let with = |balancer: Value| {
        provider("HetznerCluster", json!({"controlPlaneLoadBalancer": balancer}), json!({}))
    };
    let (usual, off, named) =
        (with(json!({"region": "fsn1"})), with(json!({"enabled": false})), with(json!({"name": "api"})));
    assert!(usual.own_balancer().is_some() && off.own_balancer().is_none());
    let is_late = |it: &Provider| [Size::ONE, Size(3)].map(|size| it.late_backends(size).is_some());
    assert_eq!([&usual, &off, &named].map(is_late), [[false, true], [false, false], [true, true]]);
    assert_eq!(is_late(&provider("AWSCluster", json!({}), json!({}))), [false, false]);
}

#[test]
fn a_virtual_ip_on_openstack_needs_an_address_pair_and_keepalived_needs_vrrp() {
    let pair = |address: &str| json!({"ports": [{"allowedAddressPairs": [{"ipAddress": address}]}]});
    let groups = |list: &str, rule: Value| json!({"managedSecurityGroups": {list: [rule]}});
    let (own, all) = ("controlPlaneNodesSecurityGroupRules", "allNodesSecurityGroupRules");
    let tcp = groups(own, json!({"protocol": "tcp"}));
    use Program::*;
    for (program, cluster, machine, expected) in [
        (KubeVip, json!({}), json!({}), &["in vain"][..]),
        (KubeVip, json!({}), pair("10.0.0.99"), &["in vain"]),
        (KubeVip, tcp.clone(), pair("10.0.0.100"), &[]),
        (KubeVip, json!({}), pair("10.0.0.96/28"), &[]),
        (KubeVip, json!({}), pair("${VIP}"), &[]),
        (KubeVip, json!({}), json!({"ports": [{"enablePortSecurity": false}]}), &[]),
        (KubeVip, json!({"disablePortSecurity": true}), json!({}), &[]),
        (KubeVip, json!({}), Value::Null, &[]),
        (Keepalived, tcp.clone(), json!({}), &["in vain", "VRRP"]),
        (Keepalived, tcp.clone(), json!({"securityGroups": [{}]}), &["in vain"]),
        (
            Keepalived,
            groups(own, json!({"protocol": "112", "direction": "egress"})),
            pair("10.0.0.100"),
            &["VRRP"],
        ),
        (Keepalived, groups(all, json!({"protocol": "vrrp"})), pair("10.0.0.100"), &[]),
        (Keepalived, json!({}), pair("10.0.0.100"), &[]),
    ] {
        let (addresses, interface, election, identities) = Default::default();
        let holder = Holder { program, addresses, interface, election, identities };
        let found = provider("OpenStackCluster", cluster.clone(), machine.clone())
            .obstacles_to(&holder, &[[10, 0, 0, 100].into()]);
        assert_eq!(found.len(), expected.len(), "{program} {cluster} {machine}");
        assert!(found.iter().zip(expected).all(|(it, words)| it.observed.contains(words)));
    }
}

#[test]
fn a_pool_has_addresses_ranges_and_cidrs() {
    let pool =
        json!({"ipv4Config": {"addresses": ["10.0.0.5", "10.0.0.10-10.0.0.20", "10.0.1.0/30", "junk"]}});
    let proxmox = provider("ProxmoxCluster", pool, json!({}));
    let asked = ["10.0.0.5", "10.0.0.20", "10.0.1.2", "10.0.0.21", "fd00::5"];
    assert_eq!(asked.map(|it| proxmox.may_assign(it.parse().unwrap())), [true, true, true, false, false]);
}
