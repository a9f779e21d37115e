//! Kubernetes objects to migrate.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use clients::kube::{self, Client, Resource};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::loopback::ApiServer;
use crate::wait;

pub const GROUP: &str = "example.com";

/// A custom resource that is served as v1alpha1 and v1, and at first stored as v1alpha1.
pub struct Widgets {
    client: Client,
    plural: String,
}

impl Widgets {
    pub async fn define(client: &Client, plural: &str) -> Result<Self> {
        let widgets = Self { client: client.clone(), plural: plural.into() };
        let names =
            json!({"plural": plural, "kind": widgets.kind(), "shortNames": [format!("{plural}-short")]});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": widgets.name()},
            "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": versions("v1alpha1", &["v1alpha1", "v1"])},
        });
        client.create(&definitions(), &definition).await?;
        wait::until("the CRD is served", async || client.list(&widgets.collection("v1"), &[]).await).await?;
        Ok(widgets)
    }

    pub fn name(&self) -> String {
        format!("{}.{GROUP}", self.plural)
    }

    pub fn collection(&self, version: &str) -> Resource {
        Resource::new(&format!("{GROUP}/{version}"), &self.plural).within("default")
    }

    pub async fn create(&self, count: usize) -> Result<()> {
        let widget = |number| {
            json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": self.kind(),
                   "metadata": {"name": format!("widget-{number}")}, "spec": {"number": number, "text": "x".repeat(500)}})
        };
        create_all(&self.client, &self.collection("v1alpha1"), (0..count).map(widget)).await
    }

    /// Changes the storage version, and drops the versions that `served` does not name.
    pub async fn store_as(&self, storage: &str, served: &[&str]) -> Result<()> {
        let patch = json!({"spec": {"versions": versions(storage, served)}});
        self.client.patch(&definitions().named(&self.name()), &patch).await.map(drop)
    }

    pub async fn definition(&self) -> Result<Value> {
        self.client.get(&definitions().named(&self.name())).await?.context("the CRD is gone")
    }

    pub async fn stored_versions(&self) -> Result<Value> {
        Ok(self.definition().await?["status"]["storedVersions"].clone())
    }

    fn kind(&self) -> String {
        self.plural[..1].to_uppercase() + self.plural[1..].trim_end_matches('s')
    }
}

fn definitions() -> Resource {
    Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions")
}

fn versions(storage: &str, served: &[&str]) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    served
        .iter()
        .map(|name| json!({"name": name, "served": true, "storage": *name == storage, "schema": schema}))
        .collect()
}

pub async fn create_secrets(client: &Client, count: usize) -> Result<()> {
    let secret = |number| json!({"metadata": {"name": format!("secret-{number}")}, "stringData": {"password": "hunter2".repeat(100)}});
    create_all(client, &Resource::new("v1", "secrets").within("default"), (0..count).map(secret)).await
}

async fn create_all(
    client: &Client,
    collection: &Resource,
    objects: impl Iterator<Item = Value>,
) -> Result<()> {
    let create = async |object| client.create(collection, &object).await.map(drop);
    stream::iter(objects).map(Ok).try_for_each_concurrent(16, create).await
}

/// Writes a config that encrypts Secrets with the first of `keys`, each a provider and a key's name.
/// Gives the API server's flag for it.
pub fn encryption_flag(directory: &Path, keys: &[(&str, &str)]) -> Result<String> {
    let provider = |(provider, name): &(&str, &str)| {
        let secret = base64::prelude::BASE64_STANDARD.encode(format!("{name:-<32}"));
        json!({*provider: {"keys": [{"name": name, "secret": secret}]}})
    };
    let providers: Vec<_> = keys.iter().map(provider).chain([json!({"identity": {}})]).collect();
    let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
                        "resources": [{"resources": ["secrets"], "providers": providers}]});
    let path = directory.join("encryption.json");
    std::fs::write(&path, config.to_string())?;
    Ok(format!("--encryption-provider-config={}", path.display()))
}

/// Every object that kubectl can list, by UID, without what a restart of the API server changes.
pub async fn everything(server: &ApiServer) -> Result<BTreeMap<String, Value>> {
    let names =
        server.kubectl(&["api-resources", "--verbs=list,patch", "-o", "name"], "").await?.ok()?.stdout;
    let lasting: Vec<_> =
        names.lines().filter(|name| !name.starts_with("leases") && !name.starts_with("events")).collect();
    let list = server
        .kubectl(&["get", &lasting.join(","), "--all-namespaces", "-o", "json"], "")
        .await?
        .ok()?
        .json();
    let entry = |object: &Value| {
        let mut object = object.clone();
        object["metadata"]["resourceVersion"].take();
        (kube::uid_of(&object).to_owned(), object)
    };
    Ok(kube::items(&list["items"]).iter().map(entry).collect())
}
