//! A legacy control plane's own files.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clients::etcd::{Endpoint, wal};
use clients::kubeadm::{
    ADMIN_KUBECONFIG, Component, KUBELET_KUBECONFIG, MANIFESTS, PKI, StaticPod, this_node,
};
use clients::progress::Wait;
use clients::{files, network};
use planner::handoff::model::ControlPlane;

use crate::handoff::cluster::api::{self, ApiAccess};
use crate::handoff::machine::state_file;
use crate::node::kubeconfig::{point_at, server_in};
use crate::node::manifests::{self, RETIRED};
use crate::node::service::Service;
use crate::node::{api_server, keepalived, systemd};

/// The time for requests that the API server accepted before it stopped listening.
const LAST_REQUESTS: Duration = Duration::from_secs(2);
const API_SERVER_START: Duration = Duration::from_secs(60);
/// By default haproxy uses a server after two checks, two seconds apart.
const HEALTH_CHECKS: Duration = Duration::from_secs(6);

/// A fact that must outlast a reboot, kept as a file beside the retired manifests.
#[derive(Debug, Clone, Copy, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Marker {
    /// The operator retired this node, so only the operator undoes it.
    ByHand,
    /// The node was retired by hand while armed for the handoff under way, so an abort undoes that too.
    WasArmed,
    EtcdMoved,
    /// Holds the address that the kubelet used before.
    KubeletServer,
    KeepalivedStopped,
}

impl Marker {
    fn path(self) -> PathBuf {
        RETIRED.path().join(format!(".{self}"))
    }

    fn is_set(self) -> bool {
        self.path().exists()
    }

    fn set(self) -> Result<()> {
        self.set_to("")
    }

    fn set_to(self, contents: &str) -> Result<()> {
        RETIRED.prepare()?;
        files::write_atomically(&self.path(), contents, 0o600)
    }
}

/// How a control plane stops serving.
pub struct Retirement {
    pub by_hand: bool,
    pub was_armed: bool,
    pub drains: bool,
    pub stops_keepalived: bool,
    /// The cluster's shared endpoint, as `HOST:PORT`.
    pub endpoint: Option<String>,
}

pub struct LegacyNode {
    /// The host name, or the stacked member's name, which kubeadm takes from the Node's.
    pub name: String,
    pub api_server: SocketAddr,
    etcd_servers: Vec<String>,
    /// The manifest of its stacked etcd member, if it has one.
    etcd: Option<StaticPod>,
}

impl LegacyNode {
    pub fn find() -> Result<Self> {
        let api_server = this_node::manifest(Component::KubeApiserver)?.with_context(|| {
            format!(
                "there is no API server in {MANIFESTS}\n  fix: run this as root on a legacy control plane"
            )
        })?;
        let url = this_node::api_server_url(&api_server)?;
        let etcd = this_node::manifest(Component::Etcd)?;
        Ok(Self {
            name: etcd
                .as_ref()
                .and_then(|pod| pod.flag("name"))
                .map_or_else(network::host_name, |name| Ok(name.into()))?,
            api_server: url
                .socket_addrs(|| None)?
                .first()
                .copied()
                .context("the API server has no address")?,
            etcd_servers: urls_in(&api_server, "etcd-servers"),
            etcd,
        })
    }

    pub fn is_stacked(&self) -> bool {
        self.etcd.is_some()
    }

    pub fn observe(&self) -> Result<ControlPlane> {
        let log_of = |etcd: &StaticPod| {
            etcd.file("wal-dir").or_else(|| Some(etcd.file("data-dir")?.join("member/wal")))
        };
        Ok(ControlPlane {
            api_server: self.api_server,
            etcd_servers: self.etcd_servers.clone(),
            peer_urls: self
                .etcd
                .iter()
                .flat_map(|etcd| urls_in(etcd, "initial-advertise-peer-urls"))
                .collect(),
            member: self.etcd.as_ref().and_then(log_of).and_then(|log| Some(wal::owner_of(&log)?.0)),
            own_handoff: state_file::load()?.map(|state| state.intent),
            api_server_in_service: manifests::in_service(Component::KubeApiserver)?,
            touched: Marker::KubeletServer.is_set()
                || Marker::KeepalivedStopped.is_set()
                || RETIRED.holds_any_serving()?,
            by_hand: Marker::ByHand.is_set(),
            was_armed: Marker::WasArmed.is_set(),
            etcd_set_aside: Marker::EtcdMoved.is_set(),
            emptied: emptied_data_directory()?,
            agent_installed: Service::Retire.is_installed(),
            agent_running: Service::Retire.is_running(),
        })
    }

    /// The likely client endpoints of the members in `--initial-cluster`, for when this node's member is down.
    pub fn peer_endpoints(&self) -> Vec<Endpoint> {
        let entries = self.etcd.iter().flat_map(|etcd| urls_in(etcd, "initial-cluster"));
        let peers = entries.filter_map(|entry| entry.split_once('=')?.1.parse::<Endpoint>().ok());
        peers.filter_map(|peer| Some(Endpoint::at(peer.address()?, 2379))).collect()
    }

