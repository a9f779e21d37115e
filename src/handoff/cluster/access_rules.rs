//! The roles and bindings that `kubeadm init` creates, or resets to its defaults, and a join would not.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clients::kube::Resource;
use planner::text;
use serde_json::{Value, json};

use super::objects::{Collection, Metadata, Objects, partial_object};

/// Roles and bindings, keyed by `PLURAL/[NAMESPACE/]NAME`.
pub type AccessRules = BTreeMap<String, Value>;

/// Each kind, with a namespace in which kubeadm creates objects of it.
const LOCATIONS: [(&str, &str); 6] = [
    ("clusterroles", ""),
    ("clusterrolebindings", ""),
    ("roles", "kube-public/"),
    ("roles", "kube-system/"),
    ("rolebindings", "kube-public/"),
    ("rolebindings", "kube-system/"),
];

partial_object!(Role {
    #[prost(message, required, tag = "1")] metadata: Metadata,
    #[prost(message, repeated, tag = "2")] #[serde(deserialize_with = "clients::kube::or_default")] rules: Vec<PolicyRule>,
});
partial_object!(PolicyRule {
    #[prost(string, repeated, tag = "1")] verbs: Vec<String>,
    #[prost(string, repeated, tag = "2")] api_groups: Vec<String>,
    #[prost(string, repeated, tag = "3")] resources: Vec<String>,
    #[prost(string, repeated, tag = "4")] resource_names: Vec<String>,
    #[prost(string, repeated, tag = "5")] #[serde(rename = "nonResourceURLs")] non_resource_urls: Vec<String>,
});
partial_object!(Binding {
    #[prost(message, required, tag = "1")] metadata: Metadata,
    #[prost(message, repeated, tag = "2")] subjects: Vec<Subject>,
    #[prost(message, required, tag = "3")] role_ref: RoleRef,
});
partial_object!(Subject {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    api_group: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    namespace: String,
});
partial_object!(RoleRef {
    #[prost(string, tag = "1")]
    api_group: String,
    #[prost(string, tag = "2")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
});

fn collection(plural: &'static str) -> Collection {
    Collection { api_version: "rbac.authorization.k8s.io/v1", plural, directory: plural }
}

pub async fn read(objects: &Objects) -> Result<AccessRules> {
    let in_location = async |(plural, namespace): (&'static str, &str)| {
        let mut found = Vec::new();
        for name in objects.names(&format!("{plural}/{namespace}kubeadm:")).await? {
            let path = format!("{namespace}{name}");
            let mut object = match plural.ends_with("bindings") {
                true => json!(objects.get_from::<Binding>(&collection(plural), &path).await?),
                false => json!(objects.get_from::<Role>(&collection(plural), &path).await?),
            };
            // An object that an abort creates again gets a new UID, which is no difference.
            if let Some(metadata) = object["metadata"].as_object_mut() {
                metadata.shift_remove("uid");
                found.push((format!("{plural}/{path}"), object));
            }
        }
        anyhow::Ok(found)
    };
    Ok(futures::future::try_join_all(LOCATIONS.map(in_location)).await?.into_iter().flatten().collect())
}

/// The ServiceAccounts, as `NAMESPACE/NAME`, whose role lets them approve the certificate requests for `signer`.
pub async fn approvers_of(objects: &Objects, signer: &str) -> Result<Vec<String>> {
    let approves = |role: Role| {
        let has = |list: &[String], entry: &str| list.iter().any(|it| it == entry);
        role.rules.iter().any(|rule| has(&rule.verbs, "approve") && has(&rule.resource_names, signer))
    };
    let roles = objects.all(&collection("clusterroles"), "", approves).await?;
    let accounts = |binding: Binding| {
        let is_of_an_approver = roles.contains(&(binding.role_ref.name, true));
        let subjects =
            binding.subjects.into_iter().filter(|it| is_of_an_approver && it.kind == "ServiceAccount");
        Vec::from_iter(subjects.map(|it| format!("{}/{}", it.namespace, it.name)))
    };
    Ok(objects
        .all(&collection("clusterrolebindings"), "", accounts)
        .await?
        .into_iter()
        .flat_map(|it| it.1)
        .collect())
}

pub async fn require_as_found(objects: &Objects, baseline: &AccessRules) -> Result<()> {
    let now = read(objects).await?;
    let changes = now.iter().filter(|(path, object)| baseline.get(*path) != Some(object));
    let changes: Vec<_> = changes
        .map(|(path, _)| format!("{} {path}", if baseline.contains_key(path) { "reset" } else { "created" }))
        .collect();
    ensure!(changes.is_empty(), "kubeadm init has {}", text::list(changes));
    Ok(())
}

pub fn address(path: &str) -> Result<Resource> {
    let in_location =
        |(plural, _)| Some(collection(plural).address(path.strip_prefix(plural)?.strip_prefix('/')?));
    LOCATIONS.into_iter().find_map(in_location).with_context(|| format!("{path} is no role or binding"))
}
