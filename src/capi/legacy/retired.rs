//! Explains why etcd does not answer on a retired node.

use clients::kubeadm::Component::KubeApiserver;
use planner::refusal::Refusal;

use crate::capi::Reason;
use crate::node::manifests::{self, RETIRED};

/// On a retired node, replaces the error's advice to start etcd: a handoff has removed those members.
pub fn explain(unreachable: anyhow::Error) -> anyhow::Error {
    if !matches!((RETIRED.holds(KubeApiserver), manifests::in_service(KubeApiserver)), (Ok(true), Ok(false)))
    {
        return unreachable;
    }
    let observed = format!(
        "this node has retired: its manifests are in {}, and the etcd members that they name do not answer",
        RETIRED.path().display()
    );
    let fix =
        "run this on a control plane that is in service; `etcd-handoff status` shows where etcd runs now";
    Refusal::new(Reason::NotAControlPlane, observed, fix).into()
}
