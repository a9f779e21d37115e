//! The second half of `open-gate --give-up`: deletes the Secrets, once the Cluster and its Machines are gone.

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
    Deleting,
    /// Recreated, for example by GitOps. The Secrets must stay, or Cluster API would create a new cluster.
    Recreated,
}

/// The caller checks this before it deletes each Secret.
pub fn cluster_state(cluster: Option<&Cluster>) -> ClusterState {
    match cluster {
        None => ClusterState::Gone,
        Some(cluster) if cluster.is_deleting() => ClusterState::Deleting,
        Some(_) => ClusterState::Recreated,
    }
}

impl Leftovers {
    /// Whether the Secrets may be deleted. `missing` is the refusal that the Cluster or its control plane is missing.
    pub fn require_deletable(
        &self,
        cluster: Option<&Cluster>,
        machines: &[Machine],
        missing: Refusal,
    ) -> Result<(), Refusal> {
        let is_left_over = match cluster_state(cluster) {
            ClusterState::Gone => self.gate().is_some(),
            ClusterState::Deleting => self.recorded_endpoints().is_some(),
            ClusterState::Recreated => false,
        };
        match (is_left_over, machines) {
            (false, _) => Err(missing),
            (true, []) => Ok(()),
            (true, _) => Err(refusals::machines_without_cluster(machines)),
        }
    }

    /// etcd's endpoints, if admission may still be closed. It is reopened before any Secret is deleted, so a missing
    /// etcd CA shows that it is open.
    pub fn admission_to_reopen(&self) -> Option<&str> {
        self.etcd_ca.as_ref().and(self.recorded_endpoints())
    }

    /// The gate is deleted last, because a rerun needs it to recognise the leftovers.
    pub fn in_order_of_deletion(&self) -> Vec<&Secret> {
        self.others.iter().chain(&self.etcd_ca).chain(&self.kubeconfig).collect()
    }

    fn gate(&self) -> Option<&Secret> {
        self.kubeconfig.as_ref().filter(|secret| secret.is_gate())
    }

    fn recorded_endpoints(&self) -> Option<&str> {
        self.gate()?.annotation(GIVEN_UP_ANNOTATION)
    }
}
