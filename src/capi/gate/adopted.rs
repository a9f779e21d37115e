//! The adopted cluster's API, for an administrator whose key is only ever in memory.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::management::Management;
use super::patience::{PatientClient, patiently};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::{LEGACY_ENDPOINT_ANNOTATION, SecretPurpose};
use crate::handoff::cluster::api;
use crate::handoff::cluster::config_map::Slot;
use crate::kube::{Client, Resource};
use crate::pki::{Authority, Certificate};

const TIMEOUT: Duration = Duration::from_secs(15);
/// A connection to an API server that has lost its etcd hangs, and the next may lead to another.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(4);

/// Through whichever endpoint answers. A new one leads nowhere before a handoff, and after an abort.
pub struct Adopted {
    authority: Authority,
    own: Option<ApiEndpoint>,
    legacy: RefCell<Option<ApiEndpoint>>,
    current: RefCell<Option<(Instant, Client)>>,
}

impl Adopted {
    pub async fn of(management: &Management, cluster: &Value) -> Result<Self> {
        let noted = cluster["metadata"]["annotations"][LEGACY_ENDPOINT_ANNOTATION].as_str();
        let adopted = Self {
            authority: management.authority(SecretPurpose::Ca).await?,
            own: ApiEndpoint::of(cluster),
            legacy: RefCell::default(),
            current: RefCell::default(),
        };
        adopted.learn_legacy_endpoint(noted);
        Ok(adopted)
    }

    pub fn learn_legacy_endpoint(&self, endpoint: Option<&str>) {
        if let Some(endpoint) =
            endpoint.and_then(|it| it.parse().ok()).filter(|it| Some(it) != self.own.as_ref())
        {
            self.legacy.replace(Some(endpoint));
        }
    }

    pub fn ca(&self) -> &Authority {
        &self.authority
    }

    /// Those whose signatures count.
    pub fn cas(&self) -> &[Certificate] {
        self.authority.bundle()
    }

    pub fn own_endpoint(&self) -> Option<&ApiEndpoint> {
        self.own.as_ref()
    }

    /// If it is known, and is not the Cluster's.
    pub fn legacy_endpoint(&self) -> Option<ApiEndpoint> {
        self.legacy.borrow().clone()
    }

    /// Only through the Cluster's own endpoint, which is all that Cluster API will have.
    pub fn as_cluster_api_will(&self) -> Result<PatientClient> {
        let endpoint = self.own.as_ref().context("the Cluster has no controlPlaneEndpoint yet")?;
        Ok(PatientClient(self.client_of(endpoint)?.with_timeout(TIMEOUT)))
    }

    pub fn client_of(&self, endpoint: &ApiEndpoint) -> Result<Client> {
        let server =
            format!("https://{endpoint}").parse().with_context(|| format!("{endpoint} is no address"))?;
        Ok(Client::new(api::as_admin(&self.authority, server)?).with_timeout(BRIEF_TIMEOUT))
    }

    pub async fn get(&self, object: &Resource) -> Result<Option<Value>> {
        self.ask(async |api| api.get(object).await).await
    }

    /// `None` unless it is there, and signed.
    pub async fn read<T: DeserializeOwned>(&self, slot: Slot<'_>) -> Result<Option<T>> {
        slot.read(&self.get(&slot.address()).await?.unwrap_or_default(), self.cas())
    }

    /// `question` must be safe to repeat.
    pub async fn ask<T>(&self, question: impl AsyncFn(Client) -> Result<T>) -> Result<T> {
        patiently(async || {
            let answer = question(self.client().await?).await;
            answer.inspect_err(|_| drop(self.current.take()))
        })
        .await
    }

    async fn client(&self) -> Result<Client> {
        let current = self.current.borrow().clone();
        if let Some((_, client)) = current.filter(|(made, _)| made.elapsed() < api::LIFETIME / 2) {
            return Ok(client);
        }
        let endpoints = self.own.clone().into_iter().chain(self.legacy_endpoint());
        let clients = endpoints.map(|endpoint| self.client_of(&endpoint)).collect::<Result<Vec<_>>>()?;
        let client = match clients.as_slice() {
            [] => anyhow::bail!("the Cluster has no controlPlaneEndpoint yet"),
            [only] => only.clone(),
            both => api::first_ready(both).await?,
        };
        self.current.replace(Some((Instant::now(), client.clone())));
        Ok(client)
    }
}
