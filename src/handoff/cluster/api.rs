//! Admin access to single API servers. The shared endpoint would not tell which one answered.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{Access, Client, Request, Resource};
use clients::kubeadm::ADMIN_KUBECONFIG;
use clients::network;
use clients::pki::Authority;
use futures::future::{join_all, select_ok};

/// The lifetime of an admin certificate. It is never written to disk, and each client gets a new one.
pub const LIFETIME: Duration = Duration::from_secs(3600);
/// How long to wait when testing whether an API server's port is open.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

pub enum ApiAccess {
    ClusterCa(Box<Authority>),
    Kubeconfig(Box<Access>),
}

impl ApiAccess {
    /// Prefers the cluster CA's key, which works before kubeadm has written a kubeconfig, and after one has
    /// expired.
    pub fn find(pki: &Path) -> Result<Self> {
        let no_ca = match Authority::load(&pki.join("ca.crt"), &pki.join("ca.key")) {
            Ok(ca) => return Ok(Self::ClusterCa(ca.into())),
            Err(error) => error,
        };
        let access = Access::from_files(&[ADMIN_KUBECONFIG.into()], None)
            .with_context(|| format!("this node has no access to Kubernetes: {no_ca:#}"))?;
        Ok(Self::Kubeconfig(access.into()))
    }

    /// `authority` is `HOST:PORT`.
    pub fn client(&self, authority: impl Display, timeout: Duration) -> Result<Client> {
        let server = format!("https://{authority}").parse()?;
        let access = match self {
            Self::ClusterCa(ca) => as_admin(ca, server)?,
            Self::Kubeconfig(access) => Access { server, ..*access.clone() },
        };
        Ok(Client::new(Access { direct: true, ..access }).with_timeout(timeout))
    }

    /// Clients for the addresses that accept a connection. One that a firewall drops would delay every request.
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

/// The first successful answer, when all of `clients` are asked at once.
pub async fn first_answer<T, F: Future<Output = Result<T>>>(
    clients: &[Client],
    ask: impl Fn(Client) -> F,
) -> Result<T> {
    anyhow::ensure!(!clients.is_empty(), "none is known");
    let asking: Vec<_> = clients.iter().map(|client| Box::pin(ask(client.clone()))).collect();
    Ok(select_ok(asking).await?.0)
}

/// The first of `clients` whose API server says that it is ready.
pub async fn first_ready(clients: &[Client]) -> Result<Client> {
    first_answer(clients, |client| async { require_ready(&client).await.map(|()| client) }).await
}

/// The same for the API servers at `addresses`, with this node's credentials.
pub async fn first_ready_at(addresses: &[SocketAddr], pki: &Path, timeout: Duration) -> Result<Client> {
    first_ready(&ApiAccess::find(pki)?.clients(addresses, timeout)).await
}
