//! On a Node: points the kubelet at the endpoint, with its Lease as proof, and takes a worker's own proxy away.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{Access, Client, Resource};
use clients::kubeadm::{ADMIN_KUBECONFIG, KUBELET_KUBECONFIG, MANIFESTS, PKI, StaticPod};
use clients::pki::tls;
use clients::process::Process;
use clients::progress::Wait;
use clients::{files, network};
use planner::handoff::model::Check;
use planner::hosts::HostReason;
use planner::stored_format::Stored;
use planner::text;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Change;
use crate::capi::api_endpoint::ApiEndpoint;
use crate::handoff::cluster::signed;
use crate::handoff::cluster::workloads::WORKER_PROXIES;
use crate::handoff::machine::state_file;
use crate::node::kubeconfig::{point_at, server_in};
use crate::node::lock::Lock;
use crate::node::{STATE_DIRECTORY, connections, systemd};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A kubelet renews its Lease as it starts, and then every 10 s. Its Node is NotReady after 40 s at the earliest.
const LEASE_TIMEOUT: Duration = Duration::from_secs(20);
const POD_TIMEOUT: Duration = Duration::from_secs(90);
const PROXIES: &str = "/etc/kubernetes/manifests-before-endpoint";

/// `endpoint.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Journal {
    format: u32,
    /// The server that each kubeconfig had.
    before: BTreeMap<String, String>,
    /// The kubelet has yet to renew its Lease at the server in its file.
    is_unproven: bool,
}

impl Stored for Journal {
    const FORMAT: u32 = 1;
}

impl Journal {
    fn path() -> PathBuf {
        Path::new(STATE_DIRECTORY).join("endpoint.json")
    }

    fn load() -> Result<Self> {
        Ok(state_file::read(&Self::path())?.unwrap_or(Self { format: Self::FORMAT, ..Self::default() }))
    }

    fn save(&self) -> Result<()> {
        state_file::write(&Self::path(), self)
    }
}

pub async fn repoint(change: &Change) -> Result<Vec<String>> {
    let _lock = Lock::for_a_run_unless(change.dry_run).await?;
    let (mut journal, mut due) = (Journal::load()?, BTreeMap::new());
    for path in [KUBELET_KUBECONFIG, ADMIN_KUBECONFIG].into_iter().filter(|path| Path::new(path).exists()) {
        let wanted =
            change.endpoint.as_ref().map(|it| format!("https://{it}")).or(journal.before.get(path).cloned());
        let (now, is_unproven) = (server_in(path)?, path == KUBELET_KUBECONFIG && journal.is_unproven);
        due.extend(wanted.filter(|wanted| *wanted != now || is_unproven).map(|wanted| (path, (now, wanted))));
    }
    let describe = |(path, (_, wanted)): (&&str, &(String, String))| match *path {
        KUBELET_KUBECONFIG => format!("Point the kubelet at {wanted}, and restart it"),
        _ => format!("Point {path} at {wanted}"),
    };
    let changes = due.iter().map(describe).collect();
    if change.dry_run {
        match (&change.endpoint, &change.earlier_server) {
            (Some(endpoint), _) if !due.is_empty() => require_it_is_possible(endpoint, &change.node).await?,
            (None, Some(server)) => require_a_way_back(server, &change.node).await?,
            _ => {}
        }
        return Ok(changes);
    }

    for (path, (now, _)) in &due {
        journal.before.entry(path.to_string()).or_insert(now.clone());
    }
    if let Some((now, wanted)) = due.remove(KUBELET_KUBECONFIG) {
        let lease = Lease::at(&wanted, &change.node)?;
        let mut wait = Wait::up_to(POD_TIMEOUT);
        while let Err(error) = lease.renewed().await {
            wait.pause(format_args!("{wanted} to answer the kubelet's credentials: {error:#}")).await?;
        }
        journal.is_unproven = true;
        journal.save()?;
        if let Err(error) = async {
            restart_with(&wanted).await?;
            lease.await_renewal().await
        }
        .await
        {
            // After an interrupted run, the file has the new server already.
            let fallback = if now == wanted { &journal.before[KUBELET_KUBECONFIG] } else { &now };
            restart_with(fallback).await?;
            return Err(error
                .context(format!("the kubelet does not work with {wanted}, so it uses {fallback} again")));
        }
        journal.is_unproven = false;
        tracing::info!("the kubelet has renewed its Lease at {wanted}");
    }
    journal.save()?;
    due.iter().try_for_each(|(path, (_, wanted))| point_at(path, wanted))?;
    if change.endpoint.is_none() {
        files::remove_if_present(&Journal::path())?;
    }
    Ok(changes)
}

/// The certificates may lack the endpoint's name so far, so only their CA is checked.
async fn require_it_is_possible(endpoint: &ApiEndpoint, node: &str) -> Result<()> {
    if !systemd::is_init() && Process::on_host_network("kubelet").next().is_some() {
        let (observed, fix) =
            (format!("{node} has no systemd to restart its kubelet"), "repoint that kubelet yourself");
        return Err(HostReason::HostNotPrepared.refuse(observed, fix).into());
    }
    let cas = signed::trusted_cas(PKI.as_ref())?;
    let fault = match tls::served_certificate(&endpoint.host, endpoint.port, REQUEST_TIMEOUT).await {
        Ok(_) if network::leads_to_loopback(&endpoint.host).await => "it is loopback there".into(),
        Ok(served) if cas.iter().any(|ca| served.is_signed_by(ca)) => return Ok(()),
        Ok(served) => format!("it shows the certificate of {}", served.subject),
        Err(error) => format!("{error:#}"),
    };
    let observed = format!("{node} does not reach the API at {endpoint}: {fault}");
    Err(Check::Endpoint.refuse(observed, "mend its route, its firewall or the name there").into())
}

