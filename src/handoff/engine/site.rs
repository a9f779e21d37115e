//! Where a run takes place: its ways to etcd and to the API servers, and this machine's memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::logbook::{self, Logbook};
use crate::etcd::{Cluster, Endpoint, View};
use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::kubeadm_objects::{self, Ledger};
use crate::handoff::cluster::objects::Objects;
use crate::handoff::cluster::presence::Presence;
use crate::handoff::machine::{kept_record, state_file};
use crate::handoff::model::annex::Found;
use crate::handoff::model::facts::{Facts, Orders, Progress};
use crate::handoff::model::group::PlaceClaim;
use crate::handoff::model::history::Entry;
use crate::handoff::model::kubeadm_run::KubeadmRun;
use crate::handoff::model::observation::{Intent, Shared};
use crate::handoff::model::record::{AttemptId, Phase, Record};
use crate::handoff::model::state::LocalState;
use crate::kube::Client;
use crate::kubeadm::PKI;
use crate::report::Report;

pub const API_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Site<'a> {
    pub report: &'a Report,
    pub cluster: Cluster,
    /// `None` anywhere but on a new machine.
    pub memory: Option<LocalState>,
    /// What `prekubeadm` is to write.
    pub draft: Option<(Record, Found)>,
    /// An abort could not move the removed member's data.
    pub data_stays: bool,
    /// The driver's key, while this run has it.
    pub lead: Option<Presence>,
    pub logbook: Logbook,
    api_clients: RefCell<BTreeMap<SocketAddr, (Instant, Client)>>,
}

/// The cluster of the first machine's handoff. With `keep_in`, the temporary certificate is kept there.
pub fn cluster_of(state: &LocalState, keep_in: Option<&Path>) -> Result<Cluster> {
    let credentials = state_file::etcd_credentials(&state.credentials, &state.kubeadm.pki, keep_in)?;
    // Our own member first: a legacy one whose data was emptied answers under the same cluster ID.
    let endpoints = [&state.node.client_url].into_iter().chain(&state.endpoints).cloned().collect();
    Ok(Cluster::new(endpoints, credentials).expecting(state.cluster_id))
}

fn staying_api_servers(facts: &Facts, record: &Record) -> Vec<SocketAddr> {
    [record.legacy.api_servers.clone(), facts.new_api_servers()].concat()
}

impl<'a> Site<'a> {
    pub fn new(report: &'a Report, cluster: Cluster, memory: Option<LocalState>) -> Self {
        Self {
            report,
            cluster,
            memory,
            draft: None,
            data_stays: false,
            lead: None,
            logbook: Logbook::default(),
            api_clients: RefCell::default(),
        }
    }

    pub fn state(&self) -> Option<&LocalState> {
        self.memory.as_ref()
    }

    pub fn first_machine(&self) -> Result<&LocalState> {
        self.state().context("only a new machine can do this")
    }

