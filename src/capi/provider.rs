//! What is known of the common clouds' infrastructure providers, from their APIs and their templates.

use serde_json::{Map, Value};

const ETCD_PEER_PORT: i32 = 2380;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum Cloud {
    #[strum(serialize = "AWS")]
    Aws,
    Azure,
    OpenStack,
}

impl Cloud {
    /// `kind` is that of the provider's cluster object.
    pub fn of(kind: &str) -> Option<Self> {
        kind.strip_suffix("Cluster")?.parse().ok()
    }
}

/// A cloud provider's objects in a template.
pub struct Provider {
    pub cloud: Cloud,
    pub cluster: ClusterSpec,
    pub machine: MachineSpec,
}

planner::partial_types! {
    /// The fields of an AWSCluster, then of an AzureCluster, then of an OpenStackCluster.
    pub struct ClusterSpec {
        control_plane_load_balancer: LoadBalancer,
        network: Network,
        network_spec: Network,
        api_server_load_balancer: Option<LoadBalancer>,
        api_server: ApiServer,
        #[serde(rename = "disableAPIServerFloatingIP")]
        disable_floating_ip: bool,
        disable_external_network: bool,
        enable_external_network: Option<bool>,
        managed_subnets: Vec<Value>,
        managed_security_groups: Option<SecurityGroups>,
    }

    struct LoadBalancer {
        load_balancer_type: String,
        enabled: Option<bool>,
    }

    struct ApiServer {
        managed_load_balancer: Option<LoadBalancer>,
        #[serde(rename = "enableFloatingIP")]
        enable_floating_ip: Option<bool>,
    }

    struct Network {
        #[serde(alias = "vnet")]
        vpc: Vpc,
        additional_control_plane_ingress_rules: Vec<Rule>,
        security_group_overrides: Option<Map<String, Value>>,
    }

    struct Vpc {
        id: Option<String>,
        resource_group: Option<String>,
    }

    struct SecurityGroups {
        control_plane_nodes_security_group_rules: Vec<Rule>,
    }

    struct Rule {
        protocol: Option<String>,
        #[serde(alias = "portRangeMin")]
        from_port: Option<i32>,
        #[serde(alias = "portRangeMax")]
        to_port: Option<i32>,
    }

    pub struct MachineSpec {
        #[serde(alias = "additionalSecurityGroups")]
        security_groups: Vec<Value>,
    }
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
            Cloud::Azure => ("spec.networkSpec.apiServerLB", None),
            _ => return None,
        };
        Some(Balancer { field, off })
    }

    /// Whether the provider reads the endpoint only from its own cluster object, and not from the Cluster.
    pub fn needs_the_endpoint(&self) -> bool {
        self.cloud == Cloud::OpenStack || (self.cloud == Cloud::Aws && self.own_balancer().is_none())
    }

    /// The network settings that would keep the new machines from reaching the legacy hosts, each with its fix.
    pub fn barriers(&self) -> Vec<&'static str> {
        let (spec, network) = (&self.cluster, &self.cluster.network);
        let blocks_etcd =
            |rules: &[Rule]| self.machine.security_groups.is_empty() && !rules.iter().any(Rule::admits_etcd);
        let barriers = match self.cloud {
            Cloud::Aws => vec![
                (
                    network.vpc.id.is_none(),
                    "it creates a new VPC; name the legacy one in spec.network.vpc.id and spec.network.subnets, or route between the two",
                ),
                (
                    blocks_etcd(&network.additional_control_plane_ingress_rules)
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
                    spec.managed_security_groups
                        .iter()
                        .any(|it| blocks_etcd(&it.control_plane_nodes_security_group_rules)),
                    "its security groups admit 2379 and 2380 only from themselves; admit the legacy hosts in \
                     spec.managedSecurityGroups.controlPlaneNodesSecurityGroupRules, or attach their group with the machine template's securityGroups",
                ),
            ],
            Cloud::Azure => vec![(
                spec.network_spec.vpc.resource_group.is_none(),
                "it may create a new virtual network; name the legacy one in spec.networkSpec.vnet, with its resourceGroup, \
                 and in spec.networkSpec.subnets, or peer the two, and keep 2379 and 2380 open between them",
            )],
        };
        barriers.into_iter().filter_map(|(applies, barrier)| applies.then_some(barrier)).collect()
    }
}

impl Rule {
    /// AWS writes "all ports" as -1.
    fn admits_etcd(&self) -> bool {
        let ports = self.from_port.zip(self.to_port).filter(|(from, to)| *from >= 0 && *to >= 0);
        ports.is_none_or(|(from, to)| (from..=to).contains(&ETCD_PEER_PORT))
            && self.protocol.as_deref().is_none_or(|protocol| ["tcp", "6", "-1"].contains(&protocol))
    }
}
