//! The names that a Cluster's objects will have. Cluster API generates some of them, so they are patterns.

use anyhow::{Result, ensure};
use planner::gate::ControlPlane;
use planner::gate::cluster_api::ControlPlaneSpec;
use planner::gate::twin::placement::{self, NAME_CHARACTERS};
use planner::text;

use crate::capi::ClusterName;
use crate::output::report::UsageError;

/// Stands for the five random characters of a generated name.
const RANDOM: &str = "#####";
/// The suffixes that the providers' templates add to the Cluster's name.
const USUAL_ENDS: [&str; 6] = ["", "-control-plane", "-controlplane", "-cp", "-kcp", "-mt-0"];

/// Each name that an object may have, with `#` for a random character.
#[derive(Debug, Clone)]
pub struct Pattern(Vec<String>);

pub struct Names {
    pub control_plane: Pattern,
    pub machine_template: Pattern,
    /// A Machine shares its name with its KubeadmConfig, its bootstrap Secret and the provider's machine.
    pub machines: Pattern,
}

impl Pattern {
    pub fn regex(&self) -> String {
        let class = |count: u8| format!("[{NAME_CHARACTERS}]{{{count}}}");
        let one = |name: &String| name.replace('.', "[.]").replace(RANDOM, &class(5)).replace('#', &class(1));
        format!("^({})$", text::joined(self.0.iter().map(one), "|"))
    }

    pub fn exact(&self) -> Option<&str> {
        match self.0.as_slice() {
            [only] if !only.contains(RANDOM) => Some(only),
            _ => None,
        }
    }
}

impl Names {
    pub fn usual(cluster: &ClusterName) -> Self {
        let usual = Pattern(USUAL_ENDS.map(|end| format!("{cluster}{end}")).into());
        let machines =
            usual.0.iter().map(|it| placement::named(None, cluster.as_str(), it, RANDOM)).collect();
        // The last is in `capi-templates/cluster-template-capd.yaml`.
        let machine_template =
            Pattern(usual.0.iter().cloned().chain([format!("{cluster}-machine")]).collect());
        Self { control_plane: usual, machine_template, machines: Pattern(machines) }
    }

    pub fn of_control_plane(cluster: &ClusterName, control_plane: &ControlPlane) -> Result<Self> {
        let (name, spec) = (control_plane.name(), &control_plane.spec);
        Ok(Self {
            control_plane: Pattern(vec![name.into()]),
            machine_template: Pattern(vec![spec.infrastructure_ref().name.clone()]),
            machines: Pattern(vec![generated_name(cluster, spec.naming_template(), name)?]),
        })
    }

    /// `naming` is the class's template for the control plane's name. `spec` is from its KubeadmControlPlaneTemplate.
    pub fn of_class(cluster: &ClusterName, naming: Option<&str>, spec: &ControlPlaneSpec) -> Result<Self> {
        let name = generated_name(cluster, naming, cluster.as_str())?;
        Ok(Self {
            machines: Pattern(vec![generated_name(cluster, spec.naming_template(), &name)?]),
            control_plane: Pattern(vec![name]),
            machine_template: Pattern(
                ["", "-control-plane"].map(|it| format!("{cluster}{it}-{RANDOM}")).into(),
            ),
        })
    }
}

/// The name that `naming` generates. Fails if it could also be the name of another Cluster's object.
fn generated_name(cluster: &ClusterName, naming: Option<&str>, owner: &str) -> Result<String> {
    if let Some(naming) = naming {
        let name = placement::filled(naming, cluster.as_str(), owner, RANDOM);
        ensure!(
            name.is_some_and(|name| name.contains(cluster.as_str()) || name.contains(owner)),
            UsageError(format!(
                "the naming template {naming:?} does not tell this Cluster's objects from another's; use only \
                 {{{{ .cluster.name }}}} and {{{{ .random }}}} in it, or give the Cluster its own namespace and add \
                 --whole-namespace"
            ))
        );
    }
    Ok(placement::named(naming, cluster.as_str(), owner, RANDOM))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn matches(pattern: &Pattern, name: &str) -> bool {
        regex_lite::Regex::new(&pattern.regex()).unwrap().is_match(name)
    }

    fn prod() -> ClusterName {
        "prod".parse().unwrap()
    }

    #[test]
    fn the_usual_names_leave_out_a_cluster_whose_name_begins_alike() {
        let Names { machines, control_plane, .. } = Names::usual(&prod());
        for name in ["prod-x7x7x", "prod-control-plane-x7x7x"] {
            assert!(matches(&machines, name), "{name}");
        }
        for name in
            ["prod-proxy", "prod-eu-ca", "prod-eu-control-plane-x7x7x", "preprod-x7x7x", "prod-pgsql-x7x7x"]
        {
            assert!(!matches(&machines, name) && !matches(&control_plane, name), "{name}");
        }
    }

    #[test]
    fn a_naming_template_is_followed_unless_other_clusters_would_share_it() {
        let named = |naming: &str| {
            let spec = json!({"machineNaming": {"template": naming}});
            Names::of_control_plane(
                &prod(),
                &serde_json::from_value(json!({"metadata": {"name": "main"}, "spec": spec})).unwrap(),
            )
        };
        let machines = named("{{ .cluster.name }}.eu-{{ .random }}").unwrap().machines;
        assert!(matches(&machines, "prod.eu-x7x7x") && !matches(&machines, "prod-eu-x7x7x"));
        assert!(
            named("cp-{{ .random }}").is_err()
                && named("{{ .cluster.name | trunc 2 }}{{ .random }}").is_err()
        );
    }

    #[test]
    fn a_class_makes_up_the_control_planes_name_too() {
        let names = Names::of_class(&prod(), None, &Default::default()).unwrap();
        assert!(matches(&names.control_plane, "prod-b2b2b") && matches(&names.machines, "prod-b2b2b-x7x7x"));
        let names = Names::of_class(&prod(), Some("{{ .cluster.name }}-main"), &Default::default()).unwrap();
        assert!(
            names.control_plane.exact() == Some("prod-main") && matches(&names.machines, "prod-main-x7x7x")
        );
    }
}
