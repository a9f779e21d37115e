//! Rides out errors that pass in a moment, such as the 429 of an API server that has just started.

use std::time::{Duration, Instant};

use anyhow::Result;
use http::StatusCode;
use serde_json::Value;

use crate::kube::{ApiError, Client, Resource};
use crate::transient;

const MOMENT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(500);

/// `attempt` must be safe to repeat, since only its answer may have been lost.
pub async fn patiently<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(error) if transient::may_pass(&error) && started.elapsed() < MOMENT => {
                tracing::debug!("trying again: {error:#}");
                tokio::time::sleep(PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}

#[derive(Clone)]
pub struct PatientClient(pub Client);

impl PatientClient {
    pub async fn get(&self, object: &Resource) -> Result<Option<Value>> {
        patiently(async || self.0.get(object).await).await
    }

    pub async fn list(&self, collection: &Resource, query: &[(&str, &str)]) -> Result<Vec<Value>> {
        patiently(async || self.0.list(collection, query).await).await
    }

    pub async fn create_unless_present(&self, collection: &Resource, object: &Value) -> Result<()> {
        patiently(async || match self.0.create(collection, object).await {
            Err(error) if ApiError::status_of(&error) == Some(StatusCode::CONFLICT) => Ok(()),
            outcome => outcome.map(drop),
        })
        .await
    }

    pub async fn patch(&self, object: &Resource, patch: &Value) -> Result<()> {
        patiently(async || self.0.patch(object, patch).await.map(drop)).await
    }

    pub async fn delete(&self, object: &Resource, uid: &str) -> Result<()> {
        patiently(async || self.0.delete(object, Some(uid)).await.map(drop)).await
    }
}
