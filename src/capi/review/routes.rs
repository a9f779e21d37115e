//! Whether the provider's load balancer and network will lead to the new machines, and these to the cluster's pods.

use std::net::IpAddr;

use clients::kubeadm::{CONTROL_PLANE_LABEL, flags};
use clients::network;
use planner::handoff::model::{Check, WarningName};
use planner::text;

use super::Bootstrap;
use crate::capi::legacy::Baseline;
use crate::capi::provider::{Obstacle, Provider};
use crate::capi::template::hooks;
use crate::handoff::checks::Findings;
use crate::handoff::cluster::after_init::UNINITIALIZED_TAINT;
use crate::handoff::cluster::legacy::addresses_of;
use crate::handoff::cluster::network_add_ons::NetworkAddOns;
use crate::virtual_ip::Holder;

/// `holder` is the template's. `is_kept` says that the Cluster has the legacy endpoint's address.
pub async fn judge_provider(
    bootstrap: &Bootstrap,
    baseline: &Baseline<'_>,
    (holder, is_kept): (Option<&Holder>, bool),
    findings: &mut Findings,
) {
    let Some(provider) = &bootstrap.view.provider else { return };
    let size =
        hooks::size_if_known(&bootstrap.view.control_plane.spec.kubeadm_config_spec).unwrap_or_default();
    // The operator adds the new machines to the legacy endpoint by hand anyway.
    if let Some(Obstacle { observed, fix }) =
        provider.late_backends(size).filter(|_| !is_kept && holder.is_none())
    {
        findings.refuse(Check::Endpoint, observed, fix);
    }
    if let Some(holder) = holder {
        let mut addresses = Vec::new();
        for name in holder.addresses.iter().filter(|it| !text::has_placeholder(it)) {
            addresses.extend(network::resolve(name).await.unwrap_or_default());
        }
        for Obstacle { observed, fix } in provider.obstacles_to(holder, &addresses) {
            findings.refuse(Check::EndpointHolder, observed, fix);
        }
        if provider.routes_by_api() {
            let warning = format!(
                "the template runs {holder}, but {}'s network moves an address only on a call to its API; see that \
                 something makes that call for the new machines, since keepalived's notify scripts are not carried over",
                provider.cloud
            );
            findings.warn(WarningName::ProviderNetwork, warning);
        }
    }
    judge_pool(provider, baseline, findings);
}

fn judge_pool(provider: &Provider, baseline: &Baseline<'_>, findings: &mut Findings) {
    let nodes = baseline.cluster.control_planes.iter().chain(&baseline.cluster.workers);
    let of_nodes =
        nodes.flat_map(|node| addresses_of(node).into_iter().map(|it| (it, node.metadata.name.as_str())));
    let of_endpoint =
        baseline.host.iter().filter_map(|it| Some((it.parse::<IpAddr>().ok()?, "the endpoint")));
    let taken = of_nodes.chain(of_endpoint).filter(|(address, _)| provider.may_assign(*address));
    let taken = Vec::from_iter(taken.map(|(address, owner)| format!("{address} of {owner}")));
    if !taken.is_empty() {
        findings.refuse(
            Check::AdvertiseAddress,
            format!("the provider may give a new machine an address that is in use: {}", text::first(&taken, 3, ", ")),
            "leave the legacy hosts' addresses out of the ProxmoxCluster's spec.ipv4Config and spec.ipv6Config",
        );
    }
}

/// Where the cloud controller comes only when the gate opens, a new Node keeps its taint throughout the handoff.
pub async fn judge_network_plugin(
    bootstrap: &Bootstrap,
    baseline: &Baseline<'_>,
    add_ons: &NetworkAddOns,
    findings: &mut Findings,
) -> anyhow::Result<()> {
    if flags::last(&bootstrap.config.kubelet_args(), "cloud-provider") != Some("external")
        || flags::last(&baseline.kubelet, "cloud-provider") == Some("external")
    {
        return Ok(());
    }
    let leases = baseline.cluster.objects.names("leases/kube-system/").await?;
    if leases.iter().any(|name| name.contains("cloud-controller-manager")) {
        return Ok(());
    }
    let plugins = add_ons.plugins.iter();
    for plugin in plugins.filter(|it| it.tolerates(CONTROL_PLANE_LABEL) && !it.tolerates(UNINITIALIZED_TAINT))
    {
        findings.refuse(
            Check::NewApiServer,
            format!(
                "the new kubelets have cloud-provider external, no cloud controller runs, and the DaemonSet {} does \
                 not tolerate their taint; so the new machines would have no pod network until the gate opens",
                plugin.path
            ),
            format!("give it a toleration for {UNINITIALIZED_TAINT}, with the operator Exists"),
        );
    }
    Ok(())
}
