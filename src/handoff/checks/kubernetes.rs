//! Would the new API server be the same cluster to its workers?

use anyhow::Result;
use etcd_client::GetOptions;

use super::{Findings, Subject};
use crate::handoff::cluster::legacy::{KUBELET_CONFIG, LegacyCluster, addresses_of};
use crate::handoff::cluster::objects::Node;
use crate::handoff::model::reason::Check;
use crate::kubeadm::init_config::{InitConfig, text};
use crate::version::Version;
use crate::{network, text};

const DEFAULT_SERVICE_CIDR: &str = "10.96.0.0/12";
const DEFAULT_DNS_DOMAIN: &str = "cluster.local";
const MAX_KUBELET_SKEW: i64 = 3;
/// How many top-level directories to search for a cluster.
const MAX_PREFIXES: usize = 20;

pub async fn judge(subject: &Subject<'_>, legacy: &LegacyCluster, findings: &mut Findings) {
    shared_endpoint(legacy, findings).await;
    if let Some(machine) = &subject.machine {
        if legacy.objects.api_servers.is_empty() {
            findings.warn(format!(
                "no legacy API server is in reach at its own address ({}), so once this node votes, \
                 only `etcd-handoff abort` on a legacy control plane can go back",
                text::list(&legacy.api_addresses)
            ));
        }
        let joined = subject.record.filter(|record| Some(record.attempt) == machine.attempt);
        if let Some(first) =
            joined.map(|record| &record.new_node).filter(|first| first.endpoint != machine.node.endpoint)
        {
            let [own, theirs] = [machine.node, first].map(|node| node.endpoint.as_deref().unwrap_or("none"));
            let observed = format!(
                "this machine's controlPlaneEndpoint is {own}, and that of {} is {theirs}",
                first.name
            );
            findings.refuse(Check::SharedEndpoint, observed, "give every machine the same kubeadm config");
        }
        let name = &machine.node.name;
        if legacy.control_planes.iter().chain(&legacy.workers).any(|node| node.metadata.name == *name) {
            let fix = "give this machine another name, or delete that Node if its machine is gone";
            let fix = subject.fix_for_a_clash(name, fix);
            findings.refuse(Check::MemberName, format!("the cluster already has a Node named {name}"), fix);
        }
    }
    let Some(config) = subject.planned.as_ref().map(|planned| planned.config) else { return };
    if text(&config.cluster()["controlPlaneEndpoint"]).is_none() {
        let observed =
            "the kubeadm config has no controlPlaneEndpoint, so no further control plane could join";
        findings.refuse(
            Check::SharedEndpoint,
            observed,
            "set it, or the Cluster's spec.controlPlaneEndpoint",
        );
    }
    networks(config, legacy, findings);
    versions(config, legacy, findings);
}

pub fn dns_domain(config: &InitConfig) -> &str {
    text(&config.cluster()["networking"]["dnsDomain"]).unwrap_or(DEFAULT_DNS_DOMAIN)
}

fn networks(config: &InitConfig, legacy: &LegacyCluster, findings: &mut Findings) {
    let range = "service-cluster-ip-range";
    let new = config.api_server_arg(range).or(text(&config.cluster()["networking"]["serviceSubnet"]));
    let new = new.unwrap_or(DEFAULT_SERVICE_CIDR);
    let old = legacy
        .api_server_flag(range)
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
    if let Some(old) = old.filter(|old| old.trim_end_matches('.') != dns_domain(config).trim_end_matches('.'))
    {
        findings.refuse(
            Check::DnsDomain,
            format!("the cluster's DNS domain is {old}, and the kubeadm config has {}", dns_domain(config)),
            format!("set the Cluster's spec.clusterNetwork.serviceDomain (networking.dnsDomain) to {old}"),
        );
    }

    let pods = [&legacy.config, config.cluster()]
        .map(|config| text(&config["networking"]["podSubnet"]).unwrap_or("none"));
    if !legacy.config.is_null() && pods[0] != pods[1] {
        findings
            .warn(format!("the cluster's pod CIDR is {}, and the kubeadm config has {}", pods[0], pods[1]));
    }
}

