//! A client that writes all the time, and remembers what was acknowledged and how long it waited.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clients::etcd::{Connection, Credentials, Endpoint};
use clients::kube::{Access, Client, Resource, name_of};
use etcd_client::{GetOptions, Txn, TxnOp};
use serde_json::json;

/// The pause between one write's answer and the next write.
pub const PAUSE: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(10);
/// What etcd says of a write that it dropped, and a writer of one that it gave up on.
const TIMED_OUT: &str = "timed out";
const ETCD_PREFIX: &str = "/lab/writes/";
pub const LABEL: &str = "lab-writer";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Connections {
    /// A new one for each write.
    Fresh,
    /// One, for as long as it lasts.
    Kept,
}

/// It has a thread of its own, so that a busy test cannot look like a stall.
pub struct Writer {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Vec<Write>>>,
}

#[derive(Debug, Clone)]
pub struct Write {
    pub name: String,
    pub sent: Instant,
    pub took: Duration,
    pub error: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Writes(pub Vec<Write>);

/// Where the API writer's ConfigMaps go.
pub fn config_maps() -> Resource {
    Resource::new("v1", "configmaps").within("default")
}

impl Writer {
    pub fn to_api(access: Access, connections: Connections) -> Result<Self> {
        let kept = Client::new(access.clone());
        Self::start(async move |name: &str| {
            let client =
                if connections == Connections::Kept { kept.clone() } else { Client::new(access.clone()) };
            let object = json!({"metadata": {"name": name, "labels": {LABEL: "true"}}});
            client.create(&config_maps(), &object).await.map(drop)
        })
    }

    pub fn to_etcd(mut endpoints: Vec<Endpoint>, credentials: Credentials) -> Result<Self> {
        let mut kept = None;
        Self::start(async move |name: &str| {
            let connection = match kept.take() {
                Some(connection) => connection,
                None => {
                    endpoints.rotate_left(1);
                    Connection::new(endpoints.last().context("no endpoint")?, &credentials).await?
                }
            };
            connection
                .txn(Txn::new().and_then([TxnOp::put(format!("{ETCD_PREFIX}{name}"), "", None)]))
                .await?;
            kept = Some(connection);
            Ok(())
        })
    }

    fn start(mut write: impl AsyncFnMut(&str) -> Result<()> + Send + 'static) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let (stopped, id) = (stop.clone(), fastrand::u32(..));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = std::thread::spawn(move || {
            runtime.block_on(async {
                let mut writes = Vec::new();
                let mut last_chance = None;
                loop {
                    let ending = stopped
                        .load(Ordering::Relaxed)
                        .then(|| *last_chance.get_or_insert(Instant::now() + TIMEOUT));
                    let (name, sent) = (format!("write-{id:08x}-{}", writes.len()), Instant::now());
                    let answer = tokio::time::timeout(TIMEOUT, write(&name)).await;
                    let error = answer
                        .unwrap_or_else(|_| Err(anyhow!("{TIMED_OUT}: no answer in {TIMEOUT:?}")))
                        .err();
                    let error = error.map(|error| format!("{error:#}"));
                    let is_last = ending.is_some_and(|deadline| error.is_none() || Instant::now() > deadline);
                    writes.push(Write { name, sent, took: sent.elapsed(), error });
                    if is_last {
                        return writes;
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            })
        });
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Goes on to one more acknowledgement, so that an open stall is counted in full.
    /// Fails if no write at all was acknowledged, since then nothing could be found lost.
    pub fn stop(mut self) -> Result<Writes> {
        self.stop.store(true, Ordering::Relaxed);
        let writes =
            Writes(self.thread.take().and_then(|thread| thread.join().ok()).context("the writer panicked")?);
        ensure!(writes.acknowledged() > 0, "no write was acknowledged: {:?}", writes.0.first());
        Ok(writes)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

impl Writes {
    pub fn acknowledged(&self) -> usize {
        self.0.len() - self.failures().len()
    }

    pub fn failures(&self) -> Vec<&str> {
        self.0.iter().filter_map(|write| write.error.as_deref()).collect()
    }

    pub fn timeouts(&self) -> Vec<&str> {
        self.failures().into_iter().filter(|failure| failure.contains(TIMED_OUT)).collect()
    }

    /// Each wait for an acknowledgement, with its start. One that follows failures includes them.
    pub fn stalls(&self) -> Vec<(Instant, Duration)> {
        let runs = self.0.split_inclusive(|write| write.error.is_none());
        let ends = runs.filter_map(|run| run.first().zip(run.last()));
        ends.map(|(first, last)| (first.sent, last.sent + last.took - first.sent)).collect()
    }

    pub fn longest_stall(&self) -> Duration {
        self.stalls().into_iter().map(|(_, wait)| wait).max().unwrap_or_default()
    }

    /// The longest wait that overlaps this period, at its full length.
    pub fn longest_stall_between(&self, from: Instant, to: Instant) -> Duration {
        let overlapping =
            self.stalls().into_iter().filter(|(start, wait)| *start < to && *start + *wait > from);
        overlapping.map(|(_, wait)| wait).max().unwrap_or_default()
    }

    /// The acknowledged writes of an API writer that this API server does not have.
    pub async fn lost_at(&self, api: &Client) -> Result<Vec<String>> {
        let list = async || api.list(&config_maps(), &[("labelSelector", LABEL)]).await;
        let found = crate::wait::until("the list of writes", list).await?;
        Ok(self.missing_from(&found.iter().map(name_of).collect()))
    }

    /// The acknowledged writes of an etcd writer that this member does not have.
    pub async fn lost_in(&self, member: &Connection) -> Result<Vec<String>> {
        let list =
            async || Ok(member.range(ETCD_PREFIX, GetOptions::new().with_prefix().with_keys_only()).await?);
        let found = crate::wait::until("the list of writes", list).await?;
        let names = found.kvs().iter().filter_map(|pair| pair.key_str().ok()?.strip_prefix(ETCD_PREFIX));
        Ok(self.missing_from(&names.collect()))
    }

    pub fn missing_from(&self, found: &BTreeSet<&str>) -> Vec<String> {
        let lost =
            self.0.iter().filter(|write| write.error.is_none() && !found.contains(write.name.as_str()));
        lost.map(|write| write.name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_spans_failed_writes_and_only_acknowledged_ones_can_be_lost() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let write = |name: &str, at, failed: bool| Write {
            name: name.into(),
            sent: start + ms(at),
            took: ms(10),
            error: failed.then(|| "refused".into()),
        };
        let writes = Writes(vec![
            write("a", 0, false),
            write("b", 60, true),
            write("c", 120, true),
            write("d", 180, false),
        ]);
        assert_eq!(writes.longest_stall(), ms(130));
        assert_eq!(writes.longest_stall_between(start, start + ms(50)), ms(10));
        assert_eq!(writes.missing_from(&BTreeSet::from(["a"])), ["d"]);
    }

    #[test]
    fn a_write_that_the_writer_gives_up_on_counts_as_timed_out() {
        let mut is_first = true;
        let writer =
            Writer::start(
                async move |_: &str| {
                    if std::mem::take(&mut is_first) { std::future::pending().await } else { Ok(()) }
                },
            );
        // It may begin only after the call to stop, and must then still have time for a second write.
        std::thread::sleep(Duration::from_secs(1));
        assert_eq!(writer.unwrap().stop().unwrap().timeouts().len(), 1);
    }
}
