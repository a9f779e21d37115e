//! Would the new control plane give Services, names and Nodes the same addresses, and are there enough?

use clients::kubeadm::cluster_config::extra_arg;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::standard::Networks;
use clients::kubeadm::{Component, flags};
use ipnet::IpNet;
use planner::capacity;
use planner::handoff::model::Check;
use serde_json::Value;

use super::{Findings, Subject};
use crate::handoff::cluster::legacy::{KUBELET_CONFIG, LegacyCluster};
use crate::handoff::cluster::workloads::Workloads;

const ALLOCATES: &str = "allocate-node-cidrs";

pub fn judge(config: &InitConfig, legacy: &LegacyCluster, workloads: &Workloads, findings: &mut Findings) {
    findings.judges([Check::ServiceCidr, Check::DnsDomain]);
    let Networks { services: new, dns_domain, .. } = Networks::of(config.cluster());
    let old = legacy
        .api_server_flag("service-cluster-ip-range")
        .first()
        .copied()
        .or(text(&legacy.config["networking"]["serviceSubnet"]));
    if let Some(old) = old.filter(|old| !old.replace(' ', "").eq_ignore_ascii_case(&new.replace(' ', ""))) {
        findings.refuse(
            Check::ServiceCidr,
            format!("the cluster's service CIDR is {old}, and the kubeadm config has {new}"),
            format!("set the Cluster's spec.clusterNetwork.services.cidrBlocks (networking.serviceSubnet) to {old}"),
        );
    }

    let kubelet = legacy.document(KUBELET_CONFIG, "kubelet");
    let old = text(&kubelet["clusterDomain"]).or(text(&legacy.config["networking"]["dnsDomain"]));
    if let Some(old) = old.filter(|old| old.trim_end_matches('.') != dns_domain.trim_end_matches('.')) {
        findings.refuse(
            Check::DnsDomain,
            format!("the cluster's DNS domain is {old}, and the kubeadm config has {dns_domain}"),
            format!("set the Cluster's spec.clusterNetwork.serviceDomain (networking.dnsDomain) to {old}"),
        );
    }

    let old = match workloads.of(Component::KubeControllerManager).next() {
        Some(pod) => PodRange {
            cidr: flags::last(&pod.flags, "cluster-cidr"),
            is_allocated: flags::last(&pod.flags, ALLOCATES).is_some_and(flags::is_on),
        },
        None if legacy.config.is_null() => return,
        None => PodRange::of(&legacy.config),
    };
    findings.judges([Check::PodCidr]);
    pods(old, PodRange::of(config.cluster()), findings);
}

/// Refuses if the controller manager could not give each new Node a pod range.
pub fn judge_free_ranges(
    subject: &Subject,
    legacy: &LegacyCluster,
    workloads: &Workloads,
    findings: &mut Findings,
) {
    // The legacy one leads while the new Nodes register.
    let Some(manager) = workloads.of(Component::KubeControllerManager).next() else { return };
    let flag = |name: &str| flags::last(&manager.flags, name);
    if !flag(ALLOCATES).is_some_and(flags::is_on)
        || flag("cidr-allocator-type").is_some_and(|it| it != "RangeAllocator")
    {
        return;
    }
    let of_nodes = legacy.control_planes.iter().chain(&legacy.workers).flat_map(|node| &node.spec.pod_cidrs);
    let taken =
        of_nodes.filter_map(|range| range.parse().ok()).chain(networks(flag("service-cluster-ip-range")));
    for whole in networks(flag("cluster-cidr")) {
        let (family, usual) = if whole.addr().is_ipv4() { ("ipv4", 24) } else { ("ipv6", 64) };
        let mask = flag(&format!("node-cidr-mask-size-{family}")).or(flag("node-cidr-mask-size"));
        let mask = mask.and_then(|it| it.parse().ok()).unwrap_or(usual);
        let (free, needed) =
            (capacity::free_pod_ranges(whole, mask, taken.clone()), subject.machines_to_come());
        if free < needed as u64 {
            findings.refuse(
                Check::PodCidr,
                format!("the pod network {whole} has {free} free ranges of /{mask}, and {needed} new Nodes need one each"),
                "delete Nodes that are gone, or widen --cluster-cidr of every controller manager and of the network \
                 plugin; if that plugin ignores the Nodes' podCIDR, add --skip-check pod-cidr",
            );
        }
    }
}

