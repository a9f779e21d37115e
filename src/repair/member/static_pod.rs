//! A member that runs as a static pod on this node.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::TryFutureExt;
use serde_json::Value;

use super::journal::{Journal, Seat};
use super::plan::static_pod::{State, Step, wanted_initial_cluster};
use super::plan::{Situation, checks};
use super::{Options, ReplaceReason};
use crate::etcd::{Cluster, CredentialFlags, Endpoint, MemberId, View};
use crate::kube::{Access, Client, Resource};
use crate::kubeadm::this_node::EtcdAccess;
use crate::kubeadm::{ADMIN_KUBECONFIG, Component, MANIFESTS, StaticPod, data_directory, flags};
use crate::node::lock;
use crate::node::lock::Lock;
use crate::process::Process;
use crate::refusal::Refusal;
use crate::report::Report;
use crate::{files, text, yaml};

const JOURNAL: &str = "/var/lib/etcd-handoff/replace.json";
/// Holds the old manifest, under its own name, until the replacement is done.
const MANIFESTS_ASIDE: &str = "/etc/kubernetes/manifests-replaced";
const WRITTEN_FOR: &str = "etcd-handoff/member-id";
const CLIENT_URLS: &str = "kubeadm.kubernetes.io/etcd.advertise-client-urls";
/// Flags that say how to found or join a cluster. A forgotten force-new-cluster would found one.
const JOIN_FLAGS: [&str; 3] = ["initial-cluster", "initial-cluster-state", "force-new-cluster"];
/// Covers a restart that the kubelet had begun before it saw the manifest go.
const KUBELET_REACTION: Duration = Duration::from_secs(2);
const API_TIMEOUT: Duration = Duration::from_secs(3);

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
        let pod = find_manifest()?;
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
        (!self.manifest_in(MANIFESTS).exists()).then(|| {
            format!("etcd is stopped here. Do not put its manifest in {MANIFESTS_ASIDE} back: on empty data it may found a second cluster.")
        })
    }

    /// The local member is the last way in: it is the one that has failed.
    pub async fn cluster(&self, options: &Options, journal: Option<&Journal>) -> Result<Cluster> {
        let mut endpoints = options.endpoints.clone();
        let others =
            journal.iter().flat_map(|journal| &journal.others).flat_map(|member| &member.client_urls);
        endpoints.extend(others.filter_map(|url| url.parse().ok()));
        if endpoints.is_empty() {
            endpoints = endpoints_from_kubernetes().await.unwrap_or_else(|error| {
                tracing::debug!("cannot ask Kubernetes for the other members: {error:#}");
                Vec::new()
            });
            endpoints.extend(self.endpoints_from_manifest());
            endpoints.retain(|endpoint| !self.local.contains(endpoint));
        }
        endpoints.extend(self.local.iter().cloned());

        let [cacert, cert, key] =
            ["trusted-ca-file", "peer-cert-file", "peer-key-file"].map(|flag| self.pod.file(flag));
        let files =
            if cacert.is_some() { CredentialFlags { cacert, cert, key } } else { CredentialFlags::default() };
        let mut cluster = Cluster::new(
            Vec::new(),
            EtcdAccess { files, ..EtcdAccess::default() }.credentials(&options.credentials)?,
        );
        endpoints.iter().for_each(|endpoint| cluster.add_endpoint(endpoint));
        Ok(cluster)
    }

    /// The members of the day that this one joined, supposing that they serve clients as it does.
    fn endpoints_from_manifest(&self) -> Vec<Endpoint> {
        let entries = self.pod.flag("initial-cluster").unwrap_or_default().split(',');
        let peers = entries.filter_map(|entry| entry.split_once('=')?.1.parse::<Endpoint>().ok());
        let like_ours = |mut peer: Endpoint| {
            (peer.tls, peer.port) = self.local.first().map(|own| (own.tls, own.port))?;
            Some(peer)
        };
        peers.filter_map(like_ours).collect()
    }

    pub fn draft(&self, wanted: &str, view: &View) -> Result<Journal, Refusal> {
        let seated =
            view.members.iter().map(|view| &view.member).find(|member| self.seat.is_taken_by(member));
        let old = match checks::select(view, wanted)? {
            // Half a replacement by hand leaves no member of that name, or one that never started.
            None if wanted == self.seat.name => seated,
            None => return Err(checks::unknown_member(view, wanted)),
            Some(member) if seated == Some(member) => seated,
            // The node has a new address.
            Some(member) if seated.is_none() && member.name == self.seat.name => Some(member),
            Some(member) => {
                let Seat { name, peer_urls } = &self.seat;
                let observed = format!(
                    "this node runs {name} at {}, not {}",
                    text::list(peer_urls),
                    checks::located(member)
                );
                return Err(Refusal::new(
                    ReplaceReason::WrongPlace,
                    observed,
                    "run this on that member's node",
                ));
            }
        };
        Ok(Journal::new(view, old.map(|member| member.id), self.seat.clone()))
    }

    pub async fn observe(&self, cluster: &mut Cluster) -> Result<State> {
        let in_service = StaticPod::find(Path::new(MANIFESTS), Component::Etcd)?;
        let written_for = |pod: &StaticPod| {
            pod.manifest.value["metadata"]["annotations"][WRITTEN_FOR].as_str()?.parse().ok()
        };
        let written_for = in_service.as_ref().and_then(written_for);
        let answers = if written_for.is_some() { cluster.ask(&self.local).await } else { Vec::new() };
        let mut has_data = false;
        for directory in &self.data_directories {
            has_data |= !data_directory::contents(directory)?.is_empty();
        }
        Ok(State {
            in_service: in_service.is_some(),
            written_for,
            initial_cluster: in_service
                .as_ref()
                .and_then(|pod| pod.flag("initial-cluster"))
                .unwrap_or_default()
                .into(),
            is_running: self.is_running(),
            answers_as: answers.into_iter().flatten().next().map(|status| status.member),
            has_data,
        })
    }

    /// By its process, since the data may have been deleted under it, and by the lock on its
    /// database, since a container may hide the process from us.
    fn is_running(&self) -> bool {
        let is_locked = |directory: &PathBuf| {
            let database = File::open(directory.join("member/snap/db"));
            database.is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
        };
        Process::all_named("etcd").any(|process| self.is_named_by(&process))
            || self.data_directories.iter().any(is_locked)
    }

    fn is_named_by(&self, process: &Process) -> bool {
        let given = flags::parse_flags(process.words.iter().map(String::as_str));
        flags::last(&given, "name") == Some(&self.seat.name)
    }

    pub async fn execute(&self, step: Step, situation: Situation<'_>, report: &Report) -> Result<()> {
        match step {
            Step::StopPod => {
                // Not a rename, which fails if either directory is a mount point.
                let manifest = files::read(&self.manifest_in(MANIFESTS))?;
                files::create_private_dir(Path::new(MANIFESTS_ASIDE))?;
                files::write_atomically(&self.manifest_in(MANIFESTS_ASIDE), manifest, 0o600)?;
                files::remove_if_present(&self.manifest_in(MANIFESTS))?;
                files::sync_parent(&self.manifest_in(MANIFESTS))?;
                tokio::time::sleep(KUBELET_REACTION).await;
            }
            Step::SetDataAside => {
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
            Step::StartPod(id) => {
                let mut manifest = yaml::load_mapping(&self.manifest_in(MANIFESTS_ASIDE))?;
                make_joining(&mut manifest.value, &wanted_initial_cluster(situation), id)?;
                files::write_atomically(&self.manifest_in(MANIFESTS), manifest.text(), 0o600)?;
            }
        }
        Ok(())
    }

    fn manifest_in(&self, directory: &str) -> PathBuf {
        Path::new(directory).join(self.pod.path.file_name().unwrap_or_default())
    }
}

