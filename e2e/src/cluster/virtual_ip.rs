//! A stand-in for kube-vip: one address that the first machine with a kube-vip manifest holds.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::task::JoinHandle;

use crate::machine::Machine;
use crate::network::{self, BRIDGE, Lab};
use crate::process;

const MANIFEST: &str = "/etc/kubernetes/manifests/kube-vip.yaml";

pub struct VirtualIp {
    pub address: Ipv4Addr,
    task: JoinHandle<()>,
    holder: Arc<Mutex<Option<String>>>,
}

impl VirtualIp {
    /// Follows the manifests on all of the lab's machines, present and future.
    pub fn start(lab: &Lab) -> Self {
        let (address, holder) = (network::address(lab.next_host()), Arc::<Mutex<Option<String>>>::default());
        let (lab, shown) = (lab.clone(), holder.clone());
        let task = tokio::spawn(async move {
            let mut holder: Option<Machine> = None;
            loop {
                if !holder.as_ref().is_some_and(|machine| machine.exists(MANIFEST)) {
                    let next = lab.machines().into_iter().find(|machine| machine.exists(MANIFEST));
                    if let Err(error) = move_address(&lab, address, holder.as_ref(), next.as_ref()).await {
                        eprintln!("cannot move the virtual IP: {error:#}");
                    }
                    *shown.lock().unwrap_or_else(PoisonError::into_inner) =
                        next.as_ref().map(|it| it.name().into());
                    holder = next;
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        });
        Self { address, task, holder }
    }

    /// For [`super::Settings::files`]. The pod itself never runs.
    pub fn manifest(&self) -> (String, String) {
        let variables = json!([{"name": "address", "value": self.address}]);
        let container = json!({"name": "kube-vip", "image": "lab/kube-vip", "imagePullPolicy": "Never", "env": variables});
        let pod = json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": "kube-vip", "namespace": "kube-system"},
            "spec": {"hostNetwork": true, "containers": [container]},
        });
        (MANIFEST.into(), pod.to_string())
    }

    pub fn holder(&self) -> Option<String> {
        self.holder.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl Drop for VirtualIp {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn move_address(
    lab: &Lab,
    address: Ipv4Addr,
    from: Option<&Machine>,
    to: Option<&Machine>,
) -> Result<()> {
    if let Some(from) = from {
        from.sh(&format!("ip address delete {address}/32 dev eth0")).await?;
    }
    let Some(to) = to else { return Ok(()) };
    to.sh(&format!("ip address add {address}/32 dev eth0")).await?;
    // What kube-vip's gratuitous ARP achieves.
    let address = address.to_string();
    let mut forget = process::command("ip");
    forget.args(["neighbour", "flush", "to", &address, "dev", BRIDGE]);
    process::run(forget).await?.ok()?;
    for machine in lab.machines() {
        machine.run(&["ip", "neighbour", "flush", "to", &address]).await?.ok()?;
    }
    Ok(())
}
