//! Asks each API server whether it is ready. Its mirror pod and its Endpoints entry remain when it is down.

use std::fmt;
use std::io::ErrorKind;
use std::net::SocketAddr;

use clients::kube::{ApiError, Client};
use futures::future::join_all;
use tokio::net::TcpStream;

use super::api::{self, PROBE_TIMEOUT};
use super::legacy::{LegacyCluster, addresses_of};

pub const FIX: &str = "on that control plane, see why with `crictl ps --all --name kube-apiserver` and `crictl logs`, \
    and correct /etc/kubernetes/manifests/kube-apiserver.yaml";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// `/readyz` answers with a server error.
    NotReady,
    /// The connection is refused. From another machine, a firewall may be the cause.
    Closed,
    /// There is no answer, or none that this machine can trust.
    Unknown,
}

pub struct ApiServerHealth {
    /// The control-plane Node that has this address.
    pub node: Option<String>,
    pub address: SocketAddr,
    pub health: Health,
}

pub async fn of(legacy: &LegacyCluster) -> Vec<ApiServerHealth> {
    let of_one = async |address: &SocketAddr| {
        let node = legacy.control_planes.iter().find(|node| addresses_of(node).contains(&address.ip()));
        let health = ask(*address, legacy.api_clients.get(address)).await;
        ApiServerHealth { node: node.map(|node| node.metadata.name.clone()), address: *address, health }
    };
    join_all(legacy.api_addresses.iter().map(of_one)).await
}

async fn ask(address: SocketAddr, client: Option<&Client>) -> Health {
    match (tokio::time::timeout(PROBE_TIMEOUT, TcpStream::connect(address)).await, client) {
        (Ok(Err(error)), _) if error.kind() == ErrorKind::ConnectionRefused => Health::Closed,
        (Ok(Ok(_)), Some(client)) => match api::require_ready(client).await {
            Ok(()) => Health::Ready,
            Err(error) if ApiError::status_of(&error).is_some_and(|it| it.is_server_error()) => {
                Health::NotReady
            }
            Err(_) => Health::Unknown,
        },
        _ => Health::Unknown,
    }
}

impl Health {
    /// `None` if this machine cannot tell.
    pub fn is_ready(self) -> Option<bool> {
        (self != Self::Unknown).then_some(self == Self::Ready)
    }
}

impl fmt::Display for ApiServerHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.health {
            Health::Ready => "is ready",
            Health::NotReady => "is not ready",
            Health::Closed => "refuses connections",
            Health::Unknown => "has not said that it is ready",
        };
        match &self.node {
            Some(node) => write!(f, "the API server on {node} ({}) {state}", self.address),
            None => write!(f, "the API server at {} {state}", self.address),
        }
    }
}
