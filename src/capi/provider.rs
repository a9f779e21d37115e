//! What is known of the common infrastructure providers, from their APIs and their templates.

use serde_json::Value;

use crate::kube::items;

const ETCD_PEER_PORT: u64 = 2380;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub enum Provider {
    #[strum(serialize = "AWS")]
    Aws,
    Azure,
    OpenStack,
}

/// An endpoint that the provider creates.
pub struct Balancer {
    pub field: &'static str,
    /// What keeps it from being created, if anything does.
    pub off: Option<&'static str>,
}

impl Provider {
    /// `object` is its cluster, or a reference to that.
    pub fn of(object: &Value) -> Option<Self> {
        match object["kind"].as_str()? {
            "AWSCluster" => Some(Self::Aws),
            "AzureCluster" => Some(Self::Azure),
            "OpenStackCluster" => Some(Self::OpenStack),
            _ => None,
        }
    }

    pub fn own_balancer(cluster: &Value) -> Option<Balancer> {
        let spec = &cluster["spec"];
        let is_on = |block: &Value| block.is_object() && block["enabled"] != false;
        let (field, off) = match Self::of(cluster)? {
            Self::Aws if spec["controlPlaneLoadBalancer"]["loadBalancerType"] != "disabled" => (
                "spec.controlPlaneLoadBalancer",
                Some("set its loadBalancerType to disabled, and remove its other fields"),
            ),
            Self::OpenStack if is_on(&spec["apiServerLoadBalancer"]) => {
                ("spec.apiServerLoadBalancer", Some("remove it"))
            }
            Self::OpenStack if is_on(&spec["apiServer"]["managedLoadBalancer"]) => {
                ("spec.apiServer.managedLoadBalancer", Some("remove it"))
            }
            Self::OpenStack if has_floating_ip(spec) => (
                "a floating IP",
                Some(
                    "set spec.apiServer.enableFloatingIP to false, or in v1beta1 spec.disableAPIServerFloatingIP to true",
                ),
            ),
            Self::Azure => ("spec.networkSpec.apiServerLB", None),
            _ => return None,
        };
        Some(Balancer { field, off })
    }

    /// Whether it takes an endpoint from its own object only, and not from the Cluster.
    pub fn must_be_told(cluster: &Value) -> bool {
        match Self::of(cluster) {
            Some(Self::Aws) => Self::own_balancer(cluster).is_none(),
            provider => provider == Some(Self::OpenStack),
        }
    }

    /// What keeps the new machines from the legacy hosts, each with the fields to set. `machines` is a template.
    pub fn barriers(self, cluster: &Value, machines: &Value) -> Vec<&'static str> {
        let (spec, machine) = (&cluster["spec"], &machines["spec"]["template"]["spec"]);
        let admits_etcd = |rules: &Value, [from, to]: [&str; 2]| {
            let covers = |rule: &Value| {
                rule[from]
                    .as_u64()
                    .zip(rule[to].as_u64())
                    .is_none_or(|(from, to)| (from..=to).contains(&ETCD_PEER_PORT))
            };
            items(rules).iter().any(|rule| {
                covers(rule) && rule["protocol"].as_str().is_none_or(|it| ["tcp", "6", "-1"].contains(&it))
            })
        };
        let has = |list: &Value| !items(list).is_empty();
        let barriers = match self {
            Self::Aws => vec![
                (
                    spec["network"]["vpc"]["id"].is_null(),
                    "it creates a new VPC; name the legacy one in spec.network.vpc.id and spec.network.subnets, or route between the two",
                ),
                (
                    !admits_etcd(
                        &spec["network"]["additionalControlPlaneIngressRules"],
                        ["fromPort", "toPort"],
                    ) && !has(&machine["additionalSecurityGroups"])
                        && spec["network"]["securityGroupOverrides"].is_null(),
                    "its security groups admit 2379, 2380 and 6443 only from themselves; admit the legacy hosts in \
                     spec.network.additionalControlPlaneIngressRules, or attach their group with the machine template's additionalSecurityGroups",
                ),
            ],
            Self::OpenStack => vec![
                (
                    has(&spec["managedSubnets"]),
                    "it creates a new network; name the legacy one in spec.network and spec.subnets in place of spec.managedSubnets, or route between the two",
                ),
                (
                    spec["managedSecurityGroups"].is_object()
                        && !admits_etcd(
                            &spec["managedSecurityGroups"]["controlPlaneNodesSecurityGroupRules"],
                            ["portRangeMin", "portRangeMax"],
                        )
                        && !has(&machine["securityGroups"]),
                    "its security groups admit 2379 and 2380 only from themselves; admit the legacy hosts in \
                     spec.managedSecurityGroups.controlPlaneNodesSecurityGroupRules, or attach their group with the machine template's securityGroups",
                ),
            ],
            Self::Azure => vec![(
                spec["networkSpec"]["vnet"]["resourceGroup"].is_null(),
                "it may create a new virtual network; name the legacy one in spec.networkSpec.vnet, with its resourceGroup, \
                 and in spec.networkSpec.subnets, or peer the two, and keep 2379 and 2380 open between them",
            )],
        };
        barriers.into_iter().filter_map(|(stands, barrier)| stands.then_some(barrier)).collect()
    }
}

fn has_floating_ip(spec: &Value) -> bool {
    let are_off =
        [&spec["disableAPIServerFloatingIP"], &spec["disableExternalNetwork"]].contains(&&Value::Bool(true));
    !are_off && spec["apiServer"]["enableFloatingIP"] != false && spec["enableExternalNetwork"] != false
}
