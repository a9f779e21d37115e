//! A twin's name and failure domain, chosen as KubeadmControlPlane chooses them.

use crate::gate::Objects;
use crate::gate::cluster_api::FailureDomains;

const LONGEST_NAME: usize = 63;
/// The alphabet of Kubernetes' generated names.
pub const NAME_CHARACTERS: &str = "bcdfghjklmnpqrstvwxz2456789";

pub fn name(Objects { cluster, control_plane, .. }: &Objects, random: &str) -> String {
    let naming = control_plane.spec.naming_template().filter(|it| it.contains(".random"));
    named(naming, cluster.name(), control_plane.name(), random)
}

/// Fills in a naming template. `None` if it uses more than these three variables.
pub fn filled(naming: &str, cluster: &str, control_plane: &str, random: &str) -> Option<String> {
    let filled = naming
        .replace(' ', "")
        .replace("{{.cluster.name}}", cluster)
        .replace("{{.kubeadmControlPlane.name}}", control_plane)
        .replace("{{.random}}", random);
    (!filled.contains('{')).then_some(filled)
}

/// A Machine's name: from the naming template if that can be filled in, else Cluster API's default.
pub fn named(naming: Option<&str>, cluster: &str, control_plane: &str, random: &str) -> String {
    let name = naming.and_then(|naming| filled(naming, cluster, control_plane, random));
    let name = name.unwrap_or_else(|| format!("{control_plane}-{random}"));
    if name.len() <= LONGEST_NAME {
        return name;
    }
    name.chars().take(LONGEST_NAME - random.len()).chain(random.chars()).collect()
}

/// The control-plane failure domain with the fewest Machines.
pub fn failure_domain(objects: &Objects) -> Option<&str> {
    let domains: Vec<_> = match objects.cluster.status.failure_domains.as_ref()? {
        FailureDomains::V1beta1(by_name) => by_name.iter().collect(),
        FailureDomains::V1beta2(list) => list.iter().map(|domain| (&domain.name, domain)).collect(),
    };
    let machines_in =
        |name| objects.machines.iter().filter(|it| it.spec.failure_domain.as_deref() == Some(name)).count();
    let fit = domains.into_iter().filter(|(_, domain)| domain.control_plane);
    fit.map(|(name, _)| name.as_str()).min_by_key(|name| (machines_in(*name), *name))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn objects(spec: &Value, domains: &Value, used: &[&str]) -> Objects {
        let machine = |domain| from_value(json!({"spec": {"failureDomain": domain}})).unwrap();
        let cluster = json!({"metadata": {"name": "prod"}, "status": {"failureDomains": domains}});
        Objects {
            cluster: from_value(cluster).unwrap(),
            control_plane: from_value(json!({"metadata": {"name": "prod-cp"}, "spec": spec})).unwrap(),
            machines: used.iter().map(machine).collect(),
            ..Objects::default()
        }
    }

    #[test]
    fn the_name_follows_the_naming_template_of_either_version() {
        for field in ["machineNaming", "machineNamingStrategy"] {
            let named = |template: &str| {
                name(&objects(&json!({field: {"template": template}}), &Value::Null, &[]), "x7x7x")
            };
            assert_eq!(named(""), "prod-cp-x7x7x");
            assert_eq!(named("{{ .cluster.name }}-{{.random}}-eu"), "prod-x7x7x-eu");
            assert_eq!(named("{{ .cluster.name | trunc 2 }}-{{ .random }}"), "prod-cp-x7x7x");
            assert_eq!(named(&("a".repeat(70) + "{{ .random }}")), "a".repeat(58) + "x7x7x");
        }
    }

    #[test]
    fn the_emptiest_domain_for_control_planes_is_next() {
        let by_name = json!({"a": {}, "b": {"controlPlane": true}, "c": {"controlPlane": true}});
        let listed =
            json!([{"name": "a"}, {"name": "b", "controlPlane": true}, {"name": "c", "controlPlane": true}]);
        for domains in [by_name, listed] {
            assert_eq!(failure_domain(&objects(&json!({}), &domains, &["b"])), Some("c"));
            assert_eq!(failure_domain(&objects(&json!({}), &domains, &["c", "b"])), Some("b"));
        }
        assert_eq!(failure_domain(&objects(&json!({}), &Value::Null, &[])), None);
    }
}
