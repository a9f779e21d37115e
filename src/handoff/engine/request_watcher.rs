//! Watches for requests from the management cluster, for a guardian or for a legacy node's agent.
//!
//! It watches etcd, which stays reachable throughout, and contacts an API server only once there is a request.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use clients::etcd::{Cluster, Connection};
use clients::kube::{name_of, uid_of};
use etcd_client::GetOptions;
use planner::handoff::model::StoredKeys;
use planner::handoff::model::request::{self, Answer, LIFETIME, NAME_START, Request};
use planner::handoff::plan::requests::{self, Role};
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

use super::request_runner::{ApiServers, RequestRunner};
use crate::handoff::cluster::changes::{Changes, IDLE};
use crate::handoff::cluster::config_map::{self, NAMESPACE};
use crate::handoff::cluster::objects::Objects;
use crate::handoff::cluster::{legacy, signed, store};

const POLL_EVERY: Duration = Duration::from_millis(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// How long an answer is kept for a reader that was interrupted.
const KEEP_ANSWERS: Duration = Duration::from_secs(600);
const RECHECK_AFTER: Duration = Duration::from_secs(60);
/// The newest requests are handled first, so a flood of junk delays no real one.
const MOST_IN_A_ROUND: usize = 10;

pub struct WatcherConfig {
    pub role: Role,
    pub node: String,
    pub cluster: Cluster,
    pub pki: PathBuf,
    /// `None` on a new machine, whose record names it.
    pub etcd_prefix: Option<String>,
    /// What this node must add to a command to reach etcd.
    pub arguments: Vec<OsString>,
}

pub struct RequestWatcher {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl RequestWatcher {
    pub fn begin(config: WatcherConfig) -> Self {
        let (stop, stopped) = oneshot::channel();
        let poller = Poller { config, objects: None, tracked: BTreeMap::new(), runners: JoinSet::new() };
        Self { stop, task: tokio::spawn(poller.run(stopped)) }
    }

    /// Waits for the commands under way, one of which may be what has ended this service's work.
    pub async fn end(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

struct Poller {
    config: WatcherConfig,
    objects: Option<Objects>,
    /// The known requests, by name.
    tracked: BTreeMap<String, Tracked>,
    runners: JoinSet<()>,
}

/// What is remembered of a request from one round to the next.
#[derive(Clone)]
struct Tracked {
    first: Instant,
    check_at: Instant,
    /// The revision at which the ConfigMap held no signed request. Its sender signs it a moment after creating it.
    unsigned_revision: Option<i64>,
    /// The UID that this machine has marked as used, and has yet to claim.
    reserved: Option<String>,
    /// The answer's heartbeat counter, and when it last changed.
    beat: Option<(u64, Instant)>,
}

/// What is read once for all the requests of a round.
struct Round {
    etcd: Connection,
    keys: StoredKeys,
    api_servers: ApiServers,
}

impl Poller {
    async fn run(mut self, mut stopped: oneshot::Receiver<()>) {
        let mut changes = Changes::default();
        loop {
            let round = tokio::select! {
                round = async { self.pause(&mut changes).await; self.round().await } => round,
                _ = &mut stopped => break,
            };
            if let Err(error) = round {
                tracing::debug!("cannot look for requests: {error:#}");
                self.objects = None;
            }
            while self.runners.try_join_next().is_some() {}
        }
        self.runners.join_all().await;
    }

    async fn pause(&self, changes: &mut Changes) {
        let Some(objects) = &self.objects else { return tokio::time::sleep(POLL_EVERY).await };
        // Whoever may write ConfigMaps must not set the pace.
        tokio::time::sleep(if self.tracked.len() > MOST_IN_A_ROUND { POLL_EVERY } else { SHORTEST_PAUSE })
            .await;
        let limit = if self.tracked.is_empty() { IDLE } else { POLL_EVERY };
        changes.wait(&objects.etcd, &format!("{}{NAME_START}", directory(objects)), limit).await
    }

    async fn round(&mut self) -> Result<()> {
        let Some(objects) = self.objects().await? else { return Ok(()) };
        let mut due = revisions(&objects).await?;
        self.tracked.retain(|name, _| due.contains_key(name));
        due.retain(|name, revision| self.tracked.get(name).is_none_or(|it| it.is_due(*revision)));
        if due.is_empty() {
            return Ok(());
        }
        let mut due = Vec::from_iter(due);
        due.sort_by_key(|(_, revision)| Reverse(*revision));
        let mut round = self.begin_round(objects).await?;
        for (name, revision) in due.into_iter().take(MOST_IN_A_ROUND) {
            let mut tracked = self.tracked.get(&name).cloned().unwrap_or_else(Tracked::new);
            if let Err(error) = self.consider(&mut round, &name, revision, &mut tracked).await {
                tracing::debug!("leaving {name} alone: {error:#}");
            }
            self.tracked.insert(name, tracked);
        }
        Ok(())
    }

    /// `None` until there is a record to name the prefix.
    async fn objects(&mut self) -> Result<Option<Objects>> {
        if self.objects.is_none() {
            let WatcherConfig { cluster, etcd_prefix, .. } = &mut self.config;
            let etcd = cluster.any_member().await?;
            if etcd_prefix.is_none() {
                *etcd_prefix = store::read(&etcd).await?.record.map(|it| it.legacy.etcd_prefix);
            }
            self.objects =
                etcd_prefix.clone().map(|prefix| Objects { etcd, prefix, api_servers: Vec::new() });
        }
        Ok(self.objects.clone())
    }

    async fn begin_round(&self, objects: Objects) -> Result<Round> {
        let keys = store::read(&objects.etcd).await?;
        let mut addresses = legacy::serving_addresses(&objects).await?;
        if let Some(record) = &keys.record {
            addresses.extend(
                record.group.nodes().map(|node| node.api_server()).chain(record.legacy.api_servers.clone()),
            );
        }
        Ok(Round {
            etcd: objects.etcd,
            keys,
            api_servers: ApiServers::new(self.config.pki.clone(), addresses),
        })
    }

    async fn consider(
        &mut self,
        round: &mut Round,
        name: &str,
        revision: i64,
        tracked: &mut Tracked,
    ) -> Result<()> {
        let api = round.api_servers.client().await?;
        let Some(config_map) = api.get(&config_map::collection().named(name)).await? else { return Ok(()) };
        (tracked.check_at, tracked.unsigned_revision) = (Instant::now() + RECHECK_AFTER, None);

        let cas = signed::trusted_cas(&self.config.pki)?;
        let is_expired = request::age(&config_map, SystemTime::now()).is_some_and(|age| age > LIFETIME);
        // A signed request that cannot be read is kept, since a later release may understand it.
        let is_abandoned =
            match (config_map::request_in(&config_map, &cas)?, config_map::answer_in(&config_map, &cas)?) {
                (_, Some(Answer { beat, .. })) => {
                    tracked.beat.take_if(|(before, _)| *before != beat);
                    tracked.beat.get_or_insert((beat, Instant::now())).1.elapsed() > KEEP_ANSWERS
                }
                (_, None) if is_expired => true,
                (None, None) => {
                    tracked.unsigned_revision = Some(revision);
                    false
                }
                (Some(request), None) => {
                    tracked.check_at = Instant::now();
                    return self.claim(round, &config_map, request, tracked).await;
                }
            };
        if is_abandoned { signed::remove(&api, &config_map).await } else { Ok(()) }
    }

    /// Claims the request and starts its command, if it is this machine's turn and no machine has claimed it
    /// before.
    async fn claim(
        &mut self,
        round: &Round,
        config_map: &Value,
        request: Request,
        tracked: &mut Tracked,
    ) -> Result<()> {
        let (Round { etcd, keys, api_servers }, uid) = (round, uid_of(config_map));
        let WatcherConfig { role, node, pki, arguments, .. } = &self.config;
        if requests::delay(&request.command, *role, keys).is_none_or(|delay| tracked.first.elapsed() < delay)
        {
            return Ok(());
        }
        let ca = signed::own_ca(pki).inspect_err(|error| {
            tracing::warn!("leaving {} to another machine: {error:#}", name_of(config_map));
            tracked.check_at = Instant::now() + RECHECK_AFTER;
        })?;
        // Whoever may update the ConfigMap could remove the answer to replay the request, so its use is recorded
        // in etcd.
        if requests::can_act(&request.command, keys.record.as_ref())
            && tracked.reserved.as_deref() != Some(uid)
        {
            if !store::use_request(etcd, keys.version, uid, node).await? {
                return Ok(());
            }
            tracked.reserved = Some(uid.into());
        }
        let runner = RequestRunner::claim(api_servers.clone(), ca, config_map, request, node).await?;
        tracked.reserved = None;
        self.runners.spawn(runner.run(arguments.clone()));
        Ok(())
    }
}

impl Tracked {
    fn new() -> Self {
        let now = Instant::now();
        Self { first: now, check_at: now, unsigned_revision: None, reserved: None, beat: None }
    }

    fn is_due(&self, revision: i64) -> bool {
        self.check_at <= Instant::now() || self.unsigned_revision.is_some_and(|seen| seen != revision)
    }
}

fn directory(objects: &Objects) -> String {
    format!("{}/configmaps/{NAMESPACE}/", objects.prefix)
}

/// The revision at which each request's ConfigMap last changed, by name.
async fn revisions(objects: &Objects) -> Result<BTreeMap<String, i64>> {
    let directory = directory(objects);
    let options = GetOptions::new().with_prefix().with_keys_only();
    let found = objects.etcd.range(format!("{directory}{NAME_START}"), options).await?;
    let name = |key: &[u8]| String::from_utf8_lossy(&key[directory.len()..]).into_owned();
    Ok(found.kvs().iter().map(|entry| (name(entry.key()), entry.mod_revision())).collect())
}
