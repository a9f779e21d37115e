//! What the operator must do for a move, in order.

use clients::etcd::View;
use planner::handoff::model::{Check, WarningName};
use planner::text;

use super::hooks::HookFlags;
use crate::capi::legacy::Baseline;
use crate::capi::review::Bootstrap;
use crate::handoff::checks::Findings;

/// How the move is made, which decides what is left to the operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    ByHand,
    /// With `migrate --from`.
    ClusterApi,
    /// With `migrate --to`.
    OwnHosts,
}

pub fn of(
    route: Route,
    (bootstrap, hooks): (&Bootstrap, &HookFlags),
    baseline: &Baseline,
    view: &View,
    findings: &Findings,
) -> Vec<String> {
    let (name, namespace) = (bootstrap.view.cluster.name(), &bootstrap.view.cluster.metadata.namespace);
    let quoted = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
    let name =
        quoted(name) + &text::joined(namespace.iter().map(|it| format!(" --namespace {}", quoted(it))), "");
    let has_warned = |check: &str| findings.warnings.iter().any(|(name, _)| *name == check);
    let control_planes = text::list(baseline.cluster.control_planes.iter().map(|node| &node.metadata.name));
    let (endpoint, port) =
        (baseline.cluster.endpoint().as_ref().map(clients::network::authority), bootstrap.config.api_port());
    let endpoint = endpoint.unwrap_or("the endpoint".into());
    let is_kept = baseline.endpoint.is_some() && bootstrap.view.endpoint() == baseline.endpoint;
    let moves_by_itself = is_kept && baseline.holder.is_some() && !bootstrap.files.holders().is_empty();
    let urls = |of: fn(&clients::etcd::Member) -> &Vec<String>| {
        text::list(view.voters().flat_map(|voter| of(&voter.member)))
    };

    let (client_urls, peer_urls) = (urls(|member| &member.client_urls), urls(|member| &member.peer_urls));
    let api_servers = text::list(&baseline.cluster.api_addresses);

    let mut tasks = Vec::new();
    if !findings.refusals.is_empty() {
        tasks.push("Fix what the checks refuse, and run this again.".into());
    }
    tasks.push(format!(
        "Open ports 2379 and 2380 in both directions between the new machines and the etcd members, and among \
         the new machines. The members use {client_urls} and {peer_urls}."
    ));
    tasks.push(format!(
        "Let the new machines reach the legacy API servers ({api_servers}), every kubelet on port 10250, and the \
         pod network. Let the legacy nodes and each other reach their port {port}."
    ));
    if has_warned(WarningName::ProviderNetwork.into()) {
        tasks.push("Set the provider's network fields that the check provider-network names.".into());
    }
    if moves_by_itself {
        tasks.push(format!("Put the new machines on the same network segment as the holder of {endpoint}."));
    }
    if route != Route::OwnHosts {
        tasks.push(String::from(
            "See that the management cluster has no other ClusterResourceSet or add-on that selects this Cluster's \
             labels.",
        ));
    }
    if has_warned(Check::KubeletCertificates.into()) {
        tasks.push("Set up an approver for the new kubelets' serving certificates.".into());
    }
    if has_warned(WarningName::Workloads.into()) {
        tasks.push(String::from(
            "Move the workloads and volumes that are tied to the legacy control planes, now or after the handoff. \
             Until then, such a host stays on as a worker.",
        ));
    }
    if route == Route::ByHand {
        tasks.push(format!(
            "Create the Secrets: `etcd-handoff generate secrets {name}` here, into `kubectl create -f -` on the \
             management cluster."
        ));
        tasks.push(format!(
            "Run `etcd-handoff retire --on-handoff` on each legacy control plane: {control_planes}."
        ));
        tasks.push(format!(
            "Start `etcd-handoff open-gate {name} --wait --delete-legacy-nodes`, or the Job of `generate job`, and \
             apply the template. `etcd-handoff status --cluster {name} --watch` follows the move."
        ));
    }
    if !moves_by_itself {
        tasks.push(format!(
            "As each new control plane appears, add its address and port {port} as a backend of {endpoint}."
        ));
        tasks.push(format!(
            "Have {endpoint} close its connections to a backend that is down, or their clients hang if a machine \
             dies. In haproxy, that is `on-marked-down shutdown-sessions`."
        ));
    }
    let clients = findings.warnings.iter().filter(|it| it.0 == <&str>::from(Check::OtherClients));
    tasks.extend(clients.map(|(_, warning)| format!("Repoint a client: {warning}.")));
    if hooks.holds && route == Route::ByHand {
        tasks.push(format!(
            "At the hold, try the new API servers. Then run `etcd-handoff finish --cluster {name}`, or `etcd-handoff abort --cluster {name}`."
        ));
    }
    if !moves_by_itself {
        tasks.push(format!("Take the legacy control planes out of the backends of {endpoint}."));
    }
    tasks.push("Point etcd's backups and monitoring at the new members.".into());
    if !is_kept {
        tasks.push(format!(
            "Repoint kubeconfigs, the legacy workers' kubelets and the ConfigMap kube-system/kube-proxy before you give up {endpoint}."
        ));
    }
    if route == Route::ByHand {
        tasks.push(format!(
            "Switch the legacy hosts off with `etcd-handoff decommission {name} --legacy HOST`."
        ));
    }
    tasks.push("Never run the legacy hosts' installer again.".into());
    if has_warned(WarningName::WorkerWorkloads.into()) {
        tasks.push("Before you replace the legacy workers, move what is tied to them.".into());
    }
    tasks
}
