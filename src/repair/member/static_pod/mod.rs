//! A member that runs as a static pod on this node.

mod access;
mod draft;
mod manifest;
mod observe;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use manifest::MANIFESTS_ASIDE;

use super::journal::{Journal, Seat};
use super::plan::checks::ReplaceReason;
use super::plan::{NodeStep, Situation, wanted_initial_cluster};
use crate::etcd::Endpoint;
use crate::kubeadm::{MANIFESTS, StaticPod, data_directory};
use crate::node::lock::{self, Lock};
use crate::refusal::Refusal;
use crate::report::Report;
use crate::{files, text, yaml};

const JOURNAL: &str = "/var/lib/etcd-handoff/replace.json";
/// Covers a restart that the kubelet had begun before it saw the manifest go.
const KUBELET_REACTION: Duration = Duration::from_secs(2);

pub struct Node {
    pod: StaticPod,
    seat: Seat,
    data_directories: Vec<PathBuf>,
    local: Vec<Endpoint>,
    _lock: Option<Lock>,
}

impl Node {
    pub async fn open(dry_run: bool) -> Result<Self> {
        let _lock = if dry_run { None } else { Some(Lock::take(lock::RUN, lock::PATIENCE).await?) };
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
            seat: Seat { name: flag("name")?.into(), peer_urls },
            data_directories: [pod.host_path(flag("data-dir")?)]
                .into_iter()
                .chain(pod.file("wal-dir"))
                .collect(),
            local: Endpoint::parse_arguments(&[flag("advertise-client-urls")?.into()])?,
            _lock,
            pod,
        })
    }

    pub fn journal(&self) -> Result<Option<Journal>> {
        files::read_if_present(Path::new(JOURNAL))?.map(|json| Journal::decode(&json, JOURNAL)).transpose()
    }

    pub fn save(&self, journal: &Journal) -> Result<()> {
        files::create_private_dir(files::parent(Path::new(JOURNAL)))?;
        files::write_atomically(Path::new(JOURNAL), serde_json::to_vec_pretty(journal)?, 0o600)
    }

    pub fn end(&self) -> Result<()> {
        files::remove_if_present(Path::new(MANIFESTS_ASIDE))?;
        files::remove_if_present(Path::new(JOURNAL))
    }

    pub fn left_behind(&self) -> Option<String> {
        (!self.manifest_in(MANIFESTS).exists())
            .then(|| format!("etcd is stopped here until then. Its manifest is in {MANIFESTS_ASIDE}."))
    }

    pub async fn execute(&self, step: NodeStep, situation: Situation<'_>, report: &Report) -> Result<()> {
        match step {
            NodeStep::StopPod => {
                // Someone may put it back by hand, beside an empty data directory.
                let mut manifest = yaml::load_mapping(&self.manifest_in(MANIFESTS))?;
                manifest::forbid_founding(&mut manifest.value, &wanted_initial_cluster(situation))?;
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
                manifest::make_joining(&mut manifest.value, &wanted_initial_cluster(situation), id)?;
                files::write_atomically(&self.manifest_in(MANIFESTS), manifest.text(), 0o600)?;
            }
        }
        Ok(())
    }

    fn manifest_in(&self, directory: &str) -> PathBuf {
        Path::new(directory).join(self.pod.path.file_name().unwrap_or_default())
    }
}
