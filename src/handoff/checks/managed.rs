//! Does a KubeadmControlPlane own the legacy control plane already? It removes every member that is not its own.

use std::collections::BTreeSet;

use planner::handoff::model::Check::ManagedControlPlane;
use planner::text;

use super::Findings;
use crate::handoff::cluster::objects::{CLUSTER_API_ANNOTATIONS, Node};

pub fn judge<'a>(nodes: impl Iterator<Item = &'a Node>, findings: &mut Findings) {
    findings.judges([ManagedControlPlane]);
    let annotation = |node: &'a Node, name: &str| {
        node.metadata.annotations.get(&format!("{CLUSTER_API_ANNOTATIONS}{name}")).map_or("", String::as_str)
    };
    let owned: Vec<_> =
        nodes.filter(|node| annotation(node, "owner-kind") == "KubeadmControlPlane").collect();
    let owners = BTreeSet::from_iter(
        owned.iter().map(|node| (annotation(node, "cluster-namespace"), annotation(node, "owner-name"))),
    );
    for (namespace, name) in owners {
        let its_own = owned.iter().filter(|node| annotation(node, "owner-name") == name);
        let observed = format!(
            "the KubeadmControlPlane {namespace}/{name} owns {}, and would remove the new members from etcd",
            text::list(its_own.map(|node| &node.metadata.name))
        );
        let fix = "to change the management cluster, use `clusterctl move`; if that controller is gone, or its \
                   Cluster is paused for good, add --skip-check managed-control-plane";
        findings.refuse(ManagedControlPlane, observed, fix);
    }
}
