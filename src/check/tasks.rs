//! What the operator must do for a move, in order.

use super::hooks::Hooks;
use crate::capi::legacy::Baseline;
use crate::capi::review::Machines;
use crate::capi::template::documents::Documents;
use crate::etcd::View;
use crate::handoff::checks::Findings;
use crate::handoff::model::reason::{Check, Topic};
use crate::kube::name_of;
use crate::text;

pub fn of(
    documents: &Documents,
    hooks: &Hooks,
    baseline: &Baseline,
    view: &View,
    machines: &Machines,
    findings: &Findings,
) -> Vec<String> {
    let cluster = documents.pair().0;
    let quoted = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
    let namespace =
        cluster["metadata"]["namespace"].as_str().map(|it| format!(" --namespace {}", quoted(it)));
    let name = quoted(name_of(cluster)) + &namespace.unwrap_or_default();
    let has_warned = |check: &str| findings.warnings.iter().any(|(name, _)| *name == check);
    let warnings_of =
        |topic: Topic| findings.warnings.iter().filter(move |it| it.0 == <&str>::from(topic)).map(|it| &it.1);
    let control_planes = text::list(baseline.cluster.control_planes.iter().map(|node| &node.metadata.name));
    let (endpoint, port) =
        (baseline.cluster.endpoint().as_ref().map(crate::network::authority), machines.config.api_port());
    let endpoint = endpoint.unwrap_or("the endpoint".into());
    let is_kept = documents.endpoint().is_some() && documents.endpoint() == baseline.endpoint;
    let moves_by_itself = is_kept && baseline.holder.is_some() && !machines.files.holders().is_empty();
    let urls = |of: fn(&crate::etcd::Member) -> &Vec<String>| {
        text::list(view.voters().flat_map(|voter| of(&voter.member)))
    };

    let mut tasks = Vec::new();
    let mut add = |is_due: bool, task: String| tasks.extend(is_due.then_some(task));
    add(!findings.refusals.is_empty(), "Fix what the checks refuse, and run this again.".into());
    add(
        true,
        format!(
            "Open ports 2379 and 2380 in both directions between the new machines and the etcd members, and among \
             the new machines. The members use {} and {}.",
            urls(|member| &member.client_urls),
            urls(|member| &member.peer_urls)
        ),
    );
    add(
        true,
        format!(
            "Let the new machines reach the legacy API servers ({}), every kubelet on port 10250, and the pod network. \
             Let the legacy nodes and each other reach their port {port}.",
            text::list(&baseline.cluster.api_addresses)
        ),
    );
    add(
        has_warned(Topic::ProviderNetwork.into()),
        "Set the provider's network fields that the check provider-network names.".into(),
    );
    add(
        moves_by_itself,
        format!("Put the new machines on the same network segment as the holder of {endpoint}."),
    );
    add(
        true,
        "See that the management cluster has no other ClusterResourceSet or add-on that selects this Cluster's labels.".into(),
    );
    add(
        has_warned(Topic::KubeletCertificates.into()),
        "Set up an approver for the new kubelets' serving certificates.".into(),
    );
    add(
        true,
        format!(
            "Create the Secrets: `etcd-handoff generate secrets {name}` here, into `kubectl create -f -` on the management cluster."
        ),
    );
    add(
        true,
        format!("Run `etcd-handoff retire --on-handoff` on each legacy control plane: {control_planes}."),
    );
    add(
        true,
        format!(
            "Start `etcd-handoff open-gate {name} --wait --delete-legacy-nodes`, or the Job of `generate job`, and apply \
             the template. `etcd-handoff status --cluster {name} --watch` follows the move."
        ),
    );
    add(
        !moves_by_itself,
        format!(
            "As each new control plane appears, add its address and port {port} as a backend of {endpoint}."
        ),
    );
    for warning in warnings_of(Topic::OtherClients) {
        add(true, format!("Repoint a client: {warning}."));
    }
    add(
        hooks.holds,
        format!(
            "At the hold, try the new API servers. Then run `etcd-handoff finish --cluster {name}`, or `etcd-handoff abort --cluster {name}`."
        ),
    );
    add(!moves_by_itself, format!("Take the legacy control planes out of the backends of {endpoint}."));
    add(true, "Point etcd's backups and monitoring at the new members.".into());
    add(
        !is_kept,
        format!(
            "Repoint kubeconfigs, the legacy workers' kubelets and the ConfigMap kube-system/kube-proxy before you give up {endpoint}."
        ),
    );
    let second = if has_warned(Check::SecondEtcd.into()) { ", and the etcd for Events" } else { "" };
    let etcd = if baseline.node.etcd.is_none() {
        format!(" Stop and disable the legacy etcd{second}.")
    } else {
        String::new()
    };
    add(
        true,
        format!(
            "Run `systemctl disable --now kubelet` on the legacy control planes, and never run their installer again.{etcd}"
        ),
    );
    tasks
}
