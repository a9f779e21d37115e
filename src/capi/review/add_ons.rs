//! What Cluster API will install in the cluster, or change there, once the gate opens.

use ::kube::core::{Selector, SelectorExt};
use planner::text;

use super::change::{Area, Change};
use crate::capi::CLUSTER_NAME_LABEL;
use crate::capi::legacy::Baseline;
use crate::capi::legacy::etcd::split_image;
use crate::capi::template::view::View;

const SKIP_KUBE_PROXY: &str = "controlplane.cluster.x-k8s.io/skip-kube-proxy";

pub fn installed(view: &View) -> impl Iterator<Item = Change> {
    let mut labels = view.cluster.metadata.labels.clone().unwrap_or_default();
    // Cluster API adds this label.
    labels.insert(CLUSTER_NAME_LABEL.into(), view.cluster.name().into());
    view.add_ons.iter().filter_map(move |add_on| {
        let (kind, spec) = (&add_on.kind, &add_on.spec);
        // A selector that cannot be understood may select the Cluster.
        if Selector::try_from(spec.cluster_selector.clone()?).is_ok_and(|selector| !selector.matches(&labels)) {
            return None;
        }
        let contents = match kind.as_str() {
            "ClusterResourceSet" => text::list(spec.resources.iter().map(|it| &it.name)),
            _ => format!("the chart {}", spec.chart_name),
        };
        let setting = format!("the {kind} {}", add_on.name());
        Some(Change::between(Area::AddOn, &setting, None::<&str>, Some(format!("installing {contents}")))?.noting(
            "that happens when the gate opens; if the cluster has such a network plugin, cloud controller or \
             storage driver already, remove this from the template",
        ))
    })
}

pub fn kube_proxy(view: &View, baseline: &Baseline) -> Option<Change> {
    let of_topology = view.cluster.spec.topology.iter().map(|topology| &topology.control_plane.metadata);
    if of_topology
        .chain([&view.control_plane.metadata])
        .any(|it| it.annotations.as_ref().is_some_and(|all| all.contains_key(SKIP_KUBE_PROXY)))
    {
        return None;
    }
    let running = split_image(baseline.workloads.kube_proxy_image.as_ref()?).1?;
    let planned = view.version.replace('+', "_");
    let note = format!(
        "KubeadmControlPlane restarts it on every Node, unless it has the annotation {SKIP_KUBE_PROXY}"
    );
    Some(Change::between(Area::AddOn, "kube-proxy", Some(running), Some(planned))?.noting(note))
}
