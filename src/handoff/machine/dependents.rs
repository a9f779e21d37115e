//! What still depends on a legacy host, and for how long the host can be depended on. Its agent publishes both.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use clients::etcd::{Endpoint, endpoints_in};
use clients::kubeadm::{Component, this_node};
use clients::network;
use clients::pki::{Certificate, tls};
use planner::handoff::model::{Clients, Expiry, Record};

use crate::node::connections::{self, Connection};

const MOST_NAMED: usize = 10;
const TIMEOUT: Duration = Duration::from_secs(2);
/// Of the API server and of etcd.
const CERTIFICATE_FLAGS: [&str; 6] = [
    "tls-cert-file",
    "etcd-certfile",
    "kubelet-client-certificate",
    "proxy-client-cert-file",
    "cert-file",
    "peer-cert-file",
];

#[derive(Default)]
pub struct ClientFinder {
    /// The programs behind this node's connections to etcd, by inode. Most last, and looking them up is costly.
    programs: BTreeMap<u64, String>,
}

impl ClientFinder {
    pub fn find(&mut self, api_server: SocketAddr, record: &Record) -> Clients {
        let (all, own) = (connections::established(), network::local_addresses());
        let members: Vec<_> =
            record.legacy.members.iter().flat_map(|it| endpoints_in(&it.client_urls)).collect();
        let is_member = |address: &SocketAddr| {
            let is_here = address.ip().is_loopback() || own.contains(&address.ip());
            members
                .iter()
                .any(|it| it.port == address.port() && (is_here || it.address() == Some(address.ip())))
        };
        // The agent on another control plane names that one's programs.
        let legacy = record.legacy.nodes.iter().flat_map(|node| node.addresses.iter().copied());
        let control_planes: Vec<IpAddr> =
            legacy.chain(record.group.nodes().map(|node| node.address)).collect();
        let strangers = |is_served: &dyn Fn(&SocketAddr) -> bool| {
            let remotes = all.iter().filter(|it| is_served(&it.local)).map(|it| it.remote.ip());
            let is_stranger =
                |it: &IpAddr| !it.is_loopback() && !own.contains(it) && !control_planes.contains(it);
            remotes.filter(is_stranger).map(|address| address.to_string()).collect::<BTreeSet<_>>()
        };
        let mut etcd = strangers(&is_member);
        etcd.extend(self.programs_of(all.iter().filter(|it| is_member(&it.remote))));
        Clients { api_server: first_few(strangers(&|local| *local == api_server)), etcd: first_few(etcd) }
    }

    fn programs_of<'a>(&mut self, to_etcd: impl Iterator<Item = &'a Connection>) -> Vec<String> {
        let inodes: BTreeSet<_> = to_etcd.map(|it| it.inode).collect();
        if inodes.iter().any(|inode| !self.programs.contains_key(inode)) {
            self.programs = connections::owners();
        }
        self.programs.retain(|inode, _| inodes.contains(inode));
        let is_ours =
            |name: &str| ["etcd", "kube-apiserver"].contains(&name) || name.starts_with("etcd-handoff");
        self.programs.values().filter(|name| !is_ours(name)).map(|name| format!("its own {name}")).collect()
    }
}

fn first_few(names: BTreeSet<String>) -> Vec<String> {
    let others = names.len().checked_sub(MOST_NAMED).filter(|others| *others > 0);
    names.into_iter().take(MOST_NAMED).chain(others.map(|others| format!("and {others} more"))).collect()
}

/// External members have no agent, so each is asked for its serving certificate.
pub async fn first_expiry(record: &Record, is_stacked: bool) -> Option<Expiry> {
    let pods = [Component::KubeApiserver, Component::Etcd].map(|it| this_node::manifest(it).ok().flatten());
    let paths = pods.iter().flatten().flat_map(|pod| CERTIFICATE_FLAGS.map(|flag| pod.file(flag))).flatten();
    let mut all: Vec<_> =
        paths.filter_map(|path| Some((Certificate::load(&path).ok()?, path.display().to_string()))).collect();
    for member in record.legacy.members.iter().filter(|_| !is_stacked) {
        let Some(endpoint): Option<Endpoint> = endpoints_in(&member.client_urls).find(|it| it.tls) else {
            continue;
        };
        let served = tls::served_certificate(&endpoint.host(), endpoint.port, TIMEOUT).await.ok();
        all.extend(served.map(|it| (it, format!("the server certificate of {}", member.name))));
    }
    let (first, certificate) = all.into_iter().min_by_key(|(it, _)| it.not_after)?;
    Some(Expiry { at: humantime::format_rfc3339_seconds(first.not_after).to_string(), certificate })
}
