//! kubeadm can return before the kubelet has told the cluster about the machine.

use anyhow::{Context, Result, ensure};
use clients::kube::{Resource, items, name_of};
use serde_json::Value;

use super::Legacy;
use crate::kubelet::{MANIFESTS, MIRROR, manifests_in};
use crate::machine::Machine;
use crate::wait;

impl Legacy {
    /// Waits for the machine's Node and its mirror pods, which are all that the product knows of it.
    pub(super) async fn wait_until_registered(&self, machine: &Machine) -> Result<()> {
        let (api, address) = (self.api()?, machine.address().to_string());
        let has_the_address =
            |node: &&Value| items(&node["status"]["addresses"]).iter().any(|it| it["address"] == *address);
        let is_mirror = |pod: &&Value| pod["metadata"]["annotations"].get(MIRROR).is_some();
        let static_pods = manifests_in(&machine.path(MANIFESTS)?)?.len();
        wait::until(&format!("the kubelet to register {}", machine.name()), async || {
            let nodes = api.list(&Resource::new("v1", "nodes"), &[]).await?;
            let node = nodes.iter().find(has_the_address).context("no Node has its address")?;
            let here = format!("spec.nodeName={}", name_of(node));
            let pods = api.list(&Resource::new("v1", "pods"), &[("fieldSelector", &here)]).await?;
            let mirrored = pods.iter().filter(is_mirror).count();
            ensure!(mirrored >= static_pods, "{mirrored} of its {static_pods} static pods have a mirror pod");
            Ok(())
        })
        .await
    }
}
