//! An administrator's client for the cluster that is being moved. Its key is kept only in memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::kube::{Client, Resource};
use clients::pki::{Authority, Certificate};
use futures::future::select_ok;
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
    clients: AdminClients,
    /// The endpoint that answered last.
    current: RefCell<Option<ApiEndpoint>>,
}

/// The client of each endpoint, kept so that its certificate and its connections serve again.
#[derive(Clone, Default)]
pub struct AdminClients(Rc<RefCell<BTreeMap<String, AdminClient>>>);

struct AdminClient {
    client: Client,
    cas: Vec<Certificate>,
    signed: Instant,
}

impl AdminClients {
    /// After a failure, since the connections may all lead to one API server that hangs.
    pub fn forget(&self) {
        self.0.borrow_mut().clear();
    }
}

impl WorkloadCluster {
    pub async fn of(management: &Management, cluster: &Cluster) -> Result<Self> {
        let endpoint = ApiEndpoint::of(&cluster.spec.control_plane_endpoint);
        let ca = management.authority(SecretPurpose::Ca).await?;
        let mut workload = Self { clients: management.admin_clients.clone(), ..Self::at(ca, endpoint) };
        workload.learn_legacy_endpoint(cluster.annotation(LEGACY_ENDPOINT_ANNOTATION));
        Ok(workload)
    }

    pub fn at(ca: Authority, endpoint: Option<ApiEndpoint>) -> Self {
        Self {
            ca,
            endpoint,
            legacy_endpoint: None,
            clients: AdminClients::default(),
            current: RefCell::default(),
        }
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
        let (mut known, url) = (self.clients.0.borrow_mut(), format!("https://{endpoint}"));
        let is_usable =
            |it: &&AdminClient| it.cas == self.ca.bundle() && it.signed.elapsed() < api::LIFETIME / 2;
        if let Some(it) = known.get(&url).filter(is_usable) {
            return Ok(it.client.clone());
        }
        let server = url.parse().with_context(|| format!("{endpoint} is no address"))?;
        let client = Client::new(api::as_admin(&self.ca, server)?).with_timeout(BRIEF_TIMEOUT);
        known.insert(
            url,
            AdminClient { client: client.clone(), cas: self.ca.bundle().into(), signed: Instant::now() },
        );
        Ok(client)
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
        let start_anew = |_: &_| {
            self.current.take();
            self.clients.forget();
        };
        with_retries(async || async { request(self.client().await?).await }.await.inspect_err(start_anew))
            .await
    }

    async fn client(&self) -> Result<Client> {
        let is_ready = async |endpoint: &ApiEndpoint| {
            api::require_ready(&self.client_of(endpoint)?).await.map(|()| endpoint.clone())
        };
        let current = self.current.borrow().clone();
        let endpoint = match (current, &self.endpoint, &self.legacy_endpoint) {
            (Some(current), ..) => current,
            (_, Some(own), Some(legacy)) => {
                select_ok([own, legacy].map(|it| Box::pin(is_ready(it)))).await?.0
            }
            (_, own, legacy) => own.clone().or(legacy.clone()).context(NO_ENDPOINT)?,
        };
        self.client_of(self.current.borrow_mut().insert(endpoint))
    }
}