/// A Node that has joined since has no proxy, and after a move the old control plane is gone.
async fn require_a_way_back(server: &str, node: &str) -> Result<()> {
    let (host, port) = network::host_and_port(server, 443).context("the earlier server is no URL")?;
    if network::is_loopback(&host) && !files::entries(PROXIES.as_ref())?.is_empty() {
        return Ok(());
    }
    let refusal = |error| {
        let observed = format!("{node} would not reach the API at {server}: {error:#}");
        Check::Endpoint.refuse(observed, "keep the endpoint, or make that address work there").into()
    };
    tls::served_certificate(&host, port, REQUEST_TIMEOUT).await.map(drop).map_err(refusal)
}

async fn restart_with(server: &str) -> Result<()> {
    point_at(KUBELET_KUBECONFIG, server)?;
    if systemd::is_init() { systemd::systemctl(&["restart", "kubelet"]).await } else { Ok(()) }
}

/// The Node's Lease, read with the kubelet's own credentials.
struct Lease(Client, Resource);

impl Lease {
    fn at(server: &str, node: &str) -> Result<Self> {
        let leases = Resource::new("coordination.k8s.io/v1", "leases").within("kube-node-lease");
        Ok(Self(as_the_kubelet(server)?, leases.named(node)))
    }

    async fn renewed(&self) -> Result<Value> {
        Ok(self.0.get(&self.1).await?.context("the Node has no Lease")?["spec"]["renewTime"].take())
    }

    /// Call this after the restart, so that the renewal is the new process's.
    async fn await_renewal(&self) -> Result<()> {
        let (mut wait, mut first) = (Wait::up_to(LEASE_TIMEOUT), None);
        loop {
            if let Ok(now) = self.renewed().await
                && *first.get_or_insert(now.clone()) != now
            {
                return Ok(());
            }
            wait.pause("the kubelet to renew its Lease").await?;
        }
    }
}

fn as_the_kubelet(server: &str) -> Result<Client> {
    let access = Access::from_files(&[KUBELET_KUBECONFIG.into()], None)?;
    Ok(Client::new(Access { server: server.parse()?, direct: true, ..access }).with_timeout(REQUEST_TIMEOUT))
}

/// A pod of that name counts as the API's proxy only if the kubelet went through loopback.
pub async fn move_the_proxy(change: &Change) -> Result<Vec<String>> {
    let _lock = Lock::for_a_run_unless(change.dry_run).await?;
    let in_directory = |directory: &str| {
        let pods =
            files::entries(directory.as_ref())?.into_iter().filter_map(|path| StaticPod::load(&path).ok());
        anyhow::Ok(pods.filter(|pod| WORKER_PROXIES.contains(&pod.name())).collect::<Vec<_>>())
    };
    let move_all = |pods: &[StaticPod], to: &str| {
        files::create_private_dir(to.as_ref())?;
        let target = |pod: &StaticPod| Path::new(to).join(pod.path.file_name().unwrap_or_default());
        pods.iter().try_for_each(|pod| files::rename(&pod.path, &target(pod)))
    };
    if change.endpoint.is_none() {
        let pods = in_directory(PROXIES)?;
        if !change.dry_run {
            move_all(&pods, MANIFESTS)?;
            _ = std::fs::remove_dir(PROXIES);
        }
        return Ok(pods.iter().map(|pod| format!("Start the static pod {} again", pod.name())).collect());
    }

    let now = server_in(KUBELET_KUBECONFIG)?;
    let before = Journal::load()?.before.remove(KUBELET_KUBECONFIG).unwrap_or(now.clone());
    let (host, port) = network::host_and_port(&before, 443).context("the kubelet's server is no URL")?;
    let pods = if network::is_loopback(&host) { in_directory(MANIFESTS)? } else { Vec::new() };
    if !change.dry_run {
        let mut wait = Wait::up_to(POD_TIMEOUT);
        while let Some(users) = users_of(port) {
            let refusal = |_| {
                let observed =
                    format!("{users} on {} still reaches the API through the proxy at {before}", change.node);
                Check::SharedEndpoint.refuse(observed, "point it at the endpoint, and run this again")
            };
            wait.pause(format_args!("{users} to leave the proxy")).await.map_err(refusal)?;
        }
        move_all(&pods, PROXIES)?;
        let (api, mut wait) = (as_the_kubelet(&now)?, Wait::up_to(POD_TIMEOUT));
        for name in pods.iter().map(|pod| format!("{}-{}", pod.name(), change.node)) {
            // Once the pod is gone, a kubelet may no longer ask for it.
            while let Ok(Some(_)) =
                api.get(&Resource::new("v1", "pods").within("kube-system").named(&name)).await
            {
                wait.pause(format_args!("the pod {name} to end")).await?;
            }
        }
    }
    Ok(pods
        .iter()
        .map(|pod| format!("Move the static pod {} to {PROXIES}, once nothing uses it", pod.name()))
        .collect())
}

/// The programs that are connected to this port on loopback.
fn users_of(port: u16) -> Option<String> {
    let mut all = connections::established();
    all.retain(|it| it.remote.ip().is_loopback() && it.remote.port() == port);
    let owners = if all.is_empty() { return None } else { connections::owners() };
    let names = BTreeSet::from_iter(all.iter().filter_map(|it| owners.get(&it.inode)));
    (!names.is_empty()).then(|| text::list(names))
}