fn versions(config: &InitConfig, legacy: &LegacyCluster, findings: &mut Findings) {
    let version = |config: &serde_json::Value| text(&config["kubernetesVersion"])?.parse::<Version>().ok();
    let Some(new) = version(config.cluster()) else {
        return findings
            .warn("the kubeadm config has no exact kubernetesVersion, so its skew was not checked");
    };
    let mut old: Vec<_> = legacy.api_servers.iter().filter_map(|server| server.version).collect();
    if old.is_empty() {
        old.extend(version(&legacy.config));
    }
    if let Some(old) = old.iter().find(|old| !(0..=1).contains(&new.minors_ahead_of(**old))) {
        findings.refuse(
            Check::KubernetesVersionSkew,
            format!("a legacy API server is {old}, and the new one would be {new}"),
            format!("set the KubeadmControlPlane's version to v{old}, and upgrade after the handoff"),
        );
    }
    let too_old = |node: &&Node| {
        node.status
            .node_info
            .kubelet_version
            .parse()
            .is_ok_and(|kubelet| new.minors_ahead_of(kubelet) > MAX_KUBELET_SKEW)
    };
    if let Some(node) = legacy.workers.iter().find(too_old) {
        let (name, kubelet) = (&node.metadata.name, &node.status.node_info.kubelet_version);
        let observed = format!(
            "the kubelet of {name} is {kubelet}, more than {MAX_KUBELET_SKEW} minor releases behind {new}"
        );
        findings.refuse(Check::KubernetesVersionSkew, observed, "upgrade the workers first");
    }
}

async fn shared_endpoint(legacy: &LegacyCluster, findings: &mut Findings) {
    let Some(endpoint) = legacy.endpoint() else { return };
    let resolved = network::resolve(&endpoint.0).await.unwrap_or_default();
    let owner = legacy.control_planes.iter().find(|node| {
        let addresses = addresses_of(node);
        node.metadata.name == endpoint.0
            || (!resolved.is_empty() && resolved.iter().all(|ip| addresses.contains(ip)))
    });
    let Some(owner) = owner else { return };
    let observed = format!(
        "the cluster reaches its API at {}, which is the control plane {} itself and goes away with it",
        network::authority(&endpoint),
        owner.metadata.name
    );
    if legacy.workers.is_empty() {
        return findings
            .warn(format!("{observed}; repoint your kubeconfigs and the ConfigMap kube-system/kube-proxy"));
    }
    findings.refuse(
        Check::SharedEndpoint,
        observed,
        "put a load balancer or virtual IP in front of the API servers, then:\n    \
         1. in the ConfigMap kube-system/kubeadm-config, set controlPlaneEndpoint to it and add it to apiServer.certSANs\n    \
         2. on each control plane, move apiserver.crt and apiserver.key away, run `kubeadm init phase certs apiserver \
         --config` with that configuration, and restart the API server\n    \
         3. on each worker, set `server:` in /etc/kubernetes/kubelet.conf to it, and restart the kubelet\n    \
         4. set `server:` in the ConfigMaps kube-system/kube-proxy and kube-public/cluster-info, and run \
         `kubectl -n kube-system rollout restart daemonset kube-proxy`",
    );
}

/// Says where in etcd a cluster is, if there is one under another prefix.
pub async fn explain_absence(legacy: &LegacyCluster, findings: &mut Findings) -> Result<()> {
    let (etcd, mut cursor, mut found) = (&legacy.objects.etcd, b"/".to_vec(), Vec::new());
    for _ in 0..MAX_PREFIXES {
        let first =
            etcd.range(cursor, GetOptions::new().with_range("0").with_keys_only().with_limit(1)).await?;
        let Some(key) = first.kvs().first().and_then(|entry| entry.key_str().ok()) else { break };
        let ends: Vec<_> = key.match_indices('/').skip(1).map(|(index, _)| index).take(4).collect();
        for prefix in ends.iter().map(|end| &key[..*end]) {
            found.extend(
                etcd.get(format!("{prefix}/namespaces/kube-system")).await?.map(|_| prefix.to_owned()),
            );
        }
        cursor = ends.first().map_or(format!("{key}\0"), |end| format!("{}0", &key[..*end])).into_bytes();
    }
    let observed = format!("etcd holds no Kubernetes cluster under {}", legacy.objects.prefix);
    match found.first() {
        None => findings.refuse(
            Check::NoCluster,
            observed,
            "give the endpoints of the legacy API servers' --etcd-servers",
        ),
        Some(prefix) => findings.refuse(
            Check::NoCluster,
            format!("{observed}, but one under {}", text::list(&found)),
            format!("set etcd-prefix to {prefix} in apiServer.extraArgs"),
        ),
    }
    Ok(())
}
