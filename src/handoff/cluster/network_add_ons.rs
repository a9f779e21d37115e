//! The add-ons that hold addresses or connect pods, as far as a template can clash with them.

use anyhow::Result;
use serde_json::json;

use super::objects::{Collection, Container, Objects, PodSpec, Toleration, partial_object};
use crate::virtual_ip::Holder;
use crate::virtual_ip::kube_vip::KubeVip;

const SERVICES: Collection =
    Collection { api_version: "v1", plural: "services", directory: "services/specs" };

partial_object!(Service {
    #[prost(message, required, tag = "2")]
    spec: ServiceSpec,
});
partial_object!(ServiceSpec {
    #[prost(string, tag = "4")]
    r#type: String,
    #[prost(string, tag = "21")]
    load_balancer_class: String,
});

#[derive(Default)]
pub struct NetworkAddOns {
    /// Each DaemonSet that runs kube-vip, by `NAMESPACE/NAME`.
    pub kube_vips: Vec<(String, KubeVip)>,
    pub plugins: Vec<NetworkPlugin>,
}

/// A DaemonSet that installs a CNI configuration.
pub struct NetworkPlugin {
    /// `NAMESPACE/NAME`
    pub path: String,
    tolerations: Vec<Toleration>,
}

impl NetworkAddOns {
    /// Notes the DaemonSet at `path`, if it is such an add-on.
    pub(super) fn note(&mut self, path: &str, pod: &PodSpec) {
        let kube_vip = |it: &Container| {
            let container = json!({"image": it.image, "args": it.args, "env": it.env});
            KubeVip::in_manifest(&json!({"spec": {"containers": [container]}}))
        };
        self.kube_vips.extend(pod.containers.iter().find_map(kube_vip).map(|it| (path.into(), it)));
        let mut mounts = pod.containers.iter().chain(&pod.init_containers).flat_map(|it| &it.volume_mounts);
        if pod.host_network && mounts.any(|it| it.mount_path.trim_end_matches('/').ends_with("/cni/net.d")) {
            self.plugins.push(NetworkPlugin { path: path.into(), tolerations: pod.tolerations.clone() });
        }
    }

    /// The DaemonSet that holds the address of `host` for the API, with its path.
    pub fn holder_of(&self, host: &[String]) -> Option<(&str, &Holder)> {
        let (path, found) =
            self.kube_vips.iter().find(|(_, it)| it.is_for_the_api && it.holder.holds(host))?;
        Some((path, &found.holder))
    }
}

impl NetworkPlugin {
    /// For a taint with the effect NoSchedule.
    pub fn tolerates(&self, taint: &str) -> bool {
        let fits = |given: &String, wanted| given.is_empty() || given == wanted;
        self.tolerations.iter().any(|it| fits(&it.key, taint) && fits(&it.effect, "NoSchedule"))
    }
}

/// `NAMESPACE/NAME` of each Service of type LoadBalancer that no `loadBalancerClass` gives to another program.
pub async fn services_for_kube_vip(objects: &Objects) -> Result<Vec<String>> {
    let is_open = |Service { spec }| {
        spec.r#type == "LoadBalancer"
            && (spec.load_balancer_class.is_empty() || spec.load_balancer_class.starts_with("kube-vip.io/"))
    };
    Ok(objects.all(&SERVICES, "", is_open).await?.into_iter().filter(|it| it.1).map(|it| it.0).collect())
}
