//! The host on which a run takes place: its connections to etcd and to the API servers, and its `state.json`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::etcd::{Cluster, Endpoint, View, endpoints_in};
use clients::kube::Client;
use clients::kubeadm::PKI;
use planner::handoff::model::history::Entry;
use planner::handoff::model::{
    AttemptId, Baseline, EtcdState, Intent, KubeadmRun, LocalState, Phase, Place, Record, RunOptions,
    RunState,
};

use super::log::{self, WrittenLog};
use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::cluster::kubeadm_objects::{self, KubeadmChanges};
use crate::handoff::cluster::leased_key::LeasedKey;
use crate::handoff::cluster::objects::Objects;
use crate::handoff::machine::{kept_record, state_file};
use crate::output::report::Report;

pub const API_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Host<'a> {
    pub report: &'a Report,
    pub cluster: Cluster,
    /// `None` anywhere but on a new machine.
    pub state: Option<LocalState>,
    pub pki: PathBuf,
    /// The record and the baseline that `prekubeadm` is to write.
    pub draft: Option<(Record, Baseline)>,
    /// Whether an abort failed to move the removed member's data aside.
    pub data_stays: bool,
    /// The driver's key, while this run has it.
    pub driver_key: Option<LeasedKey>,
    pub logged: WrittenLog,
    api_clients: RefCell<BTreeMap<SocketAddr, (Instant, Client)>>,
}

/// The cluster of this machine's handoff. With `keep_in`, the temporary certificate is kept there.
pub fn cluster_of(state: &LocalState, keep_in: Option<&Path>) -> Result<Cluster> {
    let credentials = state_file::etcd_credentials(&state.credentials, &state.kubeadm.pki, keep_in)?;
    // Our own member first: a legacy one whose data was emptied answers under the same cluster ID.
    let endpoints = [&state.node.client_url].into_iter().chain(&state.endpoints).cloned().collect();
    Ok(Cluster::new(endpoints, credentials).expecting(state.cluster_id))
}

impl<'a> Host<'a> {
    pub fn new(report: &'a Report, cluster: Cluster, state: Option<LocalState>) -> Self {
        Self {
            report,
            cluster,
            pki: state.as_ref().map_or(PKI.into(), |state| state.kubeadm.pki.clone()),
            state,
            draft: None,
            data_stays: false,
            driver_key: None,
            logged: WrittenLog::default(),
            api_clients: RefCell::default(),
        }
    }

    pub fn new_machine(&self) -> Result<&LocalState> {
        self.state.as_ref().context("only a new machine can do this")
    }

    pub fn update_state(&mut self, change: impl FnOnce(&mut LocalState)) -> Result<()> {
        let mut state = self.state.clone().context("only a new machine can do this")?;
        change(&mut state);
        if self.state.as_ref() == Some(&state) {
            return Ok(());
        }
        let state = self.state.insert(state);
        match state_file::save(state) {
            // An abort must work on a full disk. A later run learns of it from the record.
            Err(error) if matches!(state.intent, Intent::Abort | Intent::Aborted) => {
                self.report.warn(format!("going back all the same: {error:#}"));
                Ok(())
            }
            saved => saved,
        }
    }

    pub fn node_name(&self) -> Result<String> {
        self.state.as_ref().map_or_else(clients::network::host_name, |state| Ok(state.node.name.clone()))
    }

    /// What this run would add to the log now.
    pub fn log_entry(
        &self,
        (attempt, phase): (AttemptId, Option<Phase>),
        options: &RunOptions,
        run: &RunState,
        view: &View,
    ) -> Result<Entry> {
        let additions = self.logged.additions(self.report.warnings(), options, run, view);
        Ok(log::entry(attempt, self.node_name()?, phase, additions))
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        let node = &self.new_machine()?.node;
        let peer = endpoints_in(&node.peer_urls).next();
        let address = peer.as_ref().and_then(Endpoint::address).unwrap_or(node.address);
        Ok(SocketAddr::new(address, peer.map_or(2380, |peer| peer.port)))
    }

    pub fn local_api(&self) -> Result<Client> {
        self.api_at(self.new_machine()?.node.api_server())
    }

    pub fn api_at(&self, address: SocketAddr) -> Result<Client> {
        let mut cached = self.api_clients.borrow_mut();
        if let Some((_, client)) = cached.get(&address).filter(|(made, _)| made.elapsed() < api::LIFETIME / 2)
        {
            return Ok(client.clone());
        }
        let client = ApiAccess::find(&self.pki)?.client(address, API_TIMEOUT)?;
        cached.insert(address, (Instant::now(), client.clone()));
        Ok(client)
    }

