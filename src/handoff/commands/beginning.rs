//! Begins an attempt: runs the checks, and builds this machine's state and the record from what they read.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clients::clock::timestamp;
use clients::etcd::{Cluster, Endpoint, View, endpoints_in};
use clients::kube::items;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::kubeadm::this_node::normal_prefix;
use clients::{network, random};
use planner::handoff::model::{
    AttemptId, Baseline, Check, EndpointKind, Group, Intent, KubeadmSetup, LocalState, NewNode, Phase, Record,
};
use planner::handoff::plan::entry::{self, Entry};
use planner::stored_format::Stored;

use super::advice;
use super::prekubeadm::Options;
use super::queue::Admitted;
use crate::handoff::checks::{self, Machine, Planned, Subject, preflight};
use crate::handoff::cluster::legacy::{KUBEADM_CONFIG, LegacyCluster};
use crate::handoff::cluster::{access_rules, join_token};
use crate::handoff::machine::config_edit::side_effects;
use crate::handoff::machine::kubeadm_files;
use crate::node::STATE_DIRECTORY;
use crate::output::report::Report;

/// How long the checks' results count as current.
const STILL_CURRENT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error("kubeadm has taken long, so the checks run again")]
pub struct Outdated;

pub struct Beginning<'a> {
    pub path: &'a Path,
    pub config: &'a InitConfig,
    pub options: &'a Options,
    pub endpoints: Vec<Endpoint>,
    /// `None` with `--no-snapshot`.
    pub snapshot_directory: Option<PathBuf>,
    /// Whether kubeadm's preflight checks have passed slowly, as when they pull images. They do not run again.
    pub has_pulled: Cell<bool>,
    /// This machine's earlier attempt, if it stopped before etcd started.
    pub earlier: Option<LocalState>,
    /// The attempts that this machine has been part of, as far as its state file says.
    pub past_attempts: Vec<AttemptId>,
}

