//! What Cluster API will install in the cluster, or change there, once the gate opens.

use serde_json::Value;

use super::change::{Area, Change};
use crate::capi::CLUSTER_NAME_LABEL;
use crate::capi::legacy::Baseline;
use crate::capi::legacy::etcd::split_image;
use crate::capi::template::documents::Documents;
use crate::kube::{items, name_of};
use crate::text;

const SKIP_KUBE_PROXY: &str = "controlplane.cluster.x-k8s.io/skip-kube-proxy";

pub fn changes(documents: &Documents, baseline: &Baseline) -> Vec<Change> {
    let (cluster, control_plane) = documents.pair();
    let installers = documents.objects().filter(|it| selects(&it["spec"]["clusterSelector"], cluster));
    let installed = installers.filter_map(|object| {
        let spec = &object["spec"];
        let contents = match object["kind"].as_str()? {
            "ClusterResourceSet" => {
                text::list(items(&spec["resources"]).iter().filter_map(|it| it["name"].as_str()))
            }
            "HelmChartProxy" => format!("the chart {}", spec["chartName"].as_str()?),
            _ => return None,
        };
        let setting = format!("the {} {}", object["kind"].as_str()?, name_of(object));
        let change = Change::between(Area::AddOn, setting, None, Some(format!("installing {contents}")))?;
        Some(change.noting(
            "that happens when the gate opens; if the cluster has such a network plugin, cloud controller or \
             storage driver already, remove this from the template",
        ))
    });

    let is_managed = control_plane["metadata"]["annotations"][SKIP_KUBE_PROXY].is_null()
        && cluster["spec"]["topology"]["controlPlane"]["metadata"]["annotations"][SKIP_KUBE_PROXY].is_null();
    let tag = baseline
        .workloads
        .kube_proxy_image
        .as_deref()
        .and_then(|image| split_image(image).1)
        .filter(|_| is_managed);
    let version = control_plane["spec"]["version"].as_str().map(|version| version.replace('+', "_"));
    let kube_proxy =
        tag.and_then(|tag| Change::between(Area::AddOn, "kube-proxy", Some(tag.into()), version));
    let kube_proxy = kube_proxy.map(|it| {
        it.noting(format!(
            "KubeadmControlPlane restarts it on every Node, unless it has the annotation {SKIP_KUBE_PROXY}"
        ))
    });
    installed.chain(kube_proxy).collect()
}

fn selects(selector: &Value, cluster: &Value) -> bool {
    // Cluster API adds this label.
    let label = |key: &str| {
        if key == CLUSTER_NAME_LABEL {
            &cluster["metadata"]["name"]
        } else {
            &cluster["metadata"]["labels"][key]
        }
    };
    let mut labels = selector["matchLabels"].as_object().into_iter().flatten();
    let holds = |expression: &Value| {
        let value = label(expression["key"].as_str().unwrap_or_default());
        match expression["operator"].as_str() {
            Some("In") => items(&expression["values"]).contains(value),
            Some("NotIn") => !items(&expression["values"]).contains(value),
            Some("DoesNotExist") => value.is_null(),
            _ => !value.is_null(),
        }
    };
    selector.is_object()
        && labels.all(|(key, value)| label(key) == value)
        && items(&selector["matchExpressions"]).iter().all(holds)
}
