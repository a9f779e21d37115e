//! How much could fail at each moment of a move, measured on the members and the API servers themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, TryRecvError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clients::etcd::{Cluster, Endpoint, MemberId, View, quorum};
use clients::kube::{Access, Client, Request, Resource};
use futures::future::join_all;

use crate::cluster::Legacy;

const SAMPLE_EVERY: Duration = Duration::from_millis(200);
/// Longer than an API server stands still while leadership moves.
const API_TIMEOUT: Duration = Duration::from_secs(3);

/// Like a writer, it has a thread of its own. It ends when it is dropped.
pub struct Gauge {
    running: mpsc::Sender<()>,
    thread: JoinHandle<Vec<Sample>>,
}

#[derive(Debug, Clone)]
pub struct Margins {
    /// Healthy voters minus quorum, at the worst moment. Below zero, etcd had stopped.
    pub fewest_failures_tolerated: isize,
    pub fewest_api_servers: usize,
    /// Each size that was seen, in order. One that lasted only a moment may be missing.
    pub voters: Vec<usize>,
}

struct Sample {
    voters: usize,
    failures_tolerated: isize,
    api_servers: usize,
}

struct Sampler {
    etcd: Cluster,
    admin: Access,
    /// By host: the legacy control planes, and every machine that has had a voter.
    api_servers: BTreeMap<String, Client>,
    ailing: BTreeSet<MemberId>,
}

impl Margins {
    /// The fifth invariant, for a move to so many `machines` in which nothing failed.
    pub fn ensure_never_weaker(&self, legacy: &Legacy, machines: usize) -> Result<()> {
        let at_the_start = (legacy.etcd.len() - 1) / 2;
        ensure!(self.fewest_failures_tolerated >= at_the_start.cast_signed(), "etcd was weakened: {self}");
        // While switched, only the machines of the hold serve.
        let due = legacy.control_planes.len().min(super::hold::size_of_a_hold(legacy, machines));
        ensure!(self.fewest_api_servers >= due, "fewer than {due} API servers were ready: {self}");
        Ok(())
    }
}

impl Gauge {
    pub fn start(legacy: &Legacy) -> Result<Self> {
        let (etcd, admin) = (legacy.etcd_cluster(&[])?, legacy.admin()?);
        let mut sampler = Sampler { etcd, admin, api_servers: BTreeMap::new(), ailing: BTreeSet::new() };
        for machine in &legacy.control_planes {
            sampler.watch_api_server(machine.address().to_string())?;
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (running, stopped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            runtime.block_on(async {
                let mut samples = Vec::new();
                while stopped.try_recv() == Err(TryRecvError::Empty) {
                    let unreachable = Sample { voters: 0, failures_tolerated: -1, api_servers: 0 };
                    samples.push(sampler.sample().await.unwrap_or(unreachable));
                    tokio::time::sleep(SAMPLE_EVERY).await;
                }
                samples
            })
        });
        Ok(Self { running, thread })
    }

    pub fn stop(self) -> Result<Margins> {
        drop(self.running);
        let samples = self.thread.join().ok().context("the gauge panicked")?;
        ensure!(!samples.is_empty(), "the gauge took no sample");
        let mut voters: Vec<_> = samples.iter().map(|sample| sample.voters).collect();
        voters.dedup();
        Ok(Margins {
            fewest_failures_tolerated: samples.iter().map(|it| it.failures_tolerated).min().unwrap_or(-1),
            fewest_api_servers: samples.iter().map(|it| it.api_servers).min().unwrap_or(0),
            voters,
        })
    }
}

impl Sampler {
    async fn sample(&mut self) -> Result<Sample> {
        let view = self.etcd.view().await?;
        for url in view.voters().flat_map(|voter| voter.member.client_urls.first()) {
            self.watch_api_server(url.parse::<Endpoint>()?.host())?;
        }
        let is_ready = async |api: &Client| api.send(Request::get(&Resource::path("/readyz"))).await;
        let answers = join_all(self.api_servers.values().map(is_ready)).await;
        let voters = view.voters().count();
        Ok(Sample {
            voters,
            failures_tolerated: (voters - self.down_in(&view)).cast_signed() - quorum(voters).cast_signed(),
            api_servers: answers.iter().flatten().count(),
        })
    }

    /// One bad answer is no failure: it may come in a leader move, or from a member removed since the list was read.
    fn down_in(&mut self, view: &View) -> usize {
        let ailing = view.voters().filter(|voter| !voter.is_healthy()).map(|voter| voter.member.id).collect();
        std::mem::replace(&mut self.ailing, ailing).intersection(&self.ailing).count()
    }

    fn watch_api_server(&mut self, host: String) -> Result<()> {
        let server = format!("https://{host}:6443").parse()?;
        let client = || Client::new(Access { server, ..self.admin.clone() }).with_timeout(API_TIMEOUT);
        self.api_servers.entry(host).or_insert_with(client);
        Ok(())
    }
}

impl std::fmt::Display for Margins {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { fewest_failures_tolerated: failures, fewest_api_servers: servers, voters } = self;
        write!(
            f,
            "voters {voters:?}; fewest failures tolerated {failures}, fewest ready API servers {servers}"
        )
    }
}
