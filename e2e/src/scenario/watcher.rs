//! Follows the writers' ConfigMaps as a controller does: it resumes a broken watch, and lists again after a 410.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clients::kube::{ApiError, Client, Request, items, name_of};
use http::StatusCode;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::task::JoinHandle;

use crate::wait;
use crate::writer::{LABEL, Writes, config_maps};

pub struct Watcher {
    seen: Arc<Mutex<Seen>>,
    task: JoinHandle<()>,
}

#[derive(Debug, Default, Clone)]
pub struct Watched {
    pub resumes: usize,
    pub relists: usize,
    /// Acknowledged writes that neither an event nor a list showed.
    pub missed: Vec<String>,
    /// From the acknowledgement of a write to its event.
    pub longest_delay: Duration,
}

#[derive(Default)]
struct Seen {
    /// When each was first seen.
    names: BTreeMap<String, Instant>,
    /// None when the API server has said that it is too old.
    version: Option<String>,
    counts: Watched,
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watcher {
    pub async fn start(api: Client) -> Result<Self> {
        let (api, seen) = (api.with_timeout(Duration::from_secs(3600)), Arc::<Mutex<Seen>>::default());
        list(&api, &seen).await?;
        let shared = seen.clone();
        let task = tokio::spawn(async move {
            loop {
                let version = lock(&shared).version.clone();
                if let Some(version) = version {
                    let ended = watch(&api, &shared, &version).await;
                    if ended.is_err_and(|error| ApiError::status_of(&error) == Some(StatusCode::GONE)) {
                        lock(&shared).version = None;
                    }
                } else if list(&api, &shared).await.is_ok() {
                    lock(&shared).counts.relists += 1;
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Ok(Self { seen, task })
    }

    /// Gives the watch time to catch up with `writes` first.
    pub async fn stop(self, writes: &[&Writes]) -> Result<Watched> {
        let missed = || {
            let seen = lock(&self.seen);
            let names = seen.names.keys().map(String::as_str).collect();
            writes.iter().flat_map(|writes| writes.missing_from(&names)).collect::<Vec<_>>()
        };
        let _ = wait::until("the watch", async || missed().is_empty().then_some(()).context("behind")).await;
        let (missed, seen) = (missed(), lock(&self.seen));
        let all = writes.iter().flat_map(|writes| &writes.0).filter(|write| write.error.is_none());
        let delays = all.filter_map(|write| Some(*seen.names.get(&write.name)? - (write.sent + write.took)));
        let (longest_delay, counts) = (delays.max().unwrap_or_default(), seen.counts.clone());
        // The first watch is no resumption.
        Ok(Watched { missed, longest_delay, resumes: counts.resumes.saturating_sub(1), ..counts })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn version_of(object: &Value) -> Option<String> {
    object["metadata"]["resourceVersion"].as_str().map(Into::into)
}

async fn list(api: &Client, seen: &Mutex<Seen>) -> Result<()> {
    let list: Value = api.json(Request::get(&config_maps()).query(&[("labelSelector", LABEL)])).await?;
    let mut seen = lock(seen);
    for object in items(&list["items"]) {
        seen.names.entry(name_of(object).into()).or_insert_with(Instant::now);
    }
    seen.version = version_of(&list);
    Ok(())
}

async fn watch(api: &Client, seen: &Mutex<Seen>, version: &str) -> Result<()> {
    let query = [("labelSelector", LABEL), ("watch", "true"), ("resourceVersion", version)];
    let mut response = api.stream(Request::get(&config_maps()).query(&query)).await?;
    lock(seen).counts.resumes += 1;
    let mut pending = Vec::new();
    while let Some(frame) = response.frame().await {
        pending.extend_from_slice(&frame?.into_data().unwrap_or_default());
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
            let event: Value = serde_json::from_slice(pending.drain(..=end).as_slice())?;
            let (object, mut seen) = (&event["object"], lock(seen));
            if object["code"] == 410 {
                seen.version = None;
            }
            ensure!(event["type"] != "ERROR", "{object}");
            seen.names.entry(name_of(object).into()).or_insert_with(Instant::now);
            seen.version = version_of(object);
        }
    }
    Ok(())
}
