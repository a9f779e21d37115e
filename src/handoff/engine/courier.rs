//! Picks up the requests from the management cluster, for a guardian or for a legacy node's agent.
//!
//! It looks for them in etcd, which it can reach throughout, and goes to an API server only once there is one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

use super::errand::{Errand, Ways};
use crate::etcd::Cluster;
use crate::handoff::cluster::objects::Objects;
use crate::handoff::cluster::{legacy, store};
use crate::handoff::model::config_map::{self, NAMESPACE};
use crate::handoff::model::request::{self, Answer, LIFETIME, NAME_START, Request};
use crate::handoff::plan::pickup::{self, Post};
use crate::kube::uid_of;

const POLL_EVERY: Duration = Duration::from_millis(500);
/// An answer waits this long for a reader that was interrupted.
const KEEP_ANSWERS: Duration = Duration::from_secs(600);
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// Where a courier works.
pub struct Posting {
    pub post: Post,
    pub node: String,
    pub cluster: Cluster,
    pub pki: PathBuf,
    /// `None` on a new machine, whose record names it.
    pub etcd_prefix: Option<String>,
    /// What this node must add to a command to reach etcd.
    pub arguments: Vec<OsString>,
}

pub struct Courier {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Courier {
    pub fn begin(posting: Posting) -> Self {
        let (stop, stopped) = oneshot::channel();
        let rounds = Rounds { posting, objects: None, sightings: BTreeMap::new(), errands: JoinSet::new() };
        Self { stop, task: tokio::spawn(rounds.run(stopped)) }
    }

    /// Waits for the commands under way, one of which may be what has ended this service's work.
    pub async fn end(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}

struct Rounds {
    posting: Posting,
    objects: Option<Objects>,
    /// By the request's name.
    sightings: BTreeMap<String, Sighting>,
    errands: JoinSet<()>,
}

#[derive(Clone, Copy)]
struct Sighting {
    first: Instant,
    look_at: Instant,
    /// The answer's latest beat, and since when it has been that.
    beat: Option<(u64, Instant)>,
}

impl Rounds {
    async fn run(mut self, mut stopped: oneshot::Receiver<()>) {
        while tokio::time::timeout(POLL_EVERY, &mut stopped).await.is_err() {
            let round = tokio::select! {
                round = self.round() => round,
                _ = &mut stopped => break,
            };
            if let Err(error) = round {
                tracing::debug!("cannot look for requests: {error:#}");
                self.objects = None;
            }
            while self.errands.try_join_next().is_some() {}
        }
        self.errands.join_all().await;
    }

    async fn round(&mut self) -> Result<()> {
        let Some(objects) = self.objects().await? else { return Ok(()) };
        let names = objects.names(&format!("configmaps/{NAMESPACE}/{NAME_START}")).await?;
        self.sightings.retain(|name, _| names.contains(name));
        for name in names {
            let now = Instant::now();
            let mut sighting = *self.sightings.entry(name.clone()).or_insert(Sighting {
                first: now,
                look_at: now,
                beat: None,
            });
            if sighting.look_at <= now {
                self.consider(&objects, &name, &mut sighting).await?;
                self.sightings.insert(name, sighting);
            }
        }
        Ok(())
    }

    /// `None` until there is a record to name the prefix.
    async fn objects(&mut self) -> Result<Option<Objects>> {
        if self.objects.is_none() {
            let Posting { cluster, etcd_prefix, .. } = &mut self.posting;
            let source = cluster.view().await?.source;
            let etcd = cluster.member(source)?;
            if etcd_prefix.is_none() {
                *etcd_prefix =
                    store::read_with_annex(&etcd).await?.0.record.map(|it| it.0.legacy.etcd_prefix);
            }
            self.objects =
                etcd_prefix.clone().map(|prefix| Objects { etcd, prefix, api_servers: Vec::new() });
        }
        Ok(self.objects.clone())
    }

    async fn consider(&mut self, objects: &Objects, name: &str, sighting: &mut Sighting) -> Result<()> {
        let (stored, annex) = store::read_with_annex(&objects.etcd).await?;
        let record = stored.record.as_ref().map(|(record, _)| record);
        let mut addresses = legacy::serving_addresses(objects).await?;
        addresses.extend(
            record
                .iter()
                .flat_map(|it| it.legacy.api_servers.iter().copied().chain([it.new_node.api_server()])),
        );
        addresses.extend(annex.group.iter().flat_map(|group| &group.places).map(|it| it.node.api_server()));
        let mut ways = Ways::new(self.posting.pki.clone(), addresses);
        let (api, address) = (ways.client().await?, config_map::collection().named(name));
        let Some(config_map) = api.get(&address).await? else { return Ok(()) };

        let is_expired = request::age(&config_map, SystemTime::now()).is_some_and(|age| age > LIFETIME);
        let is_abandoned = match (Request::of(&config_map), Answer::of(&config_map)) {
            (Ok(request), Ok(None)) if !is_expired => {
                let delay = pickup::delay(
                    &request.order,
                    self.posting.post,
                    record,
                    &annex,
                    stored.guardian_signed_in,
                );
                if delay.is_some_and(|delay| sighting.first.elapsed() >= delay) {
                    let Posting { node, arguments, .. } = &self.posting;
                    let errand = Errand::claim(ways, &config_map, node).await?;
                    self.errands.spawn(errand.run(request, arguments.clone()));
                }
                return Ok(());
            }
            (_, Ok(Some(Answer { beat, .. }))) => {
                sighting.beat.take_if(|(before, _)| *before != beat);
                sighting.beat.get_or_insert((beat, Instant::now())).1.elapsed() > KEEP_ANSWERS
            }
            (Ok(_), Ok(None)) => true,
            // A later release may understand it.
            (Err(error), _) | (_, Err(error)) => {
                tracing::debug!("leaving a request alone: {error:#}");
                false
            }
        };
        sighting.look_at = Instant::now() + LOOK_AGAIN_AFTER;
        if is_abandoned {
            api.delete(&address, Some(uid_of(&config_map))).await?;
        }
        Ok(())
    }
}