fn networks(list: Option<&str>) -> impl Iterator<Item = IpNet> + Clone {
    list.into_iter().flat_map(|list| list.split(',')).filter_map(|it| it.trim().parse().ok())
}

#[derive(Debug, Clone, Copy)]
struct PodRange<'a> {
    cidr: Option<&'a str>,
    /// Whether the controller manager gives each Node a part of it.
    is_allocated: bool,
}

impl<'a> PodRange<'a> {
    fn of(cluster: &'a Value) -> Self {
        let (subnet, manager) = (text(&cluster["networking"]["podSubnet"]), &cluster["controllerManager"]);
        Self {
            cidr: Networks::of(cluster).pods,
            is_allocated: extra_arg(manager, ALLOCATES).map_or(subnet.is_some(), flags::is_on),
        }
    }
}

fn pods(old: PodRange, new: PodRange, findings: &mut Findings) {
    let [was, will_be] = [old, new].map(|range| range.cidr.unwrap_or("none"));
    let observed = format!("the cluster's pod CIDR is {was}, and the kubeadm config has {will_be}");
    let [before, after] = [old, new].map(|range| Vec::from_iter(networks(range.cidr)));
    let is_covered =
        before.len() == after.len() && before.iter().zip(&after).all(|(old, new)| new.contains(old));
    let field = "the Cluster's spec.clusterNetwork.pods.cidrBlocks (networking.podSubnet)";
    let (harm, fix) = match (old.is_allocated, new.is_allocated) {
        (false, true) => (
            "every Node would get a podCIDR, which it has not now and which cannot be undone",
            format!("remove {field}, or set {ALLOCATES} to \"false\" in controllerManager.extraArgs"),
        ),
        (true, false) => (
            "new Nodes would get no podCIDR, as the present ones do",
            format!("set {field} to {was}, and leave {ALLOCATES} on"),
        ),
        (true, true) if !is_covered => (
            "the controller manager would not start with the Nodes' present ranges",
            format!("set {field} to {was}"),
        ),
        _ if before == after => return,
        _ => return findings.warn(Check::PodCidr, observed),
    };
    findings.refuse(Check::PodCidr, format!("{observed}; {harm}"), fix);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pod_cidr_that_changes_the_nodes_ranges_is_refused() {
        // A `+` marks one that is allocated.
        let range = |text: &'static str| PodRange {
            cidr: Some(text.trim_start_matches('+')).filter(|it| !it.is_empty()),
            is_allocated: text.starts_with('+'),
        };
        for (old, new, refusals, warnings) in [
            ("", "", 0, 0),
            ("+10.0.0.0/16", "+10.0.0.0/16", 0, 0),
            ("", "+192.168.0.0/16", 1, 0),
            ("10.0.0.0/16", "+10.0.0.0/16", 1, 0),
            ("+10.0.0.0/16", "10.0.0.0/16", 1, 0),
            ("+10.0.0.0/16", "+192.168.0.0/16", 1, 0),
            ("+10.0.0.0/16,fd00::/56", "+10.0.0.0/16", 1, 0),
            ("+10.0.0.0/16", "+10.0.0.0/14", 0, 1),
            ("", "192.168.0.0/16", 0, 1),
        ] {
            let mut findings = Findings::default();
            pods(range(old), range(new), &mut findings);
            assert_eq!(
                (findings.refusals.len(), findings.warnings.len()),
                (refusals, warnings),
                "{old} to {new}"
            );
        }
    }
}
