//! The beginning of an attempt: the checks, and from them its state and its record.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use super::choices::Extras;
use crate::etcd::{Cluster, CredentialFlags, Endpoint, MemberView, View};
use crate::handoff::checks::{self, Machine, Planned, Subject};
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::{access_rules, join_token, store};
use crate::handoff::machine::kubeadm_files;
use crate::handoff::model::annex::Found;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{AttemptId, NewNode, Phase, Record};
use crate::handoff::model::state::{KubeadmSetup, Memory, State};
use crate::handoff::model::unedited::Unedited;
use crate::handoff::model::{record, state};
use crate::kube::items;
use crate::kubeadm::init_config::{InitConfig, text};
use crate::kubeadm::this_node::normal_prefix;
use crate::node::STATE_DIRECTORY;
use crate::progress::Wait;
use crate::report::Report;
use crate::{network, random};

const SETTLING_TIME: Duration = Duration::from_secs(5);

pub struct Beginning<'a> {
    pub path: &'a Path,
    pub config: InitConfig,
    pub endpoints: Vec<Endpoint>,
    pub credentials: CredentialFlags,
    /// `None` with `--no-snapshot`.
    pub snapshot_directory: Option<PathBuf>,
    pub learner_timeout: Duration,
    pub waived: &'a [Check],
    pub extras: &'a Extras,
    /// An attempt that has not come as far as starting etcd.
    pub earlier: Option<Memory>,
}

