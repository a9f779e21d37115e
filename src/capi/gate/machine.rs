//! A control-plane Machine. Behind the gate it has no nodeRef, so it is known by its addresses.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::etcd::{Endpoint, Member};
use crate::kube::{has_condition, is_deleting, items, name_of};

pub const CONTROL_PLANE_LABEL: &str = "cluster.x-k8s.io/control-plane";
/// On each of a twin's objects: the handoff, and the place in it, that the twin was made for.
pub const ATTEMPT_LABEL: &str = "etcd-handoff/attempt";
pub const PLACE_LABEL: &str = "etcd-handoff/place";
/// KubeadmControlPlane's own, under which it removes a Machine's etcd member.
pub const CLEANUP_HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/kcp-cleanup";
const PROTECTION: [&str; 2] =
    ["cluster.x-k8s.io/skip-remediation", "pre-terminate.delete.hook.machine.cluster.x-k8s.io/etcd-handoff"];

#[derive(Debug, Clone)]
pub struct Machine(pub Value);

impl Machine {
    /// The `annotations` of a merge patch.
    pub fn protection(on: bool) -> Value {
        PROTECTION.iter().map(|key| (*key, json!(on.then_some("etcd-handoff")))).collect()
    }

    pub fn name(&self) -> &str {
        name_of(&self.0)
    }

    pub fn is_deleting(&self) -> bool {
        is_deleting(&self.0)
    }

    /// Whether Cluster API has reached the cluster, and found this Machine's Node there.
    pub fn has_node(&self) -> bool {
        self.0["status"]["nodeRef"].is_object()
    }

    pub fn runs_node(&self, node: &Value) -> bool {
        self.0["status"]["nodeRef"]["name"] == name_of(node) || self.shares_provider_id(node)
    }

    pub fn shares_provider_id(&self, node: &Value) -> bool {
        provider_id(&self.0).is_some_and(|own| provider_id(node) == Some(own))
    }

    pub fn is_protected(&self) -> bool {
        PROTECTION.iter().all(|key| self.0["metadata"]["annotations"][key].is_string())
    }

    /// The hook tells our `skip-remediation` from one that the operator set for another reason.
    pub fn has_our_hook(&self) -> bool {
        self.0["metadata"]["annotations"][PROTECTION[1]].is_string()
    }

    pub fn awaits_cleanup(&self) -> bool {
        self.0["metadata"]["annotations"][CLEANUP_HOOK].is_string()
    }

    pub fn is_twin(&self) -> bool {
        self.0["metadata"]["labels"][PLACE_LABEL].is_string()
    }

    /// Whether KubeadmControlPlane would make this Machine the same way now.
    pub fn is_up_to_date(&self, control_plane: &Value) -> bool {
        match self.condition("UpToDate") {
            Some(condition) => condition["status"] == "True",
            // Before Cluster API 1.9 there is only a count.
            None => {
                let status = &control_plane["status"];
                status["updatedReplicas"].is_u64() && status["updatedReplicas"] == status["replicas"]
            }
        }
    }

    /// What Cluster API knows of its boot, in words.
    pub fn provisioning(&self) -> String {
        let status = &self.0["status"];
        let trouble = self.condition("InfrastructureReady").filter(|it| it["status"] != "True");
        let message = status["failureMessage"].as_str().or(trouble.and_then(|it| it["message"].as_str()));
        let phase = format!("its phase is {}", status["phase"].as_str().unwrap_or("unknown"));
        message.and_then(|it| it.lines().next()).map_or(phase.clone(), |line| format!("{phase}: {line}"))
    }

    /// v1beta1 keeps the newer conditions in a list of their own.
    fn condition(&self, kind: &str) -> Option<&Value> {
        let status = &self.0["status"];
        items(&status["conditions"])
            .iter()
            .chain(items(&status["v1beta2"]["conditions"]))
            .find(|it| it["type"] == kind)
    }

    pub fn is_healthy(&self) -> bool {
        let conditions = ["NodeHealthy", "EtcdMemberHealthy", "APIServerPodHealthy"];
        !self.is_deleting() && conditions.iter().all(|condition| has_condition(&self.0, condition))
    }

    pub fn addresses(&self) -> impl Iterator<Item = &str> {
        items(&self.0["status"]["addresses"]).iter().filter_map(|entry| entry["address"].as_str())
    }

    /// Whether this is the machine with that host name or address.
    pub fn is_at(&self, host_name: &str, address: Option<IpAddr>) -> bool {
        self.name() == host_name
            || self.addresses().any(|own| {
                own.eq_ignore_ascii_case(host_name) || own.parse().is_ok_and(|own| Some(own) == address)
            })
    }

    pub fn runs_member(&self, member: &Member) -> bool {
        let peers = Endpoint::parse_arguments(&member.peer_urls).unwrap_or_default();
        peers.iter().any(|peer| self.is_at(&member.name, peer.address()))
    }

    /// Provider IDs decide where both sides have one, since a new machine may reuse a name or an address.
    pub fn is_behind(&self, node: &Value, address: IpAddr) -> bool {
        match (provider_id(&self.0), provider_id(node)) {
            (Some(own), Some(nodes)) => own == nodes,
            _ => self.is_at(name_of(node), Some(address)),
        }
    }
}

pub fn provider_id(object: &Value) -> Option<&str> {
    object["spec"]["providerID"].as_str().filter(|id| !id.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_address_does_not_outweigh_the_provider_id() {
        let machine = Machine(json!({
            "metadata": {"name": "m"},
            "spec": {"providerID": "cloud://2"},
            "status": {"addresses": [{"address": "10.0.0.5"}]},
        }));
        let node = |id: &str| json!({"metadata": {"name": "n"}, "spec": {"providerID": id}});
        let [same, other] = ["10.0.0.5", "10.0.0.50"].map(|address| address.parse().unwrap());
        assert!(machine.is_behind(&node(""), same));
        assert!(!machine.is_behind(&node(""), other));
        assert!(!machine.is_behind(&node("cloud://1"), same));
        assert!(machine.is_behind(&node("cloud://2"), other));
    }
}