    pub async fn stop_serving(&self, retirement: &Retirement) -> Result<()> {
        let marks = [(Marker::WasArmed, retirement.was_armed), (Marker::ByHand, true)];
        let mark = || {
            marks.iter().filter(|(_, is_due)| retirement.by_hand && *is_due).try_for_each(|(it, _)| it.set())
        };
        // keepalived stops first, so that the address is never on a node whose haproxy has no API server left.
        if retirement.stops_keepalived {
            mark().and_then(|()| Marker::KeepalivedStopped.set())?;
            keepalived::stop(RETIRED).await?;
        }
        RETIRED.take_serving(self.api_server, retirement.drains, mark).await?;
        if let Some(shared) = self.endpoint_for_the_kubelet(retirement.endpoint.as_deref())? {
            Marker::KubeletServer.set_to(&server_in(KUBELET_KUBECONFIG)?)?;
            point_kubelet_at(&shared)?;
        }
        manifests::wait_until_closed(self.api_server, "the API server", api_server::is_listening).await?;
        tokio::time::sleep(LAST_REQUESTS).await;
        api_server::end_watches_of(self.api_server);
        // Until they have ended, a renewal of a Lease may be theirs, or have come through this API server.
        RETIRED.wait_until_stopped().await?;
        // The kubelet restarts last: one that starts without a pod's manifest kills that pod with no grace period.
        if Marker::KubeletServer.is_set() {
            restart_kubelet().await?;
        }
        tracing::info!(
            "stopped this node's control plane; its manifests are in {}",
            RETIRED.path().display()
        );
        Ok(())
    }

    /// Stops etcd, and keeps its data: on an empty directory, a restored manifest would start a second cluster.
    pub fn stop_etcd(&self) -> Result<()> {
        Marker::EtcdMoved.set()?;
        RETIRED.take(&[Component::Etcd])
    }

    /// Stops a keepalived that leads to no API server. On a node that was down during the handoff, it would take
    /// the address back.
    pub async fn give_up_a_dead_address(&self) -> Result<()> {
        let Some(endpoint) = this_node::admin_endpoint() else { return Ok(()) };
        if keepalived::holds_only(&endpoint.0).await? && keepalived::leads_nowhere(&endpoint).await {
            Marker::KeepalivedStopped.set()?;
            keepalived::stop(RETIRED).await?;
            tracing::info!("stopped keepalived, since this node leads to no API server");
        }
        Ok(())
    }

    pub async fn resume(&self) -> Result<()> {
        RETIRED.put_back(&[Component::Etcd])?;
        RETIRED.put_back_serving(self.api_server)?;
        if let Some(server) = files::read_if_present(&Marker::KubeletServer.path())? {
            point_kubelet_at(&String::from_utf8_lossy(&server))?;
            restart_kubelet().await?;
        }
        if Marker::KeepalivedStopped.is_set() {
            // keepalived takes the address back at once, so the API server must be ready, and haproxy must have
            // noticed.
            let is_ready = async || {
                api::require_ready(&ApiAccess::find(PKI.as_ref())?.client(self.api_server, HEALTH_CHECKS)?)
                    .await
            };
            let mut wait = Wait::up_to(API_SERVER_START);
            while is_ready().await.is_err() && wait.pause("the API server to be ready").await.is_ok() {}
            tokio::time::sleep(HEALTH_CHECKS).await;
            keepalived::start(RETIRED).await?;
        }
        for mark in [
            Marker::KeepalivedStopped,
            Marker::KubeletServer,
            Marker::EtcdMoved,
            Marker::ByHand,
            Marker::WasArmed,
        ] {
            files::remove_if_present(&mark.path())?;
        }
        RETIRED.remove_if_empty();
        tracing::info!("this node's control plane is in service again");
        Ok(())
    }

    /// The shared endpoint, if the kubelet uses this node's own API server instead.
    fn endpoint_for_the_kubelet(&self, endpoint: Option<&str>) -> Result<Option<String>> {
        if !Path::new(KUBELET_KUBECONFIG).exists() {
            return Ok(None);
        }
        let is_own = |server: &str| {
            network::host_and_port(server, 443).is_some_and(|(host, port)| {
                port == self.api_server.port()
                    && (network::is_loopback(&host) || host.parse() == Ok(self.api_server.ip()))
            })
        };
        if !is_own(&server_in(KUBELET_KUBECONFIG)?) {
            return Ok(None);
        }
        let known =
            [server_in(ADMIN_KUBECONFIG).ok(), endpoint.map(|endpoint| format!("https://{endpoint}"))];
        let shared = known.into_iter().flatten().find(|server| !is_own(server));
        if shared.is_none() {
            tracing::warn!(
                "the cluster names no shared endpoint for the kubelet, so this Node will turn NotReady"
            );
        }
        Ok(shared)
    }
}

fn urls_in(pod: &StaticPod, flag: &str) -> Vec<String> {
    pod.flag(flag).into_iter().flat_map(|urls| urls.split(',')).map(Into::into).collect()
}

fn emptied_data_directory() -> Result<Option<PathBuf>> {
    let directory = StaticPod::find(RETIRED.path(), Component::Etcd)?.and_then(|pod| pod.file("data-dir"));
    Ok(directory.filter(|directory| !directory.join("member/snap/db").exists()))
}

fn point_kubelet_at(server: &str) -> Result<()> {
    point_at(KUBELET_KUBECONFIG, server)?;
    tracing::info!("the kubelet now uses {server}");
    Ok(())
}

async fn restart_kubelet() -> Result<()> {
    if systemd::is_init() {
        return systemd::systemctl(&["restart", "kubelet"]).await;
    }
    tracing::warn!("there is no systemd here: restart the kubelet yourself");
    Ok(())
}
