//! The fields of the providers' cluster objects and machine templates that bear on a move.

use serde_json::{Map, Value};

planner::partial_types! {
    /// The fields of every provider's cluster object in one type, since no two mean different things by a name.
    pub struct ClusterSpec {
        // AWS and Hetzner
        pub control_plane_load_balancer: LoadBalancer,
        pub network: Network,
        // Azure
        pub network_spec: Network,
        // OpenStack
        pub api_server_load_balancer: Option<LoadBalancer>,
        pub api_server: ApiServer,
        #[serde(rename = "disableAPIServerFloatingIP")]
        pub disable_floating_ip: bool,
        pub disable_external_network: bool,
        pub enable_external_network: Option<bool>,
        pub managed_subnets: Vec<Value>,
        pub managed_security_groups: Option<SecurityGroups>,
        pub managed_network: Port,
        pub disable_port_security: bool,
        // Proxmox
        pub ipv4_config: Pool,
        pub ipv6_config: Pool,
    }

    pub struct LoadBalancer {
        pub load_balancer_type: String,
        pub enabled: Option<bool>,
        pub name: Option<String>,
    }

    pub struct ApiServer {
        pub managed_load_balancer: Option<LoadBalancer>,
        #[serde(rename = "enableFloatingIP")]
        pub enable_floating_ip: Option<bool>,
    }

    pub struct Network {
        #[serde(alias = "vnet")]
        pub vpc: Vpc,
        pub additional_control_plane_ingress_rules: Vec<Rule>,
        pub security_group_overrides: Option<Map<String, Value>>,
    }

    pub struct Vpc {
        pub id: Option<String>,
        pub resource_group: Option<String>,
    }

    pub struct SecurityGroups {
        control_plane_nodes_security_group_rules: Vec<Rule>,
        #[serde(alias = "allNodesSecurityGroupRules")]
        cluster_nodes_security_group_rules: Vec<Rule>,
    }

    pub struct Rule {
        protocol: Option<String>,
        direction: Option<String>,
        #[serde(alias = "portRangeMin")]
        from_port: Option<i32>,
        #[serde(alias = "portRangeMax")]
        to_port: Option<i32>,
    }

    pub struct Pool {
        /// Single addresses, ranges `FIRST-LAST`, and CIDRs.
        pub addresses: Vec<String>,
    }

    pub struct MachineSpec {
        #[serde(alias = "additionalSecurityGroups")]
        security_groups: Vec<Value>,
        pub ports: Vec<Port>,
    }

    pub struct Port {
        pub allowed_address_pairs: Vec<AddressPair>,
        security_groups: Vec<Value>,
        disable_port_security: bool,
        enable_port_security: Option<bool>,
    }

    pub struct AddressPair {
        /// An address or a CIDR.
        pub ip_address: String,
    }
}

impl SecurityGroups {
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.control_plane_nodes_security_group_rules.iter().chain(&self.cluster_nodes_security_group_rules)
    }
}

impl Rule {
    /// AWS writes "all ports" as -1.
    pub fn admits_tcp(&self, port: i32) -> bool {
        let ports = self.from_port.zip(self.to_port).filter(|(from, to)| *from >= 0 && *to >= 0);
        ports.is_none_or(|(from, to)| (from..=to).contains(&port)) && self.admits(["tcp", "6"])
    }

    pub fn admits_vrrp(&self) -> bool {
        self.admits(["vrrp", "112"])
    }

    fn admits(&self, [name, number]: [&str; 2]) -> bool {
        let is_meant = |it: &str| [name, number, "-1", "any"].iter().any(|one| it.eq_ignore_ascii_case(one));
        self.direction.as_deref() != Some("egress") && self.protocol.as_deref().is_none_or(is_meant)
    }
}

impl MachineSpec {
    /// The template does not show the rules of such groups.
    pub fn has_groups_of_its_own(&self) -> bool {
        !self.security_groups.is_empty() || self.ports.iter().any(|port| !port.security_groups.is_empty())
    }
}

impl Port {
    pub fn is_unfiltered(&self) -> bool {
        self.disable_port_security || self.enable_port_security == Some(false)
    }
}
