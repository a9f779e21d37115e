//! The etcd member on this host: a static pod, or a systemd unit.

mod manifest;
mod unit;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::etcd::{CredentialFlags, Credentials, Endpoint, MemberId};
use clients::kubeadm::this_node::{EtcdAccess, PEER_FILE_FLAGS};
use clients::kubeadm::{Component, MANIFESTS, StaticPod, flags};
use clients::process::Process;
pub use manifest::KUBELET_REACTION;
use nix::sys::signal::{Signal, kill};
use planner::member::ReplaceReason;
use planner::member::journal::Identity;
use planner::refusal::Refusal;
use serde::{Deserialize, Serialize};
pub use unit::Unit;

use super::manifests;

/// Flags that say how to found or join a cluster. A forgotten force-new-cluster would found one.
const JOIN_FLAGS: [&str; 3] = ["initial-cluster", "initial-cluster-state", "force-new-cluster"];

#[derive(Clone)]
pub struct LocalMember {
    pub identity: Identity,
    pub data: PathBuf,
    /// The directory of the write-ahead log, if that is not the usual one within `data`.
    pub separate_log: Option<PathBuf>,
    pub client_urls: Vec<Endpoint>,
    pub service: Service,
}

#[derive(Clone)]
pub enum Service {
    Pod(Box<StaticPod>),
    Unit(Unit),
}

/// The settings with which an empty member joins a cluster.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Joining {
    pub member: MemberId,
    pub initial_cluster: String,
}

impl Service {
    pub fn flag(&self, name: &str) -> Option<&str> {
        match self {
            Self::Pod(pod) => pod.flag(name),
            Self::Unit(unit) => unit.flag(name),
        }
    }

    pub fn file(&self, flag: &str) -> Option<PathBuf> {
        match self {
            Self::Pod(pod) => pod.file(flag),
            Self::Unit(unit) => unit.file(flag),
        }
    }

    pub fn unsupported(&self, what: &str, fix: &str) -> Refusal {
        let place = match self {
            Self::Pod(pod) => pod.path.display().to_string(),
            Self::Unit(unit) => unit.name.clone(),
        };
        Refusal::new(ReplaceReason::UnsupportedPod, format!("{place} {what}"), fix)
    }
}

impl LocalMember {
    /// That of `unit` if one is named; else the static pod, or `etcd.service`.
    pub async fn find(unit: Option<&str>) -> Result<Option<Self>> {
        let service = match if unit.is_none() { manifest::find()? } else { None } {
            Some(pod) => Some(Service::Pod(pod.into())),
            None => Unit::find(unit).await?.map(Service::Unit),
        };
        service.map(Self::of).transpose()
    }

    /// For a host on which [`Self::find`] finds none.
    pub fn not_here(fix: &str) -> Refusal {
        let observed = format!("there is no manifest for etcd in {MANIFESTS}, and no etcd.service");
        Refusal::new(ReplaceReason::WrongPlace, observed, fix)
    }

    fn of(service: Service) -> Result<Self> {
        let fix = "give etcd that setting; a static pod needs it as a flag, as kubeadm writes it";
        let missing = |flag: &str| service.unsupported(&format!("does not pass --{flag} to etcd"), fix);
        let flag = |name| service.flag(name).ok_or_else(|| missing(name));
        let peer_urls = flag("initial-advertise-peer-urls")?.split(',').map(Into::into).collect();
        let data = service.file("data-dir").ok_or_else(|| missing("data-dir"))?;
        Ok(Self {
            identity: Identity { name: flag("name")?.into(), peer_urls },
            separate_log: service.file("wal-dir").filter(|log| !log.starts_with(data.join("member"))),
            data,
            client_urls: Endpoint::parse_arguments(&[flag("advertise-client-urls")?.into()])?,
            service,
        })
    }

