//! A CustomResourceDefinition, as it was when a pass over its objects began.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::discovery::{self, ApiResource};
use clients::kube::{ApiError, Client, Resource};
use clients::progress::Wait;
use http::StatusCode;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::json;

const SERVED_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Definition {
    address: Resource,
    crd: CustomResourceDefinition,
}

impl Definition {
    /// `None` for a built-in or aggregated resource.
    pub async fn of(client: &Client, resource: &ApiResource) -> Result<Option<Self>> {
        if !resource.group.contains('.') {
            return Ok(None);
        }
        let address = Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions")
            .named(&resource.to_string());
        let crd = client.get_as(&address).await?;
        Ok(crd.map(|crd| Self { address, crd }))
    }

    pub fn storage_version(&self) -> &str {
        self.crd.spec.versions.iter().find(|version| version.storage).map_or("", |version| &version.name)
    }

    pub fn stored_versions(&self) -> &[String] {
        self.crd.status.as_ref().and_then(|status| status.stored_versions.as_deref()).unwrap_or_default()
    }

    /// The resource in its storage version if that is served, so that no conversion can lose a field.
    /// An API server takes a moment to follow an edit, and until then would store the old version.
    pub async fn served_resource(&self, client: &Client, known: &ApiResource) -> Result<ApiResource> {
        let storage = self.storage_version();
        let served = self.crd.spec.versions.iter().filter(|it| it.served).min_by_key(|it| !it.storage);
        let version = &served.with_context(|| format!("no version of {known} is served"))?.name;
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
            let only_storage = [self.storage_version()];
            if now.stored_versions() == only_storage {
                return Ok(true);
            }
            let patch = json!({
                "metadata": {"resourceVersion": now.crd.metadata.resource_version},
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
    async fn if_unchanged(&self, client: &Client) -> Result<Option<Self>> {
        let now: Option<CustomResourceDefinition> = client.get_as(&self.address).await?;
        let then = &self.crd.metadata;
        let now =
            now.filter(|now| now.metadata.uid == then.uid && now.metadata.generation == then.generation);
        Ok(now.map(|crd| Self { address: self.address.clone(), crd }))
    }
}
