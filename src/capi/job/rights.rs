//! What `open-gate --wait` may do, as the rules of a Role.

use serde_json::{Value, json};

use super::names::{Names, Pattern};
use crate::capi::gate::job_rights::{RBAC_GROUP, grants_of};
use crate::capi::{BOOTSTRAP_GROUP, CLUSTER_GROUP, CONTROL_PLANE_GROUP, ClusterName, SecretPurpose};

/// The objects to which the Job's rights are limited.
pub struct Scope {
    pub cluster: ClusterName,
    /// The name of the Job, and of its ServiceAccount, Role and RoleBinding.
    pub job: String,
    pub names: Names,
    /// The group and the kinds of the provider's machines, if `open-gate` is to make twins.
    pub twins: Option<(String, Vec<String>)>,
}

/// A right to single objects, whose names may not be known yet.
pub struct Grant<'a> {
    pub group: &'a str,
    pub resources: Vec<String>,
    pub verbs: &'static [&'static str],
    pub names: &'a Pattern,
}

impl Scope {
    pub fn grants(&self) -> Vec<Grant<'_>> {
        let Names { control_plane, machine_template, machines } = &self.names;
        let grant = |group, resources: Vec<String>, verbs, names| Grant { group, resources, verbs, names };
        let mut grants = vec![
            grant(CONTROL_PLANE_GROUP, vec!["kubeadmcontrolplanes".into()], &["get", "patch"], control_plane),
            grant(CLUSTER_GROUP, vec!["machines".into()], &["patch", "delete"], machines),
        ];
        if let Some((group, kinds)) = &self.twins {
            grants.extend([
                grant("", vec!["secrets".into()], &["get"], machines),
                grant(BOOTSTRAP_GROUP, vec!["kubeadmconfigs".into()], &["get", "delete"], machines),
                grant(group, plurals(kinds, "s"), &["get", "delete"], machines),
                grant(group, plurals(kinds, "templates"), &["get"], machine_template),
            ]);
        }
        grants
    }

    /// The groups and resources of a twin's four objects.
    pub fn twin_parts(&self) -> Vec<(&str, Vec<String>)> {
        let Some((group, kinds)) = &self.twins else { return Vec::new() };
        let fixed = [(BOOTSTRAP_GROUP, "kubeadmconfigs"), ("", "secrets"), (CLUSTER_GROUP, "machines")];
        fixed
            .map(|(group, it)| (group, vec![it.into()]))
            .into_iter()
            .chain([(group.as_str(), plurals(kinds, "s"))])
            .collect()
    }

    /// The rules for names that are known now. The Job adds the others to a second Role, within the admission policy.
    pub fn rules_by_name(&self) -> Vec<Value> {
        let (mut rules, grants) = (self.common_rules(), grants_of(&self.job));
        rules.extend(self.grants().iter().filter(|it| it.names.exact().is_some()).map(Grant::rule));
        rules.push(rule(RBAC_GROUP, &["roles"], &[&grants], &["get", "patch", "escalate"]));
        rules
    }

    pub fn rules_for_the_whole_namespace(&self) -> Vec<Value> {
        let mut rules = self.common_rules();
        rules.extend(self.grants().iter().map(Grant::rule));
        rules
            .extend(self.twins.is_some().then(|| rule(BOOTSTRAP_GROUP, &["kubeadmconfigs"], &[], &["list"])));
        rules
    }

    fn common_rules(&self) -> Vec<Value> {
        let [ca, etcd, gate] = [SecretPurpose::Ca, SecretPurpose::Etcd, SecretPurpose::Kubeconfig]
            .map(|it| self.cluster.secret(it));
        let mut rules = vec![
            rule(CLUSTER_GROUP, &["clusters"], &[self.cluster.as_str()], &["get", "watch"]),
            rule(CLUSTER_GROUP, &["machines"], &[], &["get", "list", "watch"]),
            rule("", &["secrets"], &[&ca, &etcd], &["get"]),
            rule("", &["secrets"], &[&gate], &["get", "delete"]),
            rule("", &["events"], &[], &["create"]),
            // The next two rules let the Job give up its own rights.
            rule("batch", &["jobs"], &[&self.job], &["get"]),
            rule(RBAC_GROUP, &["rolebindings"], &[&self.job, &grants_of(&self.job)], &["patch", "delete"]),
        ];
        rules.extend(
            self.twin_parts().iter().map(|(group, resources)| rule(group, resources, &[], &["create"])),
        );
        if self.twins.is_some() {
            // OwnerReferencesPermissionEnforcement requires these for owner references. They allow no other request.
            rules.push(rule(CONTROL_PLANE_GROUP, &["kubeadmcontrolplanes/finalizers"], &[], &["update"]));
            rules.push(rule(BOOTSTRAP_GROUP, &["kubeadmconfigs/finalizers"], &[], &["update"]));
        }
        rules
    }
}

impl Grant<'_> {
    /// The RBAC rule. It covers every object of the resource, unless the exact name is known.
    fn rule(&self) -> Value {
        rule(self.group, &self.resources, self.names.exact().as_slice(), self.verbs)
    }
}

fn plurals(kinds: &[String], end: &str) -> Vec<String> {
    kinds.iter().map(|kind| kind.to_lowercase() + end).collect()
}

fn rule(group: &str, resources: &[impl serde::Serialize], names: &[&str], verbs: &[&str]) -> Value {
    let mut rule = json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
    if !names.is_empty() {
        rule["resourceNames"] = json!(names);
    }
    rule
}
