//! A member that runs as a static pod on this node.

mod access;
mod manifest;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clients::etcd::{Cluster, CredentialFlags, Endpoint, View};
use clients::kubeadm::{Component, MANIFESTS, StaticPod, data_directory, flags};
use clients::process::Process;
use clients::{files, yaml};
use manifest::MANIFESTS_ASIDE;
use planner::member::journal::Identity;
use planner::member::observation::NodeState;
use planner::member::{
    HostState, Journal, NodeStep, Observation, ReplaceReason, Replacement, Step, selection,
    wanted_initial_cluster,
};
use planner::refusal::Refusal;
use planner::text;

use super::host::Host;
use crate::node::lock::Lock;
use crate::output::report::Report;

const JOURNAL: &str = "/var/lib/etcd-handoff/replace.json";
/// Covers a restart that the kubelet had begun before it saw the manifest go.
const KUBELET_REACTION: Duration = Duration::from_secs(2);

pub struct Node {
    pod: StaticPod,
    identity: Identity,
    data_directories: Vec<PathBuf>,
    /// The client URLs of this node's member.
    local: Vec<Endpoint>,
    _lock: Option<Lock>,
}

impl Node {
    pub async fn open(dry_run: bool) -> Result<Self> {
        let _lock = Lock::for_a_run_unless(dry_run).await?;
        let pod = manifest::find()?;
        let unsupported = |flag: &str| {
            let observed = format!("{} does not pass --{flag} to etcd", pod.path.display());
            Refusal::new(
                ReplaceReason::UnsupportedPod,
                observed,
                "give etcd its settings as flags, as kubeadm does",
            )
        };
        let flag = |name| pod.flag(name).ok_or_else(|| unsupported(name));
        let peer_urls = flag("initial-advertise-peer-urls")?.split(',').map(Into::into).collect();
        Ok(Self {
            identity: Identity { name: flag("name")?.into(), peer_urls },
            data_directories: [pod.host_path(flag("data-dir")?)]
                .into_iter()
                .chain(pod.file("wal-dir"))
                .collect(),
            local: Endpoint::parse_arguments(&[flag("advertise-client-urls")?.into()])?,
            _lock,
            pod,
        })
    }

    /// Whether etcd runs. This checks for its process, since the data may have been deleted under it, and for the
    /// lock on its database, since a container may hide the process.
    fn is_running(&self) -> bool {
        let is_ours =
            |process: Process| flags::last(&flags::of_process(&process), "name") == Some(&self.identity.name);
        let is_locked = |directory: &PathBuf| {
            let database = File::open(directory.join("member/snap/db"));
            database.is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
        };
        Process::all_named("etcd").any(is_ours) || self.data_directories.iter().any(is_locked)
    }

    fn manifest_in(&self, directory: &str) -> PathBuf {
        Path::new(directory).join(self.pod.path.file_name().unwrap_or_default())
    }
}

impl Host for Node {
    fn journal(&self) -> Result<Option<Journal>> {
        files::read_if_present(Path::new(JOURNAL))?.map(|json| Journal::decode(&json, JOURNAL)).transpose()
    }

    async fn connect(
        &self,
        given: Vec<Endpoint>,
        credentials: &CredentialFlags,
        journal: Option<&Journal>,
    ) -> Result<Cluster> {
        access::connect(self, given, credentials, journal).await
    }

    async fn new_journal(&self, member: &str, view: &View) -> Result<Journal> {
        Ok(selection::on_node(view, member, &self.identity)?)
    }

    async fn observe(&self, _: &Journal, cluster: &mut Cluster) -> Result<HostState> {
        let in_service = StaticPod::find(Path::new(MANIFESTS), Component::Etcd)?;
        let written_for = in_service.as_ref().and_then(manifest::written_for);
        let initial_cluster = in_service.as_ref().and_then(|pod| pod.flag("initial-cluster"));
        let answers = if written_for.is_some() { cluster.ask(&self.local).await } else { Vec::new() };
        let mut has_data = false;
        for directory in &self.data_directories {
            has_data |= !data_directory::contents(directory)?.is_empty();
        }
        Ok(HostState::StaticPod(NodeState {
            in_service: in_service.is_some(),
            written_for,
            initial_cluster: initial_cluster.unwrap_or_default().into(),
            is_running: self.is_running(),
            answers_as: answers.into_iter().flatten().next().map(|status| status.member),
            has_data,
        }))
    }

    async fn save(&self, journal: Option<&Journal>) -> Result<()> {
        let Some(journal) = journal else {
            files::remove_if_present(Path::new(MANIFESTS_ASIDE))?;
            return files::remove_if_present(Path::new(JOURNAL));
        };
        files::create_private_dir(files::parent(Path::new(JOURNAL)))?;
        files::write_atomically(Path::new(JOURNAL), serde_json::to_vec_pretty(journal)?, 0o600)
    }

    async fn left_behind(&self, _: &Journal) -> Vec<String> {
        let advice = format!("etcd is stopped here until then. Its manifest is in {MANIFESTS_ASIDE}.");
        Vec::from_iter((!self.manifest_in(MANIFESTS).exists()).then_some(advice))
    }

    async fn execute(
        &self,
        step: Step,
        journal: &mut Journal,
        seen: &Observation,
        report: &Report,
    ) -> Result<()> {
        let Step::StaticPod(step) = step else { bail!("{} is no step for a static pod", step.name()) };
        let initial_cluster = wanted_initial_cluster(Replacement { journal, seen });
        match step {
            NodeStep::StopPod => {
                // Someone may put the manifest back by hand, beside an empty data directory.
                let mut manifest = yaml::load_mapping(&self.manifest_in(MANIFESTS))?;
                manifest::forbid_founding(&mut manifest.value, &initial_cluster)?;
                files::create_private_dir(Path::new(MANIFESTS_ASIDE))?;
                files::write_atomically(&self.manifest_in(MANIFESTS_ASIDE), manifest.text(), 0o600)?;
                files::remove_if_present(&self.manifest_in(MANIFESTS))?;
                files::sync_parent(&self.manifest_in(MANIFESTS))?;
                tokio::time::sleep(KUBELET_REACTION).await;
            }
            NodeStep::SetDataAside => {
                let mut places = Vec::new();
                for directory in &self.data_directories {
                    places.extend(data_directory::set_aside(directory)?);
                }
                report.say(format_args!(
                    "The old data is in {}.",
                    text::list(places.iter().map(|place| place.display()))
                ));
                report.set("dataSetAside", places);
            }
            NodeStep::StartPod(id) => {
                let mut manifest = yaml::load_mapping(&self.manifest_in(MANIFESTS_ASIDE))?;
                manifest::make_joining(&mut manifest.value, &initial_cluster, id)?;
                files::write_atomically(&self.manifest_in(MANIFESTS), manifest.text(), 0o600)?;
            }
        }
        Ok(())
    }
}
