//! On a retired node, etcd is out of reach on purpose.

use clients::kubeadm::Component::KubeApiserver;
use planner::refusal::Refusal;

use crate::capi::Reason;
use crate::node::manifests::{self, RETIRED};

/// Replaces the advice to start etcd, whose members a handoff has removed.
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