fn find_manifest() -> Result<StaticPod> {
    let mut pods = StaticPod::all(Path::new(MANIFESTS), Component::Etcd)?;
    if pods.len() > 1 {
        let observed = format!(
            "the kubelet runs etcd from each of {}",
            text::list(pods.iter().map(|pod| pod.path.display()))
        );
        let fix = format!("move all but one out of {MANIFESTS}");
        return Err(Refusal::new(ReplaceReason::UnsupportedPod, observed, fix).into());
    }
    if pods.is_empty() {
        pods = StaticPod::all(Path::new(MANIFESTS_ASIDE), Component::Etcd)?;
    }
    pods.into_iter().next().ok_or_else(|| {
        let fix = "run this on the member's node, or give --statefulset NAMESPACE/NAME";
        Refusal::new(ReplaceReason::WrongPlace, format!("there is no manifest for etcd in {MANIFESTS}"), fix)
            .into()
    })
}

/// kubeadm's first node has only itself in its manifest, but the shared endpoint may still answer.
async fn endpoints_from_kubernetes() -> Result<Vec<Endpoint>> {
    let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None)?;
    let client = Client::new(Access { direct: true, ..access }).with_timeout(API_TIMEOUT);
    let pods = Resource::new("v1", "pods").within("kube-system");
    let list = async || client.list(&pods, &[("labelSelector", "component=etcd,tier=control-plane")]).await;
    // A load balancer may still send one try to this node's API server, which has no etcd.
    let pods = list().or_else(|_| list()).await?;
    let urls =
        pods.iter().filter_map(|pod| pod["metadata"]["annotations"][CLIENT_URLS].as_str().map(Into::into));
    Ok(Endpoint::parse_arguments(&urls.collect::<Vec<_>>())?)
}

