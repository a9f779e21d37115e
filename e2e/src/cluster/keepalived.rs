//! Stacked control planes that hold their own endpoint, with keepalived and haproxy, as in kubeadm's guide to
//! high availability. Both are static pods on bare machines, and host services on kind nodes.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use serde_json::json;

use super::config::Author;
use super::{Legacy, Settings};
use crate::kubelet::images;
use crate::machine::Machine;
use crate::network::{self, Lab};

pub const CONFIG: &str = "/etc/keepalived/keepalived.conf";
pub const HAPROXY_CONFIG: &str = "/etc/haproxy/haproxy.cfg";
const CHECK: &str = "/etc/keepalived/check_apiserver.sh";
const PORT: u16 = 8443;

/// Gives the cluster and its virtual IP. The lab's balancer runs too, but no client knows it.
pub async fn start(lab: &Lab, control_planes: usize) -> Result<(Legacy, Ipv4Addr)> {
    let address = network::address(lab.next_host());
    let cluster_patch = json!({"controlPlaneEndpoint": format!("{address}:{PORT}")});
    let mut legacy = Legacy::without_machines(lab, Settings { cluster_patch, ..Settings::default() }).await?;
    let mut machines = Vec::new();
    for number in 1..=control_planes {
        machines.push(lab.machine(&format!("legacy-{number}"), legacy.settings.kubernetes).await?);
    }

    for (index, machine) in machines.iter().enumerate() {
        machine.write_with_mode(CONFIG, keepalived_config(address, index == 0), 0o644)?;
        let check =
            format!("#!/bin/sh\nexec curl -sfk --max-time 2 -o /dev/null https://localhost:{PORT}/healthz\n");
        machine.write_with_mode(CHECK, check, 0o755)?;
        machine.write_with_mode(HAPROXY_CONFIG, haproxy_config(&machines), 0o644)?;
        start_both(machine).await?;
        let Legacy { settings, endpoint, .. } = &legacy;
        if index == 0 {
            let cluster = Author { settings, machine, endpoint }.cluster();
            legacy.init_with(machine.clone(), cluster).await?;
        } else {
            legacy.provision(machine, settings)?;
            legacy.join(machine, &machines[0], settings, true).await?;
        }
    }
    (legacy.etcd, legacy.control_planes) = (machines.clone(), machines);
    Ok((legacy, address))
}

/// The one running machine that has `address`. It is an error if none has it, or several.
pub async fn holder(lab: &Lab, address: Ipv4Addr) -> Result<String> {
    let mut holders = Vec::new();
    for machine in lab.machines().iter().filter(|machine| machine.exists("/")) {
        if !machine.sh(&format!("ip -brief address show to {address}")).await?.is_empty() {
            holders.push(machine.name().to_owned());
        }
    }
    let [only] = holders.as_slice() else { bail!("{address} is held by {holders:?}") };
    Ok(only.clone())
}

async fn start_both(machine: &Machine) -> Result<()> {
    if !machine.is_bare() {
        return machine.sh("systemctl enable --now haproxy keepalived").await.map(drop);
    }
    let mut keepalived = images::static_pod(
        "keepalived",
        images::KEEPALIVED,
        &[("config", CONFIG, "/usr/local/etc/keepalived/keepalived.conf"), ("check", CHECK, CHECK)],
    );
    keepalived["spec"]["containers"][0]["securityContext"] =
        json!({"capabilities": {"add": ["NET_ADMIN", "NET_BROADCAST", "NET_RAW"]}});
    let mut haproxy = images::static_pod(
        "haproxy",
        images::HAPROXY,
        &[("config", HAPROXY_CONFIG, "/usr/local/etc/haproxy/haproxy.cfg")],
    );
    haproxy["spec"]["containers"][0]["livenessProbe"] = json!({
        "failureThreshold": 8,
        "httpGet": {"host": "localhost", "port": PORT, "path": "/healthz", "scheme": "HTTPS"},
    });
    machine.write("/etc/kubernetes/manifests/keepalived.yaml", clients::yaml::to_string(&keepalived))?;
    machine.write("/etc/kubernetes/manifests/haproxy.yaml", clients::yaml::to_string(&haproxy))
}

fn keepalived_config(address: Ipv4Addr, is_master: bool) -> String {
    let (state, priority) = if is_master { ("MASTER", 101) } else { ("BACKUP", 100) };
    format!(
        "\
! The control-plane endpoint
global_defs {{
    router_id lab
}}
vrrp_script check_apiserver {{
    script \"{CHECK}\"
    interval 3
    weight -2
    fall 10
    rise 2
}}
vrrp_instance VI_1 {{
    state {state}
    interface eth0
    virtual_router_id 51
    priority {priority}
    authentication {{
        auth_type PASS
        auth_pass lab-4711
    }}
    virtual_ipaddress {{
        {address}
    }}
    track_script {{
        check_apiserver
    }}
}}
"
    )
}

fn haproxy_config(control_planes: &[Machine]) -> String {
    let server = |it: &Machine| format!("    server {} {}:6443 check verify none\n", it.name(), it.address());
    let servers: String = control_planes.iter().map(server).collect();
    format!(
        "\
global
    log stdout format raw local0
defaults
    log global
    option dontlognull
    option redispatch
    retries 1
    timeout connect 5s
    timeout client 35s
    timeout server 35s
    timeout check 10s
frontend apiserver
    bind *:{PORT}
    mode tcp
    default_backend apiservers
backend apiservers
    mode tcp
    balance roundrobin
    option httpchk
    http-check connect ssl
    http-check send meth GET uri /healthz
    http-check expect status 200
{servers}"
    )
}
