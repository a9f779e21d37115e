//! The end of `open-gate --give-up`: once the Cluster and its Machines are gone, its Secrets go.

use crate::gate::{Cluster, GIVEN_UP_ANNOTATION, Machine, Secret, refusals};
use crate::refusal::Refusal;

/// The Secrets of `generate secrets` that still exist.
#[derive(Default)]
pub struct Leftovers {
    pub kubeconfig: Option<Secret>,
    pub etcd_ca: Option<Secret>,
    pub others: Vec<Secret>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ClusterState {
    Gone,
    Going,
    /// As by GitOps. Its Secrets must stay, since without the gate Cluster API would make a new cluster.
    CreatedAgain,
}

/// Asked again before each Secret is deleted.
pub fn cluster_state(cluster: Option<&Cluster>) -> ClusterState {
    match cluster {
        None => ClusterState::Gone,
        Some(cluster) if cluster.is_deleting() => ClusterState::Going,
        Some(_) => ClusterState::CreatedAgain,
    }
}

impl Leftovers {
    /// For when the Cluster or its KubeadmControlPlane is `missing`: whether these are what is left of a move.
    pub fn may_go(
        &self,
        cluster: Option<&Cluster>,
        machines: &[Machine],
        missing: Refusal,
    ) -> Result<(), Refusal> {
        let is_left_over = match cluster_state(cluster) {
            ClusterState::Gone => self.gate().is_some(),
            ClusterState::Going => self.noted_endpoints().is_some(),
            ClusterState::CreatedAgain => false,
        };
        match (is_left_over, machines) {
            (false, _) => Err(missing),
            (true, []) => Ok(()),
            (true, _) => Err(refusals::machines_without_cluster(machines)),
        }
    }

    /// etcd's endpoints, if `--give-up` may have left admission closed there. That is reopened before any Secret
    /// goes, so it has been if the etcd CA is gone.
    pub fn admission_to_reopen(&self) -> Option<&str> {
        self.etcd_ca.as_ref().and(self.noted_endpoints())
    }

    /// The gate goes last, since a rerun starts from it.
    pub fn in_order_of_deletion(&self) -> Vec<&Secret> {
        self.others.iter().chain(&self.etcd_ca).chain(&self.kubeconfig).collect()
    }

    fn gate(&self) -> Option<&Secret> {
        self.kubeconfig.as_ref().filter(|secret| secret.is_gate())
    }

    fn noted_endpoints(&self) -> Option<&str> {
        self.gate()?.annotation(GIVEN_UP_ANNOTATION)
    }
}
