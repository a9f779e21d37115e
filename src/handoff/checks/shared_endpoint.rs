//! Does everything reach the API by a way that will lead to the new machines?

use clients::kubeadm::init_config::text;
use clients::{files, network};
use planner::handoff::model::Check::SharedEndpoint;
use planner::text;

use super::findings::Findings;
use super::subject::Subject;
use super::tied_workers;
use crate::handoff::cluster::legacy::{LegacyCluster, addresses_of};
use crate::handoff::cluster::workloads::Workloads;

pub const NEW_ENDPOINT: &str = "put a load balancer or virtual IP in front of the API servers, and run \
    `etcd-handoff endpoint set HOST:PORT --legacy HOST` on your workstation";

/// The fix for a client that bypasses `shared`, which may be unknown.
pub(super) fn repoint_at(shared: Option<&str>) -> String {
    let known =
        |shared| format!("run `etcd-handoff endpoint set {shared} --legacy HOST` on your workstation");
    shared.map_or(NEW_ENDPOINT.into(), known)
}

pub async fn judge(
    subject: &Subject<'_>,
    legacy: &LegacyCluster,
    workloads: &Workloads,
    findings: &mut Findings,
) {
    judge_the_cluster(legacy, workloads, subject.machine.is_some(), findings).await;
    planned_endpoint(subject, findings).await;
}

pub async fn judge_the_cluster(
    legacy: &LegacyCluster,
    workloads: &Workloads,
    is_on_a_new_machine: bool,
    findings: &mut Findings,
) {
    findings.judges([SharedEndpoint]);
    let endpoint = legacy.endpoint();
    let mut shared = None;
    if let Some(endpoint @ (host, _)) = &endpoint {
        let address = network::authority(endpoint);
        match bound_to_a_node(host, legacy).await {
            Some(fault) => {
                let observed = format!("the cluster reaches its API at {address}, which {fault}");
                match legacy.workers.is_empty() {
                    true => findings.warn(
                        SharedEndpoint,
                        format!("{observed}; repoint your kubeconfigs and the ConfigMap kube-system/kube-proxy"),
                    ),
                    false if is_in_the_hosts_file(host) && !is_on_a_new_machine => findings.refuse(
                        SharedEndpoint,
                        observed,
                        format!(
                            "put a load balancer or virtual IP in front of the API servers, make {host} lead to it in \
                             /etc/hosts of every node or in DNS, and restart the kubelets and kube-proxy"
                        ),
                    ),
                    false => findings.refuse(SharedEndpoint, observed, NEW_ENDPOINT),
                }
            }
            None => {
                resolvable(host, is_on_a_new_machine, findings).await;
                tied_workers::judge(legacy, &address, findings).await;
                shared = Some(address);
            }
        }
    }
    bypassing_clients(legacy, workloads, shared.as_deref(), findings).await;
}

/// Why this host will never lead to the new machines. `None` if it can.
pub async fn bound_to_a_node(host: &str, legacy: &LegacyCluster) -> Option<String> {
    if network::leads_to_loopback(host).await {
        return Some("is each node's own loopback, and leads only to the legacy API servers".into());
    }
    let resolved = network::resolve(host).await.unwrap_or_default();
    let owner = legacy.control_planes.iter().find(|node| {
        let addresses = addresses_of(node);
        node.metadata.name == host
            || (!resolved.is_empty() && resolved.iter().all(|ip| addresses.contains(ip)))
    });
    Some(format!("is the control plane {} itself and goes away with it", owner?.metadata.name))
}

fn is_in_the_hosts_file(host: &str) -> bool {
    let hosts = files::read("/etc/hosts".as_ref()).unwrap_or_default();
    let hosts = String::from_utf8_lossy(&hosts);
    let names = |line| str::split(line, '#').next().unwrap_or_default().split_whitespace().skip(1);
    host != "localhost" && hosts.lines().flat_map(names).any(|name| name.eq_ignore_ascii_case(host))
}

async fn resolvable(host: &str, is_on_a_new_machine: bool, findings: &mut Findings) {
    let needed = "kube-proxy needs it on every new machine, so add it to DNS, or to their /etc/hosts before kubeadm runs";
    match is_on_a_new_machine {
        true if network::resolve(host).await.is_err() => findings.warn(
            SharedEndpoint,
            format!("the legacy endpoint's name {host} does not resolve here; {needed}"),
        ),
        false if is_in_the_hosts_file(host) => findings.warn(
            SharedEndpoint,
            format!("this node has the endpoint's name {host} from /etc/hosts; {needed}"),
        ),
        _ => {}
    }
}

/// Clients that reach the API by another way than the shared endpoint.
async fn bypassing_clients(
    legacy: &LegacyCluster,
    workloads: &Workloads,
    shared: Option<&str>,
    findings: &mut Findings,
) {
    let mut found = Vec::new();
    if let Some((host, _)) = legacy.kube_proxy_server().filter(|(host, _)| network::is_loopback(host)) {
        found.push((format!("kube-proxy reaches the API at {host}, through a proxy on each node"), false));
    }
    for (setting, host) in &workloads.api_hosts {
        if let Some(fault) = bound_to_a_node(host, legacy).await {
            found.push((format!("{setting} is {host}, which {fault}"), !network::is_loopback(host)));
        }
    }
    if let Some(first) = workloads.worker_proxies.first() {
        let workers = text::count(workloads.worker_proxies.len(), "worker");
        let observed = format!(
            "{workers} with a proxy of the legacy API servers, such as the pod {first}, which the kubelet is taken to use"
        );
        found.push((observed, true));
    }
    let fix = repoint_at(shared);
    for (observed, harms_control_planes) in found {
        match legacy.workers.is_empty() && !harms_control_planes {
            true => findings.warn(SharedEndpoint, format!("{observed}; before a worker joins, {fix}")),
            false => findings.refuse(SharedEndpoint, observed, &fix),
        }
    }
}

async fn planned_endpoint(subject: &Subject<'_>, findings: &mut Findings) {
    let Some(config) = subject.planned.as_ref().map(|planned| planned.config) else { return };
    let Some(endpoint) = text(&config.cluster()["controlPlaneEndpoint"]) else {
        let observed =
            "the kubeadm config has no controlPlaneEndpoint, so no further control plane could join";
        return findings.refuse(
            SharedEndpoint,
            observed,
            "set it, or the Cluster's spec.controlPlaneEndpoint",
        );
    };
    let Some(machine) = &subject.machine else { return };
    if let Some((host, _)) = network::host_and_port(endpoint, 0)
        && network::leads_to_loopback(&host).await
    {
        findings.warn(SharedEndpoint, loopback_warning(&host));
    }
    let joined = subject.record.filter(|record| Some(record.attempt) == machine.attempt);
    if let Some(first) =
        joined.map(|record| &record.new_node).filter(|first| first.endpoint != machine.node.endpoint)
    {
        let [own, theirs] = [machine.node, first].map(|node| node.endpoint.as_deref().unwrap_or("none"));
        let observed =
            format!("this machine's controlPlaneEndpoint is {own}, and that of {} is {theirs}", first.name);
        findings.refuse(SharedEndpoint, observed, "give every machine the same kubeadm config");
    }
}

pub fn loopback_warning(host: &str) -> String {
    format!(
        "{host} is loopback on the new machine, so the handoff cannot prove from there that the endpoint leads to it; \
         try that from a worker, then run `etcd-handoff finish --skip-check endpoint`"
    )
}
