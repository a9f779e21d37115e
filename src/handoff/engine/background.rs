//! A guardian's background tasks in a handoff to several machines. They run even while a command has the lock.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::Connection;
use clients::kube::Client;
use clients::transient;
use planner::handoff::model::{LocalState, Place, ProgressConfigMap, Record};
use tokio::task::JoinHandle;

use super::host::{self, API_TIMEOUT};
use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::changes::Changes;
use crate::handoff::cluster::{config_map, pause_all, signed, store};
use crate::handoff::machine::state_file;

const AFTER_A_FAILURE: Duration = Duration::from_millis(500);
/// How often to compare the progress ConfigMap, which someone else may overwrite or delete.
const CHECK_EVERY: Duration = Duration::from_secs(10);

pub struct BackgroundTasks {
    publisher: ProgressPublisher,
    tasks: [JoinHandle<()>; 2],
}

impl BackgroundTasks {
    pub fn begin(state: &LocalState) -> Self {
        let publisher = ProgressPublisher {
            state: state.clone(),
            etcd: None,
            api: None,
            published: None,
            has_warned: false,
        };
        Self {
            tasks: [tokio::spawn(publisher.clone().run()), tokio::spawn(pause_on_request(state.clone()))],
            publisher,
        }
    }

    /// Publishes how the handoff has ended.
    pub async fn end(mut self) {
        let _ = tokio::time::timeout(API_TIMEOUT, self.publisher.publish()).await;
    }
}

impl Drop for BackgroundTasks {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}

async fn own_member(state: &LocalState) -> Result<Connection> {
    Ok(host::cluster_of(state, None)?.connect(&state.node.client_url).await?)
}

async fn pause_on_request(state: LocalState) {
    let api_server = || {
        let is_forbidden = state_file::load().is_ok_and(|state| state.is_some_and(|it| it.no_drain_or_pause));
        (!is_forbidden).then(|| state.node.api_server())
    };
    loop {
        let answering = async {
            pause_all::answer_requests(&own_member(&state).await?, &state.node.name, api_server).await
        };
        if let Err(error) = answering.await {
            tracing::debug!("cannot watch for a pause: {error:#}");
        }
        tokio::time::sleep(AFTER_A_FAILURE).await;
    }
}

/// Keeps the progress ConfigMap up to date. It writes through this machine's own API server, which an abort
/// stops before it deletes that ConfigMap.
#[derive(Clone)]
struct ProgressPublisher {
    state: LocalState,
    etcd: Option<Connection>,
    /// With the time at which its certificate was made.
    api: Option<(Client, Instant)>,
    /// The progress in the ConfigMap, and when that was last confirmed.
    published: Option<(ProgressConfigMap, Instant)>,
    has_warned: bool,
}

impl ProgressPublisher {
    async fn run(mut self) {
        let mut changes = Changes::default();
        loop {
            match (self.publish().await, &self.etcd) {
                (Ok(()), Some(etcd)) => changes.wait(etcd, store::PREFIX, CHECK_EVERY).await,
                (outcome, _) => {
                    tracing::debug!("cannot publish the progress: {outcome:?}");
                    self.etcd = None;
                    tokio::time::sleep(AFTER_A_FAILURE).await;
                }
            }
        }
    }

    async fn publish(&mut self) -> Result<()> {
        self.published.take_if(|(_, seen)| seen.elapsed() >= CHECK_EVERY);
        if self.read().await?.is_none_or(|due| self.published.as_ref().is_some_and(|(it, _)| *it == due)) {
            return Ok(());
        }
        let api = self.api()?;
        // Reading the ConfigMap before etcd, and writing it only if unchanged, keeps an older state from replacing
        // a newer one.
        let current = api.get(&config_map::PROGRESS.address()).await?;
        let Some(due) = self.read().await? else { return Ok(()) };
        let pki = &self.state.kubeadm.pki;
        let write = async {
            signed::write_over(&api, &signed::own_ca(pki)?, &config_map::of_progress(&due)?, current).await
        };
        match write.await {
            Err(error) if transient::may_pass(&error) => return Err(error),
            Err(error) if !self.has_warned => {
                tracing::warn!("the progress cannot be published, so no further machine may come: {error:#}");
                self.has_warned = true;
            }
            Err(_) => {}
            Ok(_) => (self.published, self.has_warned) = (Some((due, Instant::now())), false),
        }
        Ok(())
    }

    fn api(&mut self) -> Result<Client> {
        if let Some((client, _)) = self.api.as_ref().filter(|(_, made)| made.elapsed() < api::LIFETIME / 2) {
            return Ok(client.clone());
        }
        let client =
            ApiAccess::find(&self.state.kubeadm.pki)?.client(self.state.node.api_server(), API_TIMEOUT)?;
        Ok(self.api.insert((client, Instant::now())).0.clone())
    }

    /// The progress to publish. `None` unless this machine has been verified, and still has its place.
    async fn read(&mut self) -> Result<Option<ProgressConfigMap>> {
        let etcd = match &self.etcd {
            Some(etcd) => etcd,
            None => self.etcd.insert(own_member(&self.state).await?),
        };
        let keys = store::read(etcd).await?;
        let is_proven =
            |it: &&Record| it.place_in(self.state.attempt, self.state.claim()).is_some_and(Place::is_proven);
        Ok(keys.record.as_ref().filter(is_proven).map(|record| ProgressConfigMap::of(record, &keys)))
    }
}
