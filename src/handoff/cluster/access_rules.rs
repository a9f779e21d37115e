//! The roles and bindings that `kubeadm init` creates, or resets to its defaults, and a join would not.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::objects::{Collection, Metadata, Objects, partial_object};
use crate::kube::Resource;
use crate::text;

/// By `PLURAL/[NAMESPACE/]NAME`.
pub type AccessRules = BTreeMap<String, Value>;

/// Each kind, with the namespace in which kubeadm keeps some.
const PLACES: [(&str, &str); 6] = [
    ("clusterroles", ""),
    ("clusterrolebindings", ""),
    ("roles", "kube-public/"),
    ("roles", "kube-system/"),
    ("rolebindings", "kube-public/"),
    ("rolebindings", "kube-system/"),
];

partial_object!(Role {
    #[prost(message, required, tag = "1")] metadata: Metadata,
    #[prost(message, repeated, tag = "2")] #[serde(deserialize_with = "list_or_null")] rules: Vec<PolicyRule>,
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

/// The API gives null for a role without rules.
fn list_or_null<'de, D: serde::Deserializer<'de>>(list: D) -> Result<Vec<PolicyRule>, D::Error> {
    <Option<_> as serde::Deserialize>::deserialize(list).map(Option::unwrap_or_default)
}

fn collection(plural: &'static str) -> Collection {
    Collection { api_version: "rbac.authorization.k8s.io/v1", plural, directory: plural }
}

pub async fn read(objects: &Objects) -> Result<AccessRules> {
    let in_place = async |(plural, namespace): (&'static str, &str)| {
        let mut found = Vec::new();
        for name in objects.names(&format!("{plural}/{namespace}kubeadm:")).await? {
            let path = format!("{namespace}{name}");
            let mut object = match plural.ends_with("bindings") {
                true => json!(objects.get_from::<Binding>(&collection(plural), &path).await?),
                false => json!(objects.get_from::<Role>(&collection(plural), &path).await?),
            };
            // One that is put back gets a new UID.
            if let Some(metadata) = object["metadata"].as_object_mut() {
                metadata.shift_remove("uid");
                found.push((format!("{plural}/{path}"), object));
            }
        }
        anyhow::Ok(found)
    };
    Ok(futures::future::try_join_all(PLACES.map(in_place)).await?.into_iter().flatten().collect())
}

pub async fn require_as_found(objects: &Objects, found: &AccessRules) -> Result<()> {
    let now = read(objects).await?;
    let changes = now.iter().filter(|(path, object)| found.get(*path) != Some(object));
    let changes: Vec<_> = changes
        .map(|(path, _)| format!("{} {path}", if found.contains_key(path) { "reset" } else { "created" }))
        .collect();
    ensure!(changes.is_empty(), "kubeadm init has {}", text::list(changes));
    Ok(())
}

pub fn address(path: &str) -> Result<Resource> {
    let in_place =
        |(plural, _)| Some(collection(plural).address(path.strip_prefix(plural)?.strip_prefix('/')?));
    PLACES.into_iter().find_map(in_place).with_context(|| format!("{path} is no role or binding"))
}
