//! One legacy host's part of `decommission`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::etcd::{Snapshot, wal};
use clients::kubeadm::{Component, KUBELET_KUBECONFIG, this_node};
use clients::{files, network};
use planner::decommission::{Completed, Host, Stage};
use planner::stored_format::Stored;
use planner::text;
use serde::{Deserialize, Serialize};

use super::wipe;
use crate::handoff::machine::state_file;
use crate::host::identity::Identity;
use crate::migrate::new_hosts::{self, NewHosts};
use crate::node::etcd::{self, LocalMember};
use crate::node::lock::Lock;
use crate::node::manifests::{self, RETIRED};
use crate::node::service::Service;
use crate::node::{STATE_DIRECTORY, connections, systemd};
use crate::output::report::Report;
use crate::ssh::Listed;

/// The main etcd's, and Kubespray's for Events.
pub const ETCD_UNITS: [&str; 2] = ["etcd.service", "etcd-events.service"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub completed: Completed,
    pub wipes: bool,
    /// The operator has waived `host-needed`.
    pub is_needed_in_vain: bool,
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Work {
    /// `None` if all is done.
    pub step: Option<String>,
    /// The newest of the handoff's snapshots that is whole on this host.
    pub snapshot: Option<Snapshot>,
}

/// `decommissioned.json`.
#[derive(Serialize, Deserialize)]
struct Journal {
    format: u32,
    cluster: clients::etcd::ClusterId,
    stage: Stage,
}

impl Stored for Journal {
    const FORMAT: u32 = 1;
}

fn journal() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("decommissioned.json")
}

impl Task {
    pub async fn run(&self, report: &Report) -> Result<Work> {
        let _lock = Lock::for_a_run_unless(self.dry_run).await?;
        let (host, members) = self.observe().await?;
        let step = match self.wipes {
            true => self.wipe(&host, &members)?,
            false => self.switch_off(&host, report).await?,
        };
        let is_here = |it: &&Snapshot| it.path.metadata().is_ok_and(|file| file.len() == it.bytes);
        let snapshots = self.completed.snapshots.iter().map(|copy| &copy.snapshot);
        Ok(Work { step, snapshot: snapshots.filter(is_here).max_by_key(|it| it.revision).cloned() })
    }

    /// Also returns the legacy members that are set up here, the main one first.
    async fn observe(&self) -> Result<(Host, Vec<LocalMember>)> {
        let (completed, own) = (&self.completed, Identity::of_this_host()?);
        let is_a_node = completed.nodes.iter().any(|node| own.is(&Listed::at(&node.name, &node.addresses)));
        let mut legacy: Vec<_> = completed.nodes.iter().flat_map(|node| node.addresses.clone()).collect();
        let mut is_a_member = false;
        for Listed { addresses, .. } in completed.members.iter().map(Listed::of_member) {
            for address in &addresses {
                let resolved = network::resolve(address).await.unwrap_or_default();
                is_a_member |= resolved.iter().any(|it| own.addresses.contains(it) || it.is_loopback());
                legacy.extend(resolved);
            }
        }
        let mut members = Vec::new();
        for unit in [None, Some(ETCD_UNITS[1])] {
            members.extend(LocalMember::find(unit).await.ok().flatten());
        }
        members.retain(|it| is_a_member || matches!(it.service, etcd::Service::Pod(_)));

        let stored: Option<Journal> = state_file::read(&journal())?;
        let stage = stored.filter(|it| it.cluster == completed.cluster).map(|it| it.stage);
        let key =
            this_node::manifest(Component::KubeApiserver)?.and_then(|pod| pod.file("tls-private-key-file"));
        let has_a_kubelet = is_a_node && Path::new(KUBELET_KUBECONFIG).exists();
        let has_an_etcd =
            manifests::in_service(Component::Etcd)? || members.iter().any(LocalMember::is_running);
        let host = Host {
            is_a_node,
            is_a_member,
            stage,
            has_its_control_plane: key.is_some_and(|it| it.exists())
                && own.cas.iter().any(|ca| completed.cas.contains(ca)),
            etcd_cluster: members.first().and_then(|it| wal::owner_of(&it.log())).map(|(_, cluster)| cluster),
            is_in_service: stage >= Some(Stage::SwitchedOff) && (has_a_kubelet || has_an_etcd),
            holds: self.endpoint_held_by(&own).await,
            clients: self.clients(&[legacy, own.addresses.clone()].concat()),
            name: own.name,
            addresses: own.addresses,
        };
        Ok((host, members))
    }