    /// The data directory, and the log's if that is separate.
    pub fn directories(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.data].into_iter().chain(&self.separate_log)
    }

    pub fn database(&self) -> PathBuf {
        database_in(&self.data)
    }

    pub fn log(&self) -> PathBuf {
        self.service.file("wal-dir").unwrap_or_else(|| self.data.join("member/wal"))
    }

    /// The operator's, or else ones that this member's peers accept from a client.
    pub fn credentials(&self, given: &CredentialFlags) -> Result<Credentials> {
        let [cacert, cert, key] = PEER_FILE_FLAGS.map(|flag| self.service.file(flag));
        let files = Some(CredentialFlags { cacert, cert, key }).filter(|it| it.cacert.is_some());
        EtcdAccess { files: files.unwrap_or_default(), ..EtcdAccess::default() }.credentials(given)
    }

    /// The members in `--initial-cluster`, supposing that they serve clients with this member's scheme and port.
    pub fn initial_endpoints(&self) -> impl Iterator<Item = Endpoint> {
        self.service.flag("initial-cluster").unwrap_or_default().split(',').filter_map(|entry| {
            let mut peer: Endpoint = entry.split_once('=')?.1.parse().ok()?;
            (peer.tls, peer.port) = self.client_urls.first().map(|own| (own.tls, own.port))?;
            Some(peer)
        })
    }

    pub fn process(&self) -> Option<Process> {
        Process::all_named("etcd").find(|process| match &self.service {
            // Another cluster's member may run in a pod here, under the same name.
            Service::Pod(pod) => {
                let given = flags::of_etcd_process(process);
                ["name", "initial-advertise-peer-urls"]
                    .iter()
                    .all(|name| flags::last(&given, name) == pod.flag(name))
            }
            Service::Unit(unit) => process.is_of_unit(unit.name.trim_end_matches(".service")),
        })
    }

    /// This checks for the process, since the data may have been deleted under it, and for the lock on the
    /// database, since a container may hide the process.
    pub fn is_running(&self) -> bool {
        let is_locked = |file: File| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        self.process().is_some() || File::open(self.database()).is_ok_and(is_locked)
    }

    /// Whether the kubelet or systemd would start it.
    pub fn in_service(&self) -> Result<bool> {
        match &self.service {
            Service::Pod(_) => manifests::in_service(Component::Etcd),
            Service::Unit(unit) => Ok(!unit.is_held()),
        }
    }

    /// It stays stopped through a reboot. Without a quorum, etcd would take 10 s to end by itself, and all that it
    /// has acknowledged is on disk. It may run again within [`KUBELET_REACTION`].
    pub async fn stop(&self) -> Result<()> {
        match &self.service {
            Service::Pod(_) => manifest::stash()?,
            Service::Unit(unit) => unit.hold().await?,
        }
        let _ = self.process().map(|process| kill(process.id, Signal::SIGKILL));
        Ok(())
    }

    pub async fn start(&self) -> Result<()> {
        match &self.service {
            Service::Pod(_) => manifest::put_back(),
            Service::Unit(unit) => unit.release().await,
        }
    }

    /// Whether it is stopped, and could not found a cluster if someone started it on empty data.
    pub fn is_stopped_for_joining(&self) -> Result<bool> {
        match &self.service {
            Service::Pod(_) => manifest::is_set_aside(),
            Service::Unit(unit) => Ok(unit.is_held()),
        }
    }

    pub async fn stop_for_joining(&self, initial_cluster: &str) -> Result<()> {
        match &self.service {
            Service::Pod(_) => manifest::set_aside(initial_cluster).await,
            Service::Unit(unit) => unit.hold().await,
        }
    }

    pub async fn start_joining(&self, joining: &Joining) -> Result<()> {
        match &self.service {
            Service::Pod(_) => manifest::write_joining(joining),
            Service::Unit(unit) => unit.start_joining(joining).await,
        }
    }

    /// What [`Self::start_joining`] has set up, while that is in service.
    pub fn joining(&self) -> Result<Option<Joining>> {
        match &self.service {
            Service::Pod(_) => manifest::joining(),
            Service::Unit(unit) => unit.joining(),
        }
    }

    /// Removes what only the joining needed.
    pub async fn tidy(&self) -> Result<()> {
        match &self.service {
            Service::Pod(_) => manifest::forget_the_old(),
            Service::Unit(unit) => unit.end_joining().await,
        }
    }
}

pub fn database_in(data: &Path) -> PathBuf {
    data.join("member/snap/db")
}

/// A filter for the words of a command line, in order, that drops the [`JOIN_FLAGS`] with their values.
fn without_join_flags() -> impl FnMut(&str) -> bool {
    let mut value_follows = false;
    move |word| {
        if !word.starts_with('-') {
            return !std::mem::take(&mut value_follows);
        }
        let is_join_flag =
            JOIN_FLAGS.contains(&word.trim_start_matches('-').split('=').next().unwrap_or_default());
        value_follows = is_join_flag && !word.contains('=');
        !is_join_flag
    }
}

/// With these, etcd on empty data joins a cluster or exits, and never founds one.
fn join_flags(initial_cluster: &str) -> [String; 2] {
    [format!("--initial-cluster={initial_cluster}"), "--initial-cluster-state=existing".into()]
}
