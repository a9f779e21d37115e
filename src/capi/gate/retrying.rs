//! Retries transient errors, such as the 429 of an API server that has just started.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::kube::{ApiError, Client, Resource};
use clients::transient;
use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use serde::de::DeserializeOwned;
use serde_json::Value;

const RETRY_FOR: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(500);

/// `attempt` must be idempotent, since it may have succeeded and only lost its response.
pub async fn with_retries<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(error) if transient::may_pass(&error) && started.elapsed() < RETRY_FOR => {
                tracing::debug!("trying again: {error:#}");
                tokio::time::sleep(PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}

/// Turns an error with this status into `Ok(false)`, and success into `Ok(true)`.
pub fn tolerate_status<T>(status: StatusCode, outcome: Result<T>) -> Result<bool> {
    match outcome {
        Err(error) if ApiError::status_of(&error) == Some(status) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    ApiError::status_of(error) == Some(StatusCode::FORBIDDEN)
}

#[derive(Clone)]
pub struct RetryingClient(pub Client);

impl RetryingClient {
    pub async fn get<T: DeserializeOwned>(&self, object: &Resource) -> Result<Option<T>> {
        with_retries(async || self.0.get_as(object).await).await
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        collection: &Resource,
        query: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        with_retries(async || self.0.list_as(collection, query).await).await
    }

    /// The versions in which the API server serves this group.
    pub async fn versions_of(&self, group: &str) -> Result<Vec<String>> {
        let group: APIGroup = self.get(&Resource::path("/apis").named(group)).await?.unwrap_or_default();
        Ok(group.versions.into_iter().map(|it| it.version).collect())
    }

    pub async fn create_unless_present(&self, collection: &Resource, object: &Value) -> Result<()> {
        with_retries(async || tolerate_status(StatusCode::CONFLICT, self.0.create(collection, object).await))
            .await
            .map(drop)
    }

    pub async fn patch(&self, object: &Resource, patch: &Value) -> Result<()> {
        with_retries(async || self.0.patch(object, patch).await).await.map(drop)
    }

    pub async fn delete(&self, object: &Resource, uid: &str) -> Result<()> {
        with_retries(async || self.0.delete(object, Some(uid)).await).await.map(drop)
    }
}
