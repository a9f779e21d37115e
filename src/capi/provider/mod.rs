//! What is known of the common infrastructure providers, from their APIs and their templates.

mod network;
mod spec;
#[cfg(test)]
mod tests;

use planner::handoff::model::Size;

pub use self::network::Obstacle;
use self::spec::{ClusterSpec, LoadBalancer, MachineSpec};

/// The providers whose own objects bear on a move.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Cloud {
    #[strum(serialize = "AWS")]
    Aws,
    Azure,
    Hetzner,
    OpenStack,
    Proxmox,
}

impl Cloud {
    /// `kind` is that of the provider's cluster object.
    pub fn of(kind: &str) -> Option<Self> {
        kind.strip_suffix("Cluster")?.parse().ok()
    }
}

/// A provider's objects in a template.
pub struct Provider {
    pub cloud: Cloud,
    pub cluster: ClusterSpec,
    /// `None` if the control plane's machine template is not in the file.
    pub machine: Option<MachineSpec>,
    pub machine_kind: String,
}

/// An endpoint that the provider creates.
pub struct Balancer {
    pub field: &'static str,
    /// How to keep it from being created, if that is possible.
    pub off: Option<&'static str>,
}

impl Provider {
    pub fn own_balancer(&self) -> Option<Balancer> {
        let spec = &self.cluster;
        let is_on = |block: &Option<LoadBalancer>| block.as_ref().is_some_and(|it| it.enabled != Some(false));
        let lacks_floating_ip = spec.disable_floating_ip
            || spec.disable_external_network
            || [spec.api_server.enable_floating_ip, spec.enable_external_network].contains(&Some(false));
        let (field, off) = match self.cloud {
            Cloud::Aws if spec.control_plane_load_balancer.load_balancer_type != "disabled" => (
                "spec.controlPlaneLoadBalancer",
                Some("set its loadBalancerType to disabled, and remove its other fields"),
            ),
            Cloud::OpenStack if is_on(&spec.api_server_load_balancer) => {
                ("spec.apiServerLoadBalancer", Some("remove it"))
            }
            Cloud::OpenStack if is_on(&spec.api_server.managed_load_balancer) => {
                ("spec.apiServer.managedLoadBalancer", Some("remove it"))
            }
            Cloud::OpenStack if !lacks_floating_ip => (
                "a floating IP",
                Some(
                    "set spec.apiServer.enableFloatingIP to false, or in v1beta1 spec.disableAPIServerFloatingIP to true",
                ),
            ),
            Cloud::Hetzner if spec.control_plane_load_balancer.enabled != Some(false) => (
                "spec.controlPlaneLoadBalancer",
                Some(
                    "set its `enabled` to false, also if it names the legacy one, whose other services would be deleted",
                ),
            ),
            Cloud::Azure => ("spec.networkSpec.apiServerLB", None),
            _ => return None,
        };
        Some(Balancer { field, off })
    }

    /// Whether the provider reads the endpoint only from its own cluster object, and not from the Cluster.
    pub fn needs_the_endpoint(&self) -> bool {
        match self.cloud {
            Cloud::Hetzner | Cloud::OpenStack | Cloud::Proxmox => true,
            Cloud::Aws => self.own_balancer().is_none(),
            Cloud::Azure => false,
        }
    }

    /// Hetzner's provider also has machines on bare metal.
    pub fn is_hetzner_cloud(&self) -> bool {
        self.machine_kind == "HCloudMachine"
    }

    /// Why the provider's own load balancer would lack some of `size` machines while the gate is closed.
    pub fn late_backends(&self, size: Size) -> Option<Obstacle> {
        self.own_balancer().filter(|_| self.cloud == Cloud::Hetzner)?;
        let (lacking, instead) = match self.cluster.control_plane_load_balancer.name {
            Some(_) => ("no new machine", ""),
            None if size.is_several() => ("only the first new machine", "use --members 1; or "),
            None => return None,
        };
        Some(Obstacle {
            observed: format!(
                "Hetzner's provider adds a machine to a load balancer that has a target only after the gate has \
                 opened, so the endpoint would lead to {lacking}"
            ),
            fix: format!(
                "set spec.controlPlaneLoadBalancer.enabled to false, and use --endpoint legacy; or {instead}add each \
                 new machine as a target yourself, and add --skip-check endpoint to this command"
            ),
        })
    }
}