impl Beginning<'_> {
    /// Runs the checks. Returns this machine's state, and the record and baseline that the first machine writes.
    pub async fn check(
        &self,
        admitted: Admitted,
        planned: &Planned<'_>,
        cluster: &mut Cluster,
        report: &Report,
    ) -> Result<(LocalState, (Record, Baseline))> {
        let Admitted { view, keys, entry } = admitted;
        let (options, size, waivers) = (self.options, self.options.size(), self.options.skip.waivers());
        let part =
            entry::part(&entry, size, &keys, &self.past_attempts, u32::from_be_bytes(random::bytes()?));
        entry::require_admission(&part, &keys, &waivers)?;
        let (attempt, is_resumed) = (part.attempt, matches!(entry, Entry::Resumed(_)));
        let own_record = keys.record.as_ref().filter(|record| record.attempt == attempt);
        let node = self.new_node(&view)?;
        if let Some(LocalState { node: before, .. }) = self.earlier.as_ref().filter(|_| is_resumed) {
            let abort = advice::abort_command(before, size.is_several());
            report.advise(format!(
                "this machine's handoff has begun: run `{abort}` before you delete the machine"
            ));
            ensure!(
                *before == node,
                "this machine began a handoff as {} at {}, and its name, addresses or endpoint have changed since\n  \
                 fix: run `{abort}`, then this again",
                before.name,
                before.address
            );
        }

        let (pki, prefix) = (self.config.pki(), normal_prefix(self.config.api_server_arg("etcd-prefix")));
        let subject = Subject {
            endpoints: &self.endpoints,
            view: &view,
            record: keys.record.as_ref(),
            members: options.members,
            etcd_prefix: &prefix,
            pki: &pki,
            planned: Some(planned),
            node: None,
            machine: Some(Machine {
                node: &node,
                attempt: own_record.map(|record| record.attempt),
                snapshot_directory: self.snapshot_directory.as_deref().filter(|_| !is_resumed),
            }),
        };
        let (mut findings, legacy) = checks::run(&subject, cluster).await?;
        let waived = Vec::from_iter(waivers.names());
        findings.waive(&waived);
        // kubeadm's preflight runs last, since it may pull images for minutes.
        if findings.refusals.is_empty()
            && !waived.contains(&Check::KubeadmPreflight.into())
            && !self.has_pulled.get()
        {
            let started = Instant::now();
            preflight::of_this_machine(self.config, &node, options.dry_run, &mut findings).await;
            self.has_pulled.set(findings.refusals.is_empty() && started.elapsed() > STILL_CURRENT);
            ensure!(!self.has_pulled.get(), Outdated);
        }
        findings.conclude(report)?;
        let (legacy, _) =
            legacy.context("the legacy cluster's objects cannot be read, and a handoff needs them")?;
        tracing::info!(
            cluster = %view.cluster,
            "the checks pass: etcd cluster {} has {} and {}",
            view.cluster,
            planner::text::count(view.voters().count(), "voter"),
            planner::text::bytes(view.largest_db_bytes())
        );

        let mut endpoints = self.endpoints.clone();
        for url in view.voters().flat_map(|voter| &voter.member.client_urls) {
            let known =
                url.parse().ok().filter(|url: &Endpoint| !url.is_loopback() && !endpoints.contains(url));
            endpoints.extend(known);
        }
        let takes_over_keepalived = match legacy.endpoint() {
            Some((host, _)) => crate::node::keepalived::holds_only(&host).await?,
            None => false,
        };
        let same_cluster = self.earlier.as_ref().filter(|earlier| earlier.cluster_id == view.cluster);
        let state = LocalState {
            format: LocalState::FORMAT,
            attempt,
            intent: Intent::Join,
            was_recorded: is_resumed,
            abort_reason: None,
            cluster_id: view.cluster,
            node,
            endpoints,
            credentials: clients::etcd::absolute(&options.credentials),
            kubeadm: self.kubeadm_setup(&legacy, own_record)?,
            snapshot_directory: self.snapshot_directory.clone(),
            snapshot: same_cluster.and_then(|earlier| earlier.snapshot.clone()),
            learner_timeout_seconds: options.learner_timeout.as_secs().max(1),
            database_bytes: view.largest_db_bytes(),
            waived: waivers.clone(),
            endpoint_kind: takes_over_keepalived.then_some(EndpointKind::Vip),
            no_drain_or_pause: options.api_server.no_drain_or_pause,
            follows: part.earlier_record.as_ref().map(|record| record.attempt),
            retries: part.retries,
            stored_claim: Some(part.claim),
        };
        let draft = self.draft(&state, &view, &legacy);
        let baseline = Baseline {
            format: Baseline::FORMAT,
            attempt,
            takes_over_keepalived,
            kubeadm_runs: Vec::new(),
            access_rules: access_rules::read(&legacy.objects).await?,
            earlier_record: part.earlier_record,
        };
        Ok((state, (draft, baseline)))
    }

    fn new_node(&self, view: &View) -> Result<NewNode> {
        let config = self.config;
        let towards_a_peer = || {
            let peers = view.members.iter().flat_map(|view| endpoints_in(&view.member.peer_urls));
            peers.chain(self.endpoints.clone()).find_map(|peer| network::source_address(peer.address()?))
        };
        let address =
            config.advertise_address().or_else(network::default_route_address).or_else(towards_a_peer);
        let address = address
            .context("this machine has no default route\n  fix: set localAPIEndpoint.advertiseAddress")?;
        let urls = |flag: &str, port| match config.etcd_arg(flag) {
            Some(urls) => urls.split(',').map(|url| url.trim().to_owned()).collect(),
            None => vec![Endpoint::at(address, port).to_string()],
        };
        let endpoint = text(&config.cluster()["controlPlaneEndpoint"]).map(|endpoint| {
            network::host_and_port(endpoint, config.api_port()).with_context(|| {
                format!("controlPlaneEndpoint in {} is {endpoint:?}, not HOST:PORT", self.path.display())
            })
        });
        Ok(NewNode {
            name: config.node_name().map_or_else(network::host_name, Ok)?,
            address,
            peer_urls: urls("initial-advertise-peer-urls", 2380),
            client_url: urls("advertise-client-urls", 2379)[0].parse()?,
            api_port: config.api_port(),
            endpoint: endpoint.transpose()?.as_ref().map(network::authority),
        })
    }

    fn kubeadm_setup(&self, legacy: &LegacyCluster, record: Option<&Record>) -> Result<KubeadmSetup> {
        let config = self.config;
        let own_patches = Path::new(STATE_DIRECTORY).join("patches");
        let patches = std::path::absolute(config.patch_directory().map_or(own_patches, PathBuf::from))?;
        // An earlier machine's kubeadm has overwritten kubeadm-config, so the record's copy is the original.
        let saved = record.and_then(|record| record.saved.document(KUBEADM_CONFIG, "ClusterConfiguration"));
        Ok(KubeadmSetup {
            config: self.path.to_owned(),
            pki: config.pki(),
            etcd_data: config.etcd_data(),
            patch_directory: patches.display().to_string(),
            marks_control_plane: !config.skips_phase("mark-control-plane"),
            unedited: side_effects::unedited(
                &kubeadm_files::original_of(self.path)?,
                saved.as_ref().map_or(&legacy.config, |it| &it.value),
            ),
        })
    }

    fn draft(&self, state: &LocalState, view: &View, legacy: &LegacyCluster) -> Record {
        let tokens = items(&self.config.init()["bootstrapTokens"]).iter();
        let ids = tokens.filter_map(|entry| Some(entry["token"].as_str()?.split_once('.')?.0));
        let ids = ids.filter(|id| *id != join_token::ID).chain([join_token::ID]);
        let legacy_side = legacy.to_record(view, &state.node);
        Record {
            group: Group::begin(state.claim(), &state.node, legacy_side.members.len()),
            format: Record::FORMAT,
            attempt: state.attempt,
            phase: Phase::Joining,
            cluster_id: view.cluster,
            started_at: timestamp(),
            new_node: state.node.clone(),
            legacy: legacy_side,
            saved: legacy.to_saved(ids.map(join_token::secret_name).collect()),
            verified_revision: None,
            snapshots: Vec::new(),
            abort_reason: None,
            switch: None,
            stopped: Default::default(),
        }
    }
}
