//! Admin access to single API servers. The shared endpoint would not tell which one answered.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{Access, Client, Request, Resource};
use clients::kubeadm::ADMIN_KUBECONFIG;
use clients::network;
use clients::pki::Authority;
use futures::future::{join_all, select_ok};

/// Of an admin certificate. It stays in memory, and each client gets a new one.
pub const LIFETIME: Duration = Duration::from_secs(3600);
/// For finding out whether an API server's port is open.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

pub enum ApiAccess {
    ClusterCa(Box<Authority>),
    Kubeconfig(Box<Access>),
}

impl ApiAccess {
    /// The cluster CA's key serves before kubeadm has written a kubeconfig, and after one has expired.
    pub fn find(pki: &Path) -> Result<Self> {
        Authority::load(&pki.join("ca.crt"), &pki.join("ca.key"))
            .map(|ca| Self::ClusterCa(ca.into()))
            .or_else(|no_ca| {
                let access = Access::from_files(&[PathBuf::from(ADMIN_KUBECONFIG)], None);
                Ok(Self::Kubeconfig(
                    access
                        .with_context(|| format!("this node has no access to Kubernetes: {no_ca:#}"))?
                        .into(),
                ))
            })
    }

    pub fn client(&self, address: SocketAddr, timeout: Duration) -> Result<Client> {
        self.client_of(&address.to_string(), timeout)
    }

    /// `authority` is `HOST:PORT`.
    pub fn client_of(&self, authority: &str, timeout: Duration) -> Result<Client> {
        let server = format!("https://{authority}").parse()?;
        let access = match self {
            Self::ClusterCa(ca) => as_admin(ca, server)?,
            Self::Kubeconfig(access) => Access { server, ..*access.clone() },
        };
        Ok(Client::new(Access { direct: true, ..access }).with_timeout(timeout))
    }

    /// Leaves out the addresses that a firewall keeps silent, so that they delay no request.
    pub async fn reachable_clients(&self, addresses: &[SocketAddr], timeout: Duration) -> Vec<Client> {
        let probe = async |address: &SocketAddr| {
            matches!(tokio::time::timeout(PROBE_TIMEOUT, network::knock(*address)).await, Ok(Ok(())))
                .then_some(*address)
        };
        let open: Vec<_> = join_all(addresses.iter().map(probe)).await.into_iter().flatten().collect();
        self.clients(&open, timeout)
    }

    pub fn clients(&self, addresses: &[SocketAddr], timeout: Duration) -> Vec<Client> {
        addresses.iter().filter_map(|address| self.client(*address, timeout).ok()).collect()
    }
}

/// Access as `system:masters`, with a new certificate that is valid for [`LIFETIME`].
pub(crate) fn as_admin(ca: &Authority, server: url::Url) -> Result<Access> {
    let identity = ca.issue_client("etcd-handoff", "system:masters", LIFETIME)?.identity()?;
    Ok(Access::with_certificate(server, ca.bundle().to_vec(), identity))
}

pub async fn require_ready(client: &Client) -> Result<()> {
    client.send(Request::get(&Resource::path("/readyz"))).await.map(drop)
}

/// The first of `clients` whose API server says that it is ready.
pub async fn first_ready(clients: &[Client]) -> Result<Client> {
    anyhow::ensure!(!clients.is_empty(), "none is known");
    let asking =
        clients.iter().map(|client| Box::pin(async { require_ready(client).await.map(|()| client.clone()) }));
    Ok(select_ok(asking).await?.0)
}
