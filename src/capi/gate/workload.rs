//! An administrator's client for the cluster that is being moved. Its key is kept only in memory.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::kube::{Client, Resource};
use clients::pki::Authority;
use planner::gate::Cluster;
use planner::stored_format::Stored;
use serde_json::Value;

use super::management::Management;
use super::retrying::{RetryingClient, with_retries};
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::{LEGACY_ENDPOINT_ANNOTATION, SecretPurpose};
use crate::handoff::cluster::api;
use crate::handoff::cluster::config_map::ConfigMapId;

const TIMEOUT: Duration = Duration::from_secs(15);
/// Short, because an API server that has lost its etcd hangs, and the next connection may reach a healthy one.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(4);
const NO_ENDPOINT: &str = "the Cluster has no controlPlaneEndpoint yet";

/// A new control-plane endpoint has no backend before a handoff or after an abort, so the legacy one is tried too.
pub struct WorkloadCluster {
    pub ca: Authority,
    pub endpoint: Option<ApiEndpoint>,
    /// `None` if it is unknown, or is the same as `endpoint`.
    pub legacy_endpoint: Option<ApiEndpoint>,
    /// The client that answered last, and when its certificate was signed.
    current: RefCell<Option<(Client, Instant)>>,
}

impl WorkloadCluster {
    pub async fn of(management: &Management, cluster: &Cluster) -> Result<Self> {
        let endpoint = ApiEndpoint::of(&cluster.spec.control_plane_endpoint);
        let ca = management.authority(SecretPurpose::Ca).await?;
        let mut workload = Self::at(ca, endpoint);
        workload.learn_legacy_endpoint(cluster.annotation(LEGACY_ENDPOINT_ANNOTATION));
        Ok(workload)
    }

    pub fn at(ca: Authority, endpoint: Option<ApiEndpoint>) -> Self {
        Self { ca, endpoint, legacy_endpoint: None, current: RefCell::default() }
    }

    pub fn learn_legacy_endpoint(&mut self, endpoint: Option<&str>) {
        let endpoint =
            endpoint.and_then(|it| it.parse().ok()).filter(|it| Some(it) != self.endpoint.as_ref());
        self.legacy_endpoint = endpoint.or(self.legacy_endpoint.take());
    }

    /// A client for the Cluster's own endpoint, which is the only one that Cluster API will use.
    pub fn at_own_endpoint(&self) -> Result<RetryingClient> {
        Ok(RetryingClient(
            self.client_of(self.endpoint.as_ref().context(NO_ENDPOINT)?)?.with_timeout(TIMEOUT),
        ))
    }

    pub fn client_of(&self, endpoint: &ApiEndpoint) -> Result<Client> {
        let server =
            format!("https://{endpoint}").parse().with_context(|| format!("{endpoint} is no address"))?;
        Ok(Client::new(api::as_admin(&self.ca, server)?).with_timeout(BRIEF_TIMEOUT))
    }

    pub async fn get(&self, object: &Resource) -> Result<Option<Value>> {
        self.ask(async |api| api.get(object).await).await
    }

    /// `None` unless the ConfigMap is there, and signed.
    pub async fn read<T: Stored>(&self, config_map_id: ConfigMapId<'_>) -> Result<Option<T>> {
        config_map_id.read(&self.get(&config_map_id.address()).await?.unwrap_or_default(), self.ca.bundle())
    }

    /// Sends `request` to whichever endpoint answers. It is retried, so it must be idempotent.
    pub async fn ask<T>(&self, request: impl AsyncFn(Client) -> Result<T>) -> Result<T> {
        with_retries(async || request(self.client().await?).await.inspect_err(|_| drop(self.current.take())))
            .await
    }

    async fn client(&self) -> Result<Client> {
        let current = self.current.borrow().clone();
        if let Some((client, _)) = current.filter(|(_, signed)| signed.elapsed() < api::LIFETIME / 2) {
            return Ok(client);
        }
        let clients = self.endpoint.iter().chain(&self.legacy_endpoint).map(|it| self.client_of(it));
        let client = match clients.collect::<Result<Vec<_>>>()?.as_slice() {
            [] => anyhow::bail!(NO_ENDPOINT),
            [only] => only.clone(),
            both => api::first_ready(both).await?,
        };
        self.current.replace(Some((client.clone(), Instant::now())));
        Ok(client)
    }
}
