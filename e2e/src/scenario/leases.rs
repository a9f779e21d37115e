//! Leases that the lab renews itself: those of fake Nodes, or of a fake operator.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::kube::{Access, Client, Request, Resource, name_of};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::sleep;

use crate::cluster::Legacy;
use crate::{kubelet, wait};

/// So that a stall does not open a connection for each of thousands of Nodes.
const IN_FLIGHT: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(500);

/// When a renewal was acknowledged, each time.
type Renewals = Mutex<Vec<Instant>>;

/// Like a writer, it has a thread of its own. When it is dropped, the renewals end and the objects stay.
pub struct Leases {
    renewals: Arc<[Renewals]>,
    _running: oneshot::Sender<()>,
}

impl Leases {
    /// The Nodes `PREFIX-1` and so on, renewed every 10 s through the endpoint. They have no address for
    /// anyone to call, and no label that would bring kube-proxy's pods.
    pub async fn of_fake_nodes(legacy: &Legacy, prefix: &str, count: usize) -> Result<Self> {
        let (api, nodes) = (legacy.api()?, Resource::new("v1", "nodes"));
        let register = async |number| {
            let metadata = json!({"name": format!("{prefix}-{number}")});
            let node = json!({"metadata": metadata, "status": {"conditions": kubelet::ready()}});
            api.create(&nodes, &node).await.map(|node| kubelet::lease_of(&node))
        };
        let leases = futures::stream::iter(1..=count).map(register).buffered(IN_FLIGHT).try_collect().await?;
        Self::keep(legacy.admin()?, kubelet::node_leases(), leases, Duration::from_secs(10)).await
    }

    /// The Lease `default/NAME`, with client-go's times for a leader election.
    pub async fn of_a_leader(access: Access, name: &str) -> Result<Self> {
        let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 15, "acquireTime": kubelet::now()});
        let lease = json!({"metadata": {"name": name}, "spec": spec});
        let collection = Resource::new("coordination.k8s.io/v1", "leases").within("default");
        Self::keep(access, collection, vec![lease], Duration::from_secs(2)).await
    }

    /// Returns once each has been renewed.
    async fn keep(access: Access, collection: Resource, leases: Vec<Value>, every: Duration) -> Result<Self> {
        let (started, (running, dropped)) = (Instant::now(), oneshot::channel());
        let kept = Self { renewals: leases.iter().map(|_| Mutex::default()).collect(), _running: running };
        let renewals = kept.renewals.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::spawn(move || {
            let api = Client::new(access).with_timeout(TIMEOUT);
            let renewer = &Renewer { api, collection, every, slots: Semaphore::new(IN_FLIGHT) };
            let spacing = every.div_f64(leases.len().max(1) as f64);
            let each = (0..).zip(&leases).zip(&*renewals).map(async |((index, lease), renewals)| {
                sleep(spacing * index).await;
                renewer.keep(lease, renewals).await;
            });
            runtime.block_on(futures::future::select(std::pin::pin!(join_all(each)), dropped));
        });
        kept.all_renewed_after(started).await.map(|_| kept)
    }

    /// Waits until each has been renewed after `moment`, and gives the time when that became so.
    pub async fn all_renewed_after(&self, moment: Instant) -> Result<Instant> {
        let first_after = |renewals: &Renewals| {
            renewals.lock().unwrap_or_else(PoisonError::into_inner).iter().copied().find(|at| *at > moment)
        };
        wait::until("a renewal of every Lease", async || {
            let last = self.renewals.iter().try_fold(moment, |last, it| Some(last.max(first_after(it)?)));
            last.context("some are not renewed")
        })
        .await
    }
}

/// Who holds the Lease of a control plane's component. Empty if nobody does.
pub async fn leader_of(api: &Client, component: &str) -> Result<String> {
    let lease = Resource::new("coordination.k8s.io/v1", "leases").within("kube-system").named(component);
    Ok(api.get(&lease).await?.unwrap_or_default()["spec"]["holderIdentity"].as_str().unwrap_or("").into())
}

struct Renewer {
    api: Client,
    collection: Resource,
    every: Duration,
    slots: Semaphore,
}

impl Renewer {
    async fn keep(&self, lease: &Value, renewals: &Renewals) {
        let mut exists = false;
        loop {
            let slot = self.slots.acquire().await;
            let renewal = json!({"spec": {"renewTime": kubelet::now()}});
            if !exists {
                // If only the answer is lost, the renewal below still succeeds.
                let _ = self.api.create(&self.collection, lease).await;
            }
            let renewed =
                self.api.send(Request::merge_patch(&self.collection.named(name_of(lease)), &renewal)).await;
            drop(slot);
            if renewed.is_ok() {
                exists = true;
                renewals.lock().unwrap_or_else(PoisonError::into_inner).push(Instant::now());
            }
            sleep(if renewed.is_ok() { self.every } else { RETRY }).await;
        }
    }
}