impl Beginning<'_> {
    pub async fn check(
        mut self,
        cluster: &mut Cluster,
        report: &Report,
    ) -> Result<(Memory, (Record, Found))> {
        let (view, etcd_version) =
            futures::join!(settled_view(cluster), checks::joiner_etcd_version(&self.config));
        let view = view?;
        let record = match view.has_quorum {
            true => store::read(&cluster.member(view.source)?).await?.record.map(|(record, _)| record),
            false => None,
        };
        let own_record = record
            .as_ref()
            .filter(|record| self.earlier.as_ref().is_some_and(|e| e.state.attempt == record.attempt));
        let node = self.new_node(&view)?;
        if let Some(record) = own_record {
            report.advise(
                "this machine's handoff has begun: run `etcd-handoff abort` before you delete the machine",
            );
            ensure!(
                record.new_node == node,
                "this machine began a handoff as {} at {}, and its name, addresses or endpoint have changed since\n  \
                 fix: run `etcd-handoff abort`, then this again",
                record.new_node.name,
                record.new_node.address
            );
        }

        let (pki, prefix) = (self.config.pki(), normal_prefix(self.config.api_server_arg("etcd-prefix")));
        let subject = Subject {
            endpoints: &self.endpoints,
            view: &view,
            record: record.as_ref(),
            etcd_prefix: &prefix,
            pki: &pki,
            planned: Some(Planned { config: &self.config, etcd_version }),
            machine: Some(Machine {
                node: &node,
                attempt: own_record.map(|record| record.attempt),
                snapshot_directory: self.snapshot_directory.as_deref().filter(|_| own_record.is_none()),
            }),
        };
        let (findings, legacy) = checks::run(&subject, cluster).await?;
        findings.conclude(self.waived, report)?;
        let legacy =
            legacy.context("the legacy cluster's objects cannot be read, and a handoff needs them")?;
        tracing::info!(
            cluster = %view.cluster,
            "the checks pass: etcd cluster {} has {} and {}",
            view.cluster,
            crate::text::count(view.voters().count(), "voter"),
            crate::text::bytes(view.largest_db_bytes())
        );

        let attempt = match own_record {
            Some(record) => record.attempt,
            None => AttemptId(u32::from_be_bytes(random::bytes()?)),
        };
        for url in view.voters().flat_map(|voter| &voter.member.client_urls) {
            let known =
                url.parse().ok().filter(|url: &Endpoint| !url.is_loopback() && !self.endpoints.contains(url));
            self.endpoints.extend(known);
        }
        let state = State {
            format: state::FORMAT,
            attempt,
            intent: Intent::Join,
            was_recorded: own_record.is_some(),
            abort_reason: None,
            cluster_id: view.cluster,
            node,
            endpoints: self.endpoints.clone(),
            credentials: self.credentials.clone(),
            kubeadm: self.kubeadm_setup(&legacy)?,
            snapshot_directory: self.snapshot_directory.clone(),
            snapshot: self
                .earlier
                .as_ref()
                .filter(|e| e.state.cluster_id == view.cluster)
                .and_then(|e| e.state.snapshot.clone()),
            learner_timeout_seconds: self.learner_timeout.as_secs().max(1),
            database_bytes: view.largest_db_bytes(),
            waived: self.waived.iter().copied().collect(),
            endpoint_kind: None,
        };
        let draft = self.draft(&state, &view, &legacy);
        let found = Found {
            format: record::FORMAT,
            attempt,
            access_rules: access_rules::read(&legacy.objects).await?,
            earlier_record: record
                .clone()
                .filter(|_| own_record.is_none())
                .map(|record| crate::handoff::model::group::FullRecord { record, group: None }),
        };
        let memory = Memory {
            state,
            also_waived: self.extras.also_waived.0.iter().copied().collect(),
            no_drain_or_pause: self.extras.no_drain_or_pause,
            follows: match own_record {
                Some(_) => self.earlier.and_then(|earlier| earlier.follows),
                None => record.map(|record| record.attempt),
            },
        };
        Ok((memory, (draft, found)))
    }

    fn new_node(&self, view: &View) -> Result<NewNode> {
        let config = &self.config;
        let towards_a_peer = || {
            let peers = view
                .members
                .iter()
                .flat_map(|view| &view.member.peer_urls)
                .filter_map(|url| url.parse().ok());
            peers
                .chain(self.endpoints.clone())
                .find_map(|peer: Endpoint| network::source_address(peer.address()?))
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

    fn kubeadm_setup(&self, legacy: &LegacyCluster) -> Result<KubeadmSetup> {
        let config = &self.config;
        let own_patches = Path::new(STATE_DIRECTORY).join("patches");
        let patches = std::path::absolute(config.patch_directory().map_or(own_patches, PathBuf::from))?;
        Ok(KubeadmSetup {
            config: self.path.to_owned(),
            pki: config.pki(),
            etcd_data: config.etcd_data(),
            patch_directory: patches.display().to_string(),
            marks_control_plane: !config.skips_phase("mark-control-plane"),
            unedited: Unedited::of(&kubeadm_files::original_of(self.path)?, &legacy.config),
        })
    }

    fn draft(&self, state: &State, view: &View, legacy: &LegacyCluster) -> Record {
        let tokens = items(&self.config.init()["bootstrapTokens"]).iter();
        let ids = tokens.filter_map(|entry| Some(entry["token"].as_str()?.split_once('.')?.0));
        let ids = ids.filter(|id| *id != join_token::ID).chain([join_token::ID]);
        Record {
            format: record::FORMAT,
            attempt: state.attempt,
            phase: Phase::Joining,
            cluster_id: view.cluster,
            started_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            new_node: state.node.clone(),
            legacy: legacy.to_record(view, &state.node),
            saved: legacy.to_saved(ids.map(join_token::secret_name).collect()),
            verified_revision: None,
            snapshots: Vec::new(),
            abort_reason: None,
        }
    }
}

/// A machine gets one try at boot, so a moment's election or a late route should not cost it that.
async fn settled_view(cluster: &mut Cluster) -> Result<View> {
    let mut wait = Wait::up_to(SETTLING_TIME);
    loop {
        let view = cluster.view().await;
        let settled =
            view.as_ref().is_ok_and(|view| view.has_quorum && view.voters().all(MemberView::is_healthy));
        if settled || wait.pause("every legacy member to answer").await.is_err() {
            return view;
        }
    }
}