fn make_joining(manifest: &mut Value, initial_cluster: &str, id: MemberId) -> Result<()> {
    let container = manifest.pointer_mut("/spec/containers/0").context("etcd's manifest has no container")?;
    for field in ["command", "args"] {
        if let Some(Value::Array(words)) = container.get_mut(field) {
            remove_join_flags(words);
        }
    }
    // etcd exits when a variable and a flag give the same setting.
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        let names = JOIN_FLAGS.map(|flag| format!("ETCD_{}", flag.to_uppercase().replace('-', "_")));
        variables.retain(|variable| !names.iter().any(|name| variable["name"] == **name));
    }
    let field = if container["args"].is_array() { "args" } else { "command" };
    let words = container[field].as_array_mut().context("etcd's manifest has no command")?;
    words.extend([
        format!("--initial-cluster={initial_cluster}").into(),
        "--initial-cluster-state=existing".into(),
    ]);
    manifest["metadata"]["annotations"][WRITTEN_FOR] = id.to_string().into();
    Ok(())
}

fn remove_join_flags(words: &mut Vec<Value>) {
    let mut value_follows = false;
    words.retain(|word| {
        let word = word.as_str().unwrap_or_default();
        if !word.starts_with('-') {
            return !std::mem::take(&mut value_follows);
        }
        let is_join_flag =
            JOIN_FLAGS.contains(&word.trim_start_matches('-').split('=').next().unwrap_or_default());
        value_follows = is_join_flag && !word.contains('=');
        !is_join_flag
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_joining_manifest_keeps_nothing_that_could_found_a_cluster() {
        let mut manifest = json!({"metadata": {"name": "etcd"}, "spec": {"containers": [{
            "command": ["etcd", "--initial-cluster", "a=x", "--force-new-cluster", "--name", "a", "--initial-cluster-token=t"],
            "env": [{"name": "ETCD_INITIAL_CLUSTER_STATE", "value": "new"}, {"name": "GOMAXPROCS", "value": "2"}],
        }]}});
        make_joining(&mut manifest, "a=x,b=y", MemberId(0x1e3)).unwrap();
        let expected = json!({
            "command": ["etcd", "--name", "a", "--initial-cluster-token=t", "--initial-cluster=a=x,b=y", "--initial-cluster-state=existing"],
            "env": [{"name": "GOMAXPROCS", "value": "2"}],
        });
        assert_eq!(manifest["spec"]["containers"][0], expected);
        assert_eq!(manifest["metadata"]["annotations"][WRITTEN_FOR], "1e3");
    }
}
