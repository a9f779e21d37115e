//! A CustomResourceDefinition, as it was when a pass over its objects began.

use std::time::Duration;

use anyhow::{Context, Result};
use http::StatusCode;
use serde_json::{Value, json};

use crate::kube;
use crate::kube::discovery::{self, ApiResource};
use crate::kube::{ApiError, Client, Resource, items};
use crate::progress::Wait;

const SERVED_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Definition {
    address: Resource,
    object: Value,
}

impl Definition {
    /// `None` for a built-in or aggregated resource.
    pub async fn of(client: &Client, resource: &ApiResource) -> Result<Option<Self>> {
        if !resource.group.contains('.') {
            return Ok(None);
        }
        let address = Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions")
            .named(&resource.to_string());
        Ok(client.get(&address).await?.map(|object| Self { address, object }))
    }

    pub fn storage_version(&self) -> &str {
        self.versions("storage").next().unwrap_or_default()
    }

    pub fn stored_versions(&self) -> Vec<&str> {
        items(&self.object["status"]["storedVersions"]).iter().filter_map(Value::as_str).collect()
    }

    fn versions(&self, flag: &str) -> impl Iterator<Item = &str> {
        let flagged =
            items(&self.object["spec"]["versions"]).iter().filter(move |version| version[flag] == true);
        flagged.filter_map(|version| version["name"].as_str())
    }

    /// The resource in its storage version if that is served, so that no conversion can lose a field.
    /// An API server takes a moment to follow an edit, and until then would store the old version.
    pub async fn served_resource(&self, client: &Client, known: &ApiResource) -> Result<ApiResource> {
        let storage = self.storage_version();
        let version =
            self.versions("served").find(|version| *version == storage).or(self.versions("served").next());
        let version = version.with_context(|| format!("no version of {known} is served"))?;
        let stored_as = discovery::api_version(&known.group, storage);
        let mut wait = Wait::up_to(SERVED_TIMEOUT);
        loop {
            let resources = discovery::resources_in(client, &known.group, version).await?;
            let current = resources.into_iter().find(|resource| {
                resource.plural == known.plural
                    && resource.is_stored_as(&stored_as, &resource.kind) != Some(false)
            });
            match current {
                Some(resource) => return Ok(resource),
                None => wait.pause(format_args!("the API server to store {known} as {storage}")).await?,
            }
        }
    }

    pub async fn has_changed(&self, client: &Client) -> Result<bool> {
        Ok(self.if_unchanged(client).await?.is_none())
    }

    /// Leaves only the storage version in `.status.storedVersions`. False if the definition has changed.
    pub async fn drop_old_versions(&self, client: &Client) -> Result<bool> {
        let mut wait = Wait::up_to(SERVED_TIMEOUT);
        while let Some(now) = self.if_unchanged(client).await? {
            let only_storage = json!([self.storage_version()]);
            if now["status"]["storedVersions"] == only_storage {
                return Ok(true);
            }
            let patch = json!({
                "metadata": {"resourceVersion": now["metadata"]["resourceVersion"]},
                "status": {"storedVersions": only_storage},
            });
            match client.patch(&self.address.named("status"), &patch).await {
                Err(error) if ApiError::status_of(&error) == Some(StatusCode::CONFLICT) => {
                    wait.pause("others to stop writing to the CRD").await?;
                }
                result => return result.map(|_| true),
            }
        }
        Ok(false)
    }

    /// The generation also shows a storage version that was changed and changed back.
    async fn if_unchanged(&self, client: &Client) -> Result<Option<Value>> {
        let identity =
            |object: &Value| (kube::uid_of(object).to_owned(), object["metadata"]["generation"].as_i64());
        Ok(client.get(&self.address).await?.filter(|now| identity(now) == identity(&self.object)))
    }
}