    pub fn drains_and_pauses(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| !memory.no_drain_or_pause)
    }

    pub fn remember(&mut self, change: impl FnOnce(&mut LocalState)) -> Result<()> {
        let mut memory = self.memory.clone().context("only a new machine can do this")?;
        change(&mut memory);
        if self.memory.as_ref() == Some(&memory) {
            return Ok(());
        }
        let memory = self.memory.insert(memory);
        match state_file::save(memory) {
            // The record tells a later run as much.
            Err(error) if matches!(memory.intent, Intent::Abort | Intent::Aborted) => {
                self.report.warn(format!("going back all the same: {error:#}"));
                Ok(())
            }
            saved => saved,
        }
    }

    pub fn node_name(&self) -> Result<String> {
        self.state().map_or_else(crate::network::host_name, |state| Ok(state.node.name.clone()))
    }

    /// What this run would add to the log now.
    pub fn log_entry(
        &self,
        (attempt, phase): (AttemptId, Option<Phase>),
        orders: &Orders,
        progress: &Progress,
        view: &View,
    ) -> Result<Entry> {
        let news = self.logbook.news(self.report.warnings(), orders, progress, view);
        Ok(logbook::entry(attempt, self.node_name()?, phase, news))
    }

    pub fn pki(&self) -> PathBuf {
        self.state().map_or(PKI.into(), |state| state.kubeadm.pki.clone())
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        let node = &self.first_machine()?.node;
        let peer = node.peer_urls.iter().find_map(|url| url.parse::<Endpoint>().ok());
        let address = peer.as_ref().and_then(Endpoint::address).unwrap_or(node.address);
        Ok(SocketAddr::new(address, peer.map_or(2380, |peer| peer.port)))
    }

    pub fn local_api(&self) -> Result<Client> {
        self.api_at(self.first_machine()?.node.api_server())
    }

    pub fn api_at(&self, address: SocketAddr) -> Result<Client> {
        let mut cached = self.api_clients.borrow_mut();
        if let Some((_, client)) = cached.get(&address).filter(|(made, _)| made.elapsed() < api::LIFETIME / 2)
        {
            return Ok(client.clone());
        }
        let client = ApiAccess::find(&self.pki())?.client(address, API_TIMEOUT)?;
        cached.insert(address, (Instant::now(), client.clone()));
        Ok(client)
    }

    /// Whichever is first to say that it is ready.
    pub async fn ready_api(&self, addresses: &[SocketAddr]) -> Result<Client> {
        api::first_ready(&ApiAccess::find(&self.pki())?.clients(addresses, API_TIMEOUT)).await
    }

    pub async fn legacy_api(&self, record: &Record) -> Result<Client> {
        self.ready_api(&record.legacy.api_servers).await
    }

    /// This machine's, or among several, any that is ready.
    pub async fn new_api(&self, facts: &Facts) -> Result<Client> {
        match facts.annex.group {
            Some(_) => self.ready_api(&facts.new_api_servers()).await,
            None => self.local_api(),
        }
    }

    pub async fn any_api(&self, facts: &Facts, record: &Record) -> Result<Client> {
        self.ready_api(&staying_api_servers(facts, record)).await
    }

    /// The record as this machine reads it: among several, with itself as the new node.
    pub fn own_record(&self, facts: &Facts) -> Result<Record> {
        let mut record = facts.record().context("there is no record")?.clone();
        if let Some(state) = self.state().filter(|_| facts.is_recorded(self.seat())) {
            record.new_node = state.node.clone();
        }
        Ok(record)
    }

    pub async fn resign(&mut self) {
        if let Some(lead) = self.lead.take() {
            lead.sign_out().await;
        }
    }

    pub fn seat(&self) -> Option<PlaceClaim> {
        self.memory.as_ref()?.seat
    }

    pub fn objects_through_any(&self, facts: &Facts, record: &Record) -> Result<Objects> {
        self.objects(
            facts.shared().context("etcd has no quorum")?,
            record,
            &staying_api_servers(facts, record),
        )
    }

    /// The cluster's objects. `api_servers` are asked for those that are encrypted.
    pub fn objects(&self, shared: &Shared, record: &Record, api_servers: &[SocketAddr]) -> Result<Objects> {
        let api_servers = ApiAccess::find(&self.pki()).map(|access| access.clients(api_servers, API_TIMEOUT));
        Ok(Objects {
            etcd: self.cluster.member(shared.view.source)?,
            prefix: record.legacy.etcd_prefix.clone(),
            api_servers: api_servers.unwrap_or_default(),
        })
    }

    /// What the first machine found, with the runs of kubeadm that `runs` makes of the objects as they are now.
    pub async fn found_with(&self, facts: &Facts, runs: fn(Ledger) -> Vec<KubeadmRun>) -> Result<Found> {
        let record = self.own_record(facts)?;
        let found = facts.annex.found.clone().context("what the first machine found is missing")?;
        let api_servers = [staying_api_servers(facts, &record), vec![record.new_node.api_server()]].concat();
        let objects = self.objects(facts.shared().context("etcd has no quorum")?, &record, &api_servers)?;
        Ok(Found { kubeadm_runs: runs(Ledger::read(&objects, &record, Some(&found)).await?), ..found })
    }

    /// Whether this machine's run of kubeadm has yet to be noted. After its proof, a change may be the operator's.
    pub fn has_unnoted_kubeadm_run(&self, facts: &Facts) -> bool {
        let is_joining = match facts.annex.group.as_ref().zip(self.seat()) {
            Some((group, seat)) => group.place(seat.claim).is_some_and(|own| own.verified_member.is_none()),
            None => facts.record().is_some_and(|record| record.phase == Phase::Joining),
        };
        is_joining && kubeadm_objects::has_open_run(facts.annex.found.as_ref())
    }

    /// What this attempt found: from etcd, or once it has been aborted there, from this machine's copy.
    pub fn as_found(&self, facts: &Facts) -> Result<Option<(Record, Option<Found>)>> {
        let is_ours = |record: &&Record| self.state().is_none_or(|state| state.attempt == record.attempt);
        let Some(record) = facts.record().filter(is_ours) else {
            return kept_record::load(self.first_machine()?.attempt);
        };
        Ok(Some((record.clone(), facts.annex.found.clone().filter(|found| found.attempt == record.attempt))))
    }
}
