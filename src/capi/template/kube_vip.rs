//! Makes the kube-vip of a provider's template fit beside what runs in the legacy cluster.

use anyhow::Result;
use clients::kubeadm::MANIFESTS;
use clients::yaml;
use planner::text;
use serde_json::Value;

use super::documents::Documents;
use crate::capi::ClusterName;
use crate::capi::legacy::Baseline;
use crate::virtual_ip::kube_vip::{self, DEFAULT_LEASE, KubeVip};

/// Only a manifest that the template has as plain text is edited. The review refuses any other that clashes.
pub fn adapt(
    documents: &mut Documents,
    name: &ClusterName,
    baseline: &Baseline<'_>,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let files = documents.config_spec().get_mut("files").and_then(Value::as_array_mut);
    for file in files.into_iter().flatten() {
        let is_a_manifest = file["path"].as_str().is_some_and(|path| path.starts_with(MANIFESTS));
        let content = file["content"].as_str().filter(|_| is_a_manifest && file["encoding"].is_null());
        let manifest = content.and_then(|content| yaml::parse_mapping(content.as_bytes()).ok());
        let Some(mut manifest) = manifest.filter(|it| KubeVip::in_manifest(&it.value).is_some()) else {
            continue;
        };
        let legacy = Legacy {
            static_pod: KubeVip::on_this_node()?,
            daemon_sets: baseline
                .workloads
                .network_add_ons
                .kube_vips
                .iter()
                .map(|(_, it)| it.clone())
                .collect(),
            host: &baseline.host,
        };
        let changes = legacy.adapt(&mut manifest.value, name.as_str());
        if !changes.is_empty() {
            file["content"] = manifest.text().into();
            warnings.extend(changes);
        }
    }
    Ok(())
}

struct Legacy<'a> {
    static_pod: Option<KubeVip>,
    daemon_sets: Vec<KubeVip>,
    host: &'a [String],
}

impl Legacy<'_> {
    /// Returns a warning for each change.
    fn adapt(&self, pod: &mut Value, cluster: &str) -> Vec<String> {
        let Some(new) = KubeVip::in_manifest(pod) else { return Vec::new() };
        let mut changes = Vec::new();
        let running = || self.static_pod.iter().chain(self.daemon_sets.iter().filter(|it| it.is_for_the_api));
        let rival = running().find(|old| old.holder.competes_with(&new.holder));
        if let Some(old) = rival.filter(|_| new.can_name_its_lease && !new.holder.holds(self.host)) {
            let is_free = |name: &String| running().all(|it| !it.holder.election.ends_with(name.as_str()));
            let names = (2..).map(|number| format!("{DEFAULT_LEASE}-{cluster}-{number}"));
            let name = [format!("{DEFAULT_LEASE}-{cluster}")]
                .into_iter()
                .chain(names)
                .find(is_free)
                .unwrap_or_default();
            kube_vip::set_lease(pod, &name);
            changes.push(format!(
                "the template's kube-vip gets the lease {name} for {}, since {} has {}",
                text::list(&new.holder.addresses),
                old.holder,
                old.holder.election
            ));
        }

        // A DaemonSet that holds the Services' addresses goes on doing so.
        let wanted = self.static_pod.as_ref().and_then(|it| it.services.as_ref());
        if new.services.as_ref() != wanted && (wanted.is_some() || !new.needs_its_class) {
            kube_vip::set_services(pod, wanted);
            changes.push(match wanted {
                Some(election) => format!(
                    "the template's kube-vip holds the addresses of Services with {election}, as the present one does"
                ),
                None => "turned off svc_enable in the template's kube-vip, which would take the addresses of this \
                         cluster's Services of type LoadBalancer"
                    .into(),
            });
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::virtual_ip::kube_vip::ServiceElection;

    fn pod(settings: &str) -> Value {
        let variables = settings.split(' ').filter_map(|it| it.split_once('='));
        let variables =
            Value::from_iter(variables.map(|(name, value)| json!({"name": name, "value": value})));
        json!({"metadata": {"name": "kube-vip"}, "spec": {"containers": [{"env": variables}]}})
    }

    /// Adapting twice must change nothing more.
    fn adapted(static_pod: Option<&str>, daemon_set: Option<&str>, new: &str) -> KubeVip {
        let read = |settings: &str| KubeVip::in_manifest(&pod(settings)).unwrap();
        let host = &["10.0.0.1".to_owned()];
        let legacy = Legacy {
            static_pod: static_pod.map(read),
            daemon_sets: Vec::from_iter(daemon_set.map(read)),
            host,
        };
        let mut new = pod(new);
        legacy.adapt(&mut new, "prod");
        assert_eq!(legacy.adapt(&mut new, "prod"), [""; 0]);
        KubeVip::in_manifest(&new).unwrap()
    }

    #[test]
    fn only_another_address_gets_another_lease() {
        let (old, again) = ("address=10.0.0.1", "address=10.0.0.1 vip_leasename=plndr-cp-lock-prod");
        for (static_pod, daemon_set, new, lease) in [
            (Some(old), None, "address=10.0.0.2", "plndr-cp-lock-prod"),
            (Some(again), None, "address=10.0.0.2 vip_leasename=plndr-cp-lock-prod", "plndr-cp-lock-prod-2"),
            (None, Some("address=10.0.0.9 cp_enable=true"), "address=10.0.0.2", "plndr-cp-lock-prod"),
            (None, Some("svc_enable=true"), "address=10.0.0.2", "plndr-cp-lock"),
            (Some(old), None, old, "plndr-cp-lock"),
            (Some(old), None, "address=${ADDRESS}", "plndr-cp-lock"),
            (None, None, "address=10.0.0.2", "plndr-cp-lock"),
        ] {
            assert_eq!(
                adapted(static_pod, daemon_set, new).holder.election,
                format!("the lease {lease}"),
                "{new}"
            );
        }
    }

    #[test]
    fn services_are_held_as_they_are_now() {
        let (for_each, for_all) = ("svc_enable=true svc_election=true", "svc_enable=true svc_leasename=ours");
        let ours = Some(ServiceElection::ForAll { lease: "ours".into() });
        assert_eq!(adapted(None, None, for_each).services, None);
        assert_eq!(adapted(None, Some(for_all), for_each).services, None);
        assert_eq!(adapted(Some(for_all), None, for_each).services, ours);
        assert_eq!(adapted(Some(for_each), None, "").services, Some(ServiceElection::ForEach));
        assert!(adapted(None, None, "svc_enable=true lb_class_only=true").services.is_some());
    }
}
