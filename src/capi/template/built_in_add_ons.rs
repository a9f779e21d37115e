//! CoreDNS and kube-proxy. Once the gate is open, KubeadmControlPlane sets their images from its own spec, unless it
//! has an annotation for each. With CoreDNS's image it also replaces the ConfigMap `coredns`.

use anyhow::Result;
use planner::version::Version;

use super::documents::Documents;
use super::metadata::Field;
use crate::capi::legacy::etcd::split_image;
use crate::handoff::cluster::workloads::Workloads;

pub const SKIP_CORE_DNS: &str = "controlplane.cluster.x-k8s.io/skip-coredns";
pub const SKIP_KUBE_PROXY: &str = "controlplane.cluster.x-k8s.io/skip-kube-proxy";
/// These keep CoreDNS in a directory of its own.
const UPSTREAM_REGISTRIES: [&str; 2] = ["registry.k8s.io", "k8s.gcr.io"];

/// An add-on that KubeadmControlPlane would not leave as it runs.
pub struct Update {
    pub name: &'static str,
    pub annotation: &'static str,
    pub from: String,
    /// `None` if KubeadmControlPlane cannot read the version, and would fail at every pass.
    pub to: Option<String>,
    pub effect: &'static str,
}

pub fn updates(documents: &Documents, running: &Workloads) -> Result<Vec<Update>> {
    let view = documents.view()?;
    let config = &view.control_plane.spec.kubeadm_config_spec["clusterConfiguration"];
    let given = |pointer| config.pointer(pointer)?.as_str().filter(|it| !it.is_empty());
    let repository = given("/imageRepository");
    let core_dns = running.core_dns_image.as_ref().map(|image| Update {
        name: "CoreDNS",
        annotation: SKIP_CORE_DNS,
        from: image.clone(),
        to: core_dns_image(image, given("/dns/imageRepository").or(repository), given("/dns/imageTag")),
        effect: "restarts it, and replaces the ConfigMap kube-system/coredns",
    });
    let kube_proxy = running.kube_proxy_image.as_ref().map(|image| Update {
        name: "kube-proxy",
        annotation: SKIP_KUBE_PROXY,
        from: image.clone(),
        to: Some(with(image, repository, &view.version.replace('+', "_"))),
        effect: "restarts it on every Node",
    });
    let annotations = documents.metadata(Field::Annotations);
    let is_due = |it: &Update| it.to.as_ref() != Some(&it.from) && !annotations.contains_key(it.annotation);
    Ok(core_dns.into_iter().chain(kube_proxy).filter(is_due).collect())
}

/// Annotates only where it must, because the annotation also keeps later upgrades from the add-on.
pub fn leave_alone(documents: &mut Documents, running: &Workloads, warnings: &mut Vec<String>) -> Result<()> {
    for Update { name, annotation, from, .. } in updates(documents, running)? {
        documents.set_metadata(Field::Annotations, annotation, "");
        warnings.push(format!(
            "KubeadmControlPlane would not leave {name} at {from}, so it gets the annotation {annotation}; while it has \
             that, upgrade {name} yourself"
        ));
    }
    Ok(())
}

fn core_dns_image(running: &str, repository: Option<&str>, tag: Option<&str>) -> Option<String> {
    let (own_repository, own_tag) = split_image(running);
    let tag = own_tag.filter(|it| it.parse::<Version>().is_ok()).map(|own| tag.unwrap_or(own))?;
    let repository = repository.or(own_repository)?.trim_end_matches('/');
    let is_upstream = UPSTREAM_REGISTRIES.contains(&repository) && name_of(running) == "coredns";
    let repository = if is_upstream { format!("{repository}/coredns") } else { repository.into() };
    Some(with(running, Some(&repository), tag))
}

/// The image in another repository, with another tag, and without a digest.
fn with(image: &str, repository: Option<&str>, tag: &str) -> String {
    let repository = repository.or(split_image(image).0).unwrap_or_default();
    format!("{}/{}:{tag}", repository.trim_end_matches('/'), name_of(image))
}

fn name_of(image: &str) -> &str {
    let last = image.rsplit('/').next().unwrap_or(image);
    last.split([':', '@']).next().unwrap_or(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_dns_stays_only_if_the_spec_gives_its_very_image() {
        let upstream = Some("registry.k8s.io");
        for (running, repository, tag, stays) in [
            ("registry.k8s.io/coredns/coredns:v1.12.1", upstream, None, true),
            ("registry.k8s.io/coredns/coredns:v1.12.1", None, Some("v1.12.1"), true),
            ("mirror.example:5000/k8s/coredns:1.11.3", Some("mirror.example:5000/k8s/"), None, true),
            ("mirror.example/coredns/coredns:v1.12.1", None, None, true),
            ("mirror.example/coredns/coredns:v1.12.1", Some("mirror.example"), None, false),
            ("mirror.example/coredns:v1.12.1", upstream, None, false),
            ("registry.k8s.io/coredns/coredns:v1.12.1", upstream, Some("v1.11.3"), false),
            ("registry.k8s.io/coredns/coredns:v1.12.1@sha256:00", upstream, None, false),
            ("registry.k8s.io/coredns/coredns:latest", upstream, None, false),
            ("coredns:1.12.1", None, None, false),
            ("", upstream, None, false),
        ] {
            assert_eq!(
                core_dns_image(running, repository, tag).as_deref() == Some(running),
                stays,
                "{running}"
            );
        }
    }
}