    /// Whichever API server at `addresses` is first to say that it is ready.
    pub async fn ready_api(&self, addresses: &[SocketAddr]) -> Result<Client> {
        api::first_ready(&addresses.iter().map(|it| self.api_at(*it)).collect::<Result<Vec<_>>>()?).await
    }

    pub async fn legacy_api(&self, record: &Record) -> Result<Client> {
        self.ready_api(&record.legacy.api_servers).await
    }

    pub async fn new_api(&self, record: &Record) -> Result<Client> {
        self.ready_api(&verified_api_servers(record)).await
    }

    pub async fn any_api(&self, record: &Record) -> Result<Client> {
        self.ready_api(&staying_api_servers(record)).await
    }

    pub fn own_place<'e>(&self, etcd: &'e EtcdState) -> Option<&'e Place> {
        let state = self.state.as_ref()?;
        etcd.keys.record.as_ref()?.place_in(state.attempt, state.claim())
    }

    /// The record, with this machine as its new node if it has a place.
    pub fn own_record(&self, etcd: &EtcdState) -> Result<Record> {
        let record = etcd.keys.record.as_ref().context("there is no record")?;
        let new_node = self.own_place(etcd).map_or(&record.new_node, |own| &own.node).clone();
        Ok(Record { new_node, ..record.clone() })
    }

    pub async fn resign(&mut self) {
        if let Some(key) = self.driver_key.take() {
            key.release().await;
        }
    }

    /// The cluster's objects. This machine's API server, or one that stays, is asked for those that are encrypted.
    pub fn objects(&self, etcd: &EtcdState, record: &Record) -> Result<Objects> {
        let mut api_servers = staying_api_servers(record);
        api_servers
            .extend(self.own_place(etcd).filter(|own| !own.is_proven()).map(|own| own.node.api_server()));
        self.objects_through(&api_servers, etcd, record)
    }

    pub fn objects_through(
        &self,
        api_servers: &[SocketAddr],
        etcd: &EtcdState,
        record: &Record,
    ) -> Result<Objects> {
        let api_servers = ApiAccess::find(&self.pki).map(|access| access.clients(api_servers, API_TIMEOUT));
        Ok(Objects {
            etcd: self.cluster.member(etcd.view.source)?,
            prefix: record.legacy.etcd_prefix.clone(),
            api_servers: api_servers.unwrap_or_default(),
        })
    }

    /// The stored baseline, with its kubeadm runs updated by `runs` from the objects as they are now.
    pub async fn baseline_with(
        &self,
        etcd: &EtcdState,
        runs: fn(KubeadmChanges) -> Vec<KubeadmRun>,
    ) -> Result<Baseline> {
        let record = self.own_record(etcd)?;
        let baseline = etcd.keys.found.clone().context("what the first machine found is missing")?;
        let kubeadm_changes =
            KubeadmChanges::read(&self.objects(etcd, &record)?, &record, Some(&baseline)).await?;
        Ok(Baseline { kubeadm_runs: runs(kubeadm_changes), ..baseline })
    }

    /// Whether the end of this machine's kubeadm run has yet to be recorded. Never once it is verified, since a
    /// later change may be the operator's.
    pub fn has_unnoted_kubeadm_run(&self, etcd: &EtcdState) -> bool {
        self.own_place(etcd).is_some_and(|own| !own.is_proven())
            && kubeadm_objects::has_open_run(etcd.keys.found.as_ref())
    }

    /// This attempt's record and baseline: from etcd, or from this machine's copy once an abort has deleted them.
    pub fn record_and_baseline(&self, etcd: &EtcdState) -> Result<Option<(Record, Option<Baseline>)>> {
        let is_ours =
            |record: &&Record| self.state.as_ref().is_none_or(|state| state.attempt == record.attempt);
        match etcd.keys.record.as_ref().filter(is_ours) {
            Some(record) => Ok(Some((record.clone(), etcd.keys.found_by_this_attempt().cloned()))),
            None => kept_record::load(self.new_machine()?.attempt),
        }
    }
}

fn verified_api_servers(record: &Record) -> Vec<SocketAddr> {
    record.group.verified().map(|place| place.node.api_server()).collect()
}

fn staying_api_servers(record: &Record) -> Vec<SocketAddr> {
    [record.legacy.api_servers.clone(), verified_api_servers(record)].concat()
}
