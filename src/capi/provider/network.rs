//! What a provider's network would keep from the new machines, or give them twice.

use std::net::IpAddr;

use ipnet::IpNet;
use planner::text;

use super::spec::{Port, Rule};
use super::{Cloud, Provider};
use crate::virtual_ip::{Holder, Program};

const ETCD_PEER_PORT: i32 = 2380;

/// Something that makes a move fail, with its fix.
pub struct Obstacle {
    pub observed: String,
    pub fix: String,
}

impl Provider {
    /// The network settings that would keep the new machines from reaching the legacy hosts, each with its fix.
    pub fn barriers(&self) -> Vec<&'static str> {
        let (spec, network) = (&self.cluster, &self.cluster.network);
        let admits_etcd = |rule: &Rule| rule.admits_tcp(ETCD_PEER_PORT);
        let barriers = match self.cloud {
            Cloud::Aws => vec![
                (
                    network.vpc.id.is_none(),
                    "it creates a new VPC; name the legacy one in spec.network.vpc.id and spec.network.subnets, or route between the two",
                ),
                (
                    !self.has_unknown_groups()
                        && !network.additional_control_plane_ingress_rules.iter().any(admits_etcd)
                        && network.security_group_overrides.is_none(),
                    "its security groups admit 2379, 2380 and 6443 only from themselves; admit the legacy hosts in \
                     spec.network.additionalControlPlaneIngressRules, or attach their group with the machine template's additionalSecurityGroups",
                ),
            ],
            Cloud::OpenStack => vec![
                (
                    !spec.managed_subnets.is_empty(),
                    "it creates a new network; name the legacy one in spec.network and spec.subnets in place of spec.managedSubnets, or route between the two",
                ),
                (
                    self.managed_groups_lack(admits_etcd),
                    "its security groups admit 2379 and 2380 only from themselves; admit the legacy hosts in \
                     spec.managedSecurityGroups.controlPlaneNodesSecurityGroupRules, or attach their group with the machine template's securityGroups",
                ),
            ],
            Cloud::Azure => vec![(
                spec.network_spec.vpc.resource_group.is_none(),
                "it may create a new virtual network; name the legacy one in spec.networkSpec.vnet, with its resourceGroup, \
                 and in spec.networkSpec.subnets, or peer the two, and keep 2379 and 2380 open between them",
            )],
            Cloud::Hetzner | Cloud::Proxmox => Vec::new(),
        };
        barriers.into_iter().filter_map(|(applies, barrier)| applies.then_some(barrier)).collect()
    }

    fn has_unknown_groups(&self) -> bool {
        self.machine.as_ref().is_some_and(|machine| machine.has_groups_of_its_own())
    }

    /// Whether OpenStack's machines get only the provider's security groups, and those have no such rule.
    fn managed_groups_lack(&self, is_wanted: impl Fn(&Rule) -> bool) -> bool {
        let groups = self.cluster.managed_security_groups.as_ref();
        !self.has_unknown_groups() && groups.is_some_and(|groups| !groups.rules().any(is_wanted))
    }

    /// Whether the network sends an address to a machine only after a call to the cloud's API, and ignores ARP.
    pub fn routes_by_api(&self) -> bool {
        matches!(self.cloud, Cloud::Aws | Cloud::Azure) || self.is_hetzner_cloud()
    }

    /// Why nobody would reach a new machine that holds the address, or why it would not hear the other holders.
    /// `addresses` are those that the holder's resolve to.
    pub fn obstacles_to(&self, holder: &Holder, addresses: &[IpAddr]) -> Vec<Obstacle> {
        let Some(machine) = self.machine.as_ref().filter(|_| self.cloud == Cloud::OpenStack) else {
            return Vec::new();
        };
        if self.cluster.disable_port_security
            || self.cluster.managed_network.is_unfiltered()
            || machine.ports.iter().any(Port::is_unfiltered)
        {
            return Vec::new();
        }
        let pairs = || machine.ports.iter().flat_map(|port| &port.allowed_address_pairs);
        let is_allowed = |address: IpAddr| {
            pairs().any(|pair| text::has_placeholder(&pair.ip_address) || covers(&pair.ip_address, address))
        };
        let mut obstacles = Vec::from_iter(addresses.iter().filter(|it| !is_allowed(**it)).map(|address| Obstacle {
            observed: format!(
                "OpenStack drops the traffic of {address} on a new machine's port, so {} would hold it in vain",
                holder.program
            ),
            fix: format!(
                "give the OpenStackMachineTemplate's port `allowedAddressPairs: [{{ipAddress: \"{address}\"}}]` in \
                 spec.template.spec.ports; if the network has no port security, add --skip-check endpoint-holder"
            ),
        }));
        if holder.program == Program::Keepalived && self.managed_groups_lack(Rule::admits_vrrp) {
            obstacles.push(Obstacle {
                observed: "the provider's security groups drop VRRP, so each new keepalived would take the address".into(),
                fix: "admit the protocol vrrp from the new and the legacy control planes in \
                      spec.managedSecurityGroups.controlPlaneNodesSecurityGroupRules, and in the legacy hosts' group"
                    .into(),
            });
        }
        obstacles
    }

    /// Whether the provider may give this address to a new machine. Proxmox's knows only the ones that it gave out.
    pub fn may_assign(&self, address: IpAddr) -> bool {
        let pools = [&self.cluster.ipv4_config, &self.cluster.ipv6_config];
        pools.iter().flat_map(|pool| &pool.addresses).any(|range| covers(range, address))
    }
}

/// `range` is an address, `FIRST-LAST` or a CIDR.
fn covers(range: &str, address: IpAddr) -> bool {
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    match (first.trim().parse::<IpAddr>(), last.trim().parse()) {
        (Ok(first), Ok(last)) => (first..=last).contains(&address),
        _ => range.parse::<IpNet>().is_ok_and(|network| network.contains(&address)),
    }
}
