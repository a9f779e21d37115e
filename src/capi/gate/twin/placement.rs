//! A twin's name and failure domain, chosen as KubeadmControlPlane chooses them.

use serde_json::Value;

use crate::capi::gate::sight::Objects;
use crate::kube::{items, name_of};

const LONGEST_NAME: usize = 63;
/// Kubernetes' own choice for generated names: without vowels, they spell no words.
pub const NAME_CHARACTERS: &str = "bcdfghjklmnpqrstvwxz2456789";

/// By the control plane's naming template, unless that uses more than the three plain variables.
pub fn name(objects: &Objects, random: &str) -> String {
    let Objects { cluster, control_plane, .. } = objects;
    let naming = naming_template(&control_plane["spec"]).filter(|it| it.contains(".random"));
    named(naming, name_of(cluster), name_of(control_plane), random)
}

pub fn naming_template(spec: &Value) -> Option<&str> {
    let naming =
        spec["machineNaming"]["template"].as_str().or(spec["machineNamingStrategy"]["template"].as_str());
    naming.filter(|it| !it.is_empty())
}

pub fn filled(naming: &str, cluster: &str, control_plane: &str, random: &str) -> Option<String> {
    let filled = naming
        .replace(' ', "")
        .replace("{{.cluster.name}}", cluster)
        .replace("{{.kubeadmControlPlane.name}}", control_plane)
        .replace("{{.random}}", random);
    (!filled.contains('{')).then_some(filled)
}

pub fn named(naming: Option<&str>, cluster: &str, control_plane: &str, random: &str) -> String {
    let name = naming.and_then(|naming| filled(naming, cluster, control_plane, random));
    let name = name.unwrap_or_else(|| format!("{control_plane}-{random}"));
    if name.len() <= LONGEST_NAME {
        return name;
    }
    name.chars().take(LONGEST_NAME - random.len()).chain(random.chars()).collect()
}

/// Of the domains that are fit for control planes, the one with the fewest.
pub fn failure_domain(objects: &Objects) -> Option<&str> {
    let offered = &objects.cluster["status"]["failureDomains"];
    // A mapping in v1beta1, and a list in v1beta2.
    let domains: Vec<(&str, &Value)> = match offered.as_object() {
        Some(by_name) => by_name.iter().map(|(name, domain)| (name.as_str(), domain)).collect(),
        None => items(offered).iter().filter_map(|domain| Some((domain["name"].as_str()?, domain))).collect(),
    };
    let machines_in =
        |name: &str| objects.machines.iter().filter(|it| it.0["spec"]["failureDomain"] == name).count();
    let fit = domains.into_iter().filter(|(_, domain)| domain["controlPlane"] == true);
    fit.map(|(name, _)| name).min_by_key(|name| (machines_in(name), *name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::capi::gate::machine::Machine;

    fn objects(spec: &Value, domains: &Value, used: &[&str]) -> Objects {
        Objects {
            cluster: json!({"metadata": {"name": "prod"}, "status": {"failureDomains": domains}}),
            control_plane: json!({"metadata": {"name": "prod-cp"}, "spec": spec}),
            machines: used.iter().map(|domain| Machine(json!({"spec": {"failureDomain": domain}}))).collect(),
            kubeconfig: None,
            ca: None,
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
            assert_eq!(failure_domain(&objects(&Value::Null, &domains, &["b"])), Some("c"));
            assert_eq!(failure_domain(&objects(&Value::Null, &domains, &["c", "b"])), Some("b"));
        }
        assert_eq!(failure_domain(&objects(&Value::Null, &Value::Null, &[])), None);
    }
}