    /// An endpoint that was the control plane itself has stopped with its API server, and keeps nothing on.
    async fn endpoint_held_by(&self, own: &Identity) -> Option<String> {
        for endpoint in &self.completed.endpoints {
            let Some((host, port)) = network::host_and_port(endpoint, 0) else { continue };
            for address in network::resolve(&host).await.unwrap_or_default() {
                let is_its_own = self.completed.nodes.iter().any(|node| node.addresses.contains(&address));
                if own.addresses.contains(&address)
                    && (!is_its_own || network::knock((address, port).into()).await.is_ok())
                {
                    return Some(endpoint.clone());
                }
            }
        }
        None
    }

    fn clients(&self, legacy: &[std::net::IpAddr]) -> Vec<String> {
        let mut inbound = connections::inbound();
        inbound.retain(|it| !it.remote.ip().is_loopback() && !legacy.contains(&it.remote.ip()));
        let ports = Vec::from_iter(
            self.completed.endpoints.iter().filter_map(|it| Some(network::host_and_port(it, 0)?.1)),
        );
        let owners = connections::owners();
        let described = inbound.iter().filter_map(|it| {
            let program = owners.get(&it.inode)?;
            let counts =
                program == "etcd" || (ports.contains(&it.local.port()) && program != "kube-apiserver");
            counts.then(|| format!("{} of {program}", it.remote.ip()))
        });
        BTreeSet::from_iter(described).into_iter().collect()
    }

    fn enter(&self, stage: Stage) -> Result<()> {
        state_file::write(
            &journal(),
            &Journal { format: Journal::FORMAT, cluster: self.completed.cluster, stage },
        )
    }

    async fn switch_off(&self, host: &Host, report: &Report) -> Result<Option<String>> {
        host.may_be_switched_off(&self.completed, self.is_needed_in_vain)?;
        if host.stage >= Some(Stage::SwitchedOff) && !host.is_in_service {
            return Ok(None);
        }
        let has_a_pod = this_node::manifest(Component::Etcd)?.is_some();
        let mut units = Vec::from_iter(host.is_a_node.then_some("kubelet.service"));
        units.extend(ETCD_UNITS.into_iter().skip(has_a_pod.into()).filter(|_| host.is_a_member));
        units = systemd::loaded(units).await?;
        if host.is_a_member && !has_a_pod && !units.contains(&ETCD_UNITS[0]) {
            let fix = format!("disable whatever starts it, and add --skip-host {}", host.name);
            let observed = format!("etcd on {} is neither a static pod nor {}", host.name, ETCD_UNITS[0]);
            return Err(planner::hosts::HostReason::HostNotPrepared.refuse(observed, fix).into());
        }
        let mut parts = Vec::from_iter(units.iter().copied());
        parts.extend(host.is_a_node.then_some("the control plane's static pods"));
        parts.extend((has_a_pod && !host.is_a_node).then_some("etcd's static pod"));
        let step = format!("On {}, stop for good: {}.", host.name, text::list(parts));
        if self.dry_run {
            return Ok(Some(step));
        }

        self.enter(Stage::SwitchingOff)?;
        Service::Retire.uninstall()?;
        RETIRED.take(&[Component::Etcd])?;
        if host.is_a_node {
            RETIRED.take(&manifests::SERVING)?;
            // The kubelet must stop them before it stops.
            RETIRED.wait_until_stopped().await.unwrap_or_else(|error| report.warn(format!("{error:#}")));
        }
        for unit in units {
            systemd::switch_off(unit).await?;
        }
        // Whatever starts a kubelet after all, it cannot register the Node again.
        let kubeconfig = Path::new(KUBELET_KUBECONFIG);
        for path in [kubeconfig, &kubeconfig.with_file_name("bootstrap-kubelet.conf")] {
            if host.is_a_node && path.exists() {
                files::rename(
                    path,
                    &RETIRED.path().join(format!(".{}", path.file_name().unwrap_or_default().display())),
                )?;
            }
        }
        new_hosts::save(new_hosts::load()?.map(NewHosts::without_keys).as_ref())?;
        self.enter(Stage::SwitchedOff)?;
        tracing::info!("switched off");
        Ok(Some(step))
    }

    fn wipe(&self, host: &Host, members: &[LocalMember]) -> Result<Option<String>> {
        host.may_be_wiped(&self.completed)?;
        let paths = wipe::paths(host.is_a_node, members, &self.completed)?;
        if !self.dry_run {
            self.enter(Stage::Wiping)?;
            paths.iter().try_for_each(|path| files::remove_if_present(path))?;
        }
        let listed = text::joined(paths.iter().map(|path| path.display()), "\n        ");
        Ok((!paths.is_empty()).then(|| format!("On {}, delete:\n        {listed}", host.name)))
    }
}
