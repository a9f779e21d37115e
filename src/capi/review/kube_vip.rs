//! What a move means for kube-vip beyond the endpoint's address: a DaemonSet of it, and the Services' addresses.

use anyhow::Result;
use clients::yaml;
use planner::handoff::model::Check::EndpointHolder;
use planner::text;

use super::Bootstrap;
use crate::capi::legacy::Baseline;
use crate::handoff::checks::Findings;
use crate::handoff::cluster::network_add_ons::{NetworkAddOns, services_for_kube_vip};
use crate::virtual_ip::Holder;
use crate::virtual_ip::kube_vip::KubeVip;

/// Refuses the DaemonSet at `path`, which holds the legacy endpoint's address.
pub fn refuse_daemon_set(path: &str, holder: &Holder, findings: &mut Findings) {
    findings.refuse(
        EndpointHolder,
        format!(
            "the DaemonSet {path} runs {holder}; it does not stop with a legacy control plane, so the address would \
             stay on a node that has no API server"
        ),
        format!(
            "make it a static pod, one control plane at a time: take the DaemonSet off that node, and write \
             /etc/kubernetes/manifests/kube-vip.yaml with `kube-vip manifest pod --controlplane`, for the same \
             address and {}. Then delete the DaemonSet, or set its cp_enable to false",
            holder.election
        ),
    );
}

/// Each Service of type LoadBalancer must keep exactly one holder of its address.
pub async fn judge_services(
    bootstrap: &Bootstrap,
    baseline: &Baseline<'_>,
    add_ons: &NetworkAddOns,
    findings: &mut Findings,
) -> Result<()> {
    let manifests =
        bootstrap.files.contents.iter().filter(|(path, _)| path.starts_with(clients::kubeadm::MANIFESTS));
    let mut manifests = manifests.filter_map(|(_, content)| yaml::parse_mapping(content.as_ref()?).ok());
    let new = manifests.find_map(|manifest| KubeVip::in_manifest(&manifest.value));
    let of_static_pod = KubeVip::on_this_node()?.and_then(|it| it.services);
    let of_daemon_set = add_ons.kube_vips.iter().find_map(|(_, it)| it.services.as_ref());

    let needs_its_class = new.as_ref().is_some_and(|it| it.needs_its_class);
    let (harm, fix) = match (of_static_pod.as_ref().or(of_daemon_set), new.and_then(|it| it.services)) {
        (Some(old), Some(new)) if *old != new => (
            format!("kube-vip holds them now with {old}, and the template's would hold them too, with {new}"),
            "give the template's kube-vip the present svc_election and svc_leasename, or set its svc_enable to false",
        ),
        (None, Some(_)) if !needs_its_class => (
            "the template's kube-vip has svc_enable, and would take them from whatever holds them now, such as MetalLB".into(),
            "set its svc_enable to false, as `etcd-handoff generate template` does",
        ),
        (Some(_), None) if of_daemon_set.is_none() => (
            "the kube-vip that holds them stops with the legacy control planes, and the template has none that does".into(),
            "run kube-vip for Services as a DaemonSet first, or set svc_enable in the template's kube-vip",
        ),
        _ => return Ok(()),
    };
    let services = services_for_kube_vip(&baseline.cluster.objects).await?;
    if !services.is_empty() {
        let named = text::first(&services, 3, ", ");
        findings.refuse(
            EndpointHolder,
            format!("Services of type LoadBalancer have addresses ({named}); {harm}"),
            fix,
        );
    }
    Ok(())
}
