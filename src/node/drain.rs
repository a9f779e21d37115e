//! Turns new clients away from this node's API server, so that it can stop without failing a request.
//!
//! An API server that stops fails each client that has connected, but not yet asked. A balancer cannot
//! repeat that request, whereas it takes a refused connection to another server. The kernel refuses
//! them once the listening socket is tied to the loopback device, which lasts only as long as the socket.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{SockaddrStorage, getsockname, getsockopt, setsockopt, sockopt};

use super::control_plane;
use crate::kubeadm::parse_flags;
use crate::{crash_point, network};

/// For a client 100 ms away to finish its handshake and send its request.
const FIRST_REQUESTS: Duration = Duration::from_millis(250);
/// A running kubelet acts on a moved manifest well within this.
const KUBELET_ACTS: Duration = Duration::from_secs(3);
const SLOW_KUBELET_ACTS: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(50);
const LOOPBACK: &str = "lo";
const ANY_DEVICE: &str = "";

/// Turns clients away, calls `stop`, and admits them again if the API server does not stop after all.
/// It only calls `stop` where the kernel lends no sockets, as before Linux 5.6.
pub async fn before(api_server: SocketAddr, stop: impl FnOnce() -> Result<()>) -> Result<()> {
    if drains_itself(api_server) || tie_listeners(api_server, LOOPBACK) == 0 {
        return stop();
    }
    crash_point::after("turn-clients-away");
    tokio::time::sleep(FIRST_REQUESTS).await;
    let outcome = stop();
    if outcome.is_ok() {
        closes_within(KUBELET_ACTS, api_server).await;
    }
    admit_clients(api_server);
    outcome
}

/// Whether it listens on, well after its manifest has moved.
pub async fn is_left_running(api_server: SocketAddr) -> bool {
    !drains_itself(api_server) && !closes_within(SLOW_KUBELET_ACTS, api_server).await
}

async fn closes_within(limit: Duration, api_server: SocketAddr) -> bool {
    let closing = async {
        while is_listening(api_server).await {
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    tokio::time::timeout(limit, closing).await.is_ok()
}

/// Such an API server first fails its health checks and serves on, which suits every balancer.
fn drains_itself(api_server: SocketAddr) -> bool {
    control_plane::api_servers_at(api_server).any(|process| delays_shutdown(&process.words))
}

fn delays_shutdown(command_line: &[String]) -> bool {
    let flags = parse_flags(command_line.iter().map(String::as_str));
    let delay = flags.iter().rfind(|(name, _)| *name == "shutdown-delay-duration");
    delay.is_some_and(|(_, delay)| delay.contains(|digit| matches!(digit, '1'..='9')))
}

/// Also for a run that was killed in [`before`].
pub fn admit_clients(api_server: SocketAddr) {
    tie_listeners(api_server, ANY_DEVICE);
}

/// Also true of one that turns clients away.
pub async fn is_listening(api_server: SocketAddr) -> bool {
    listeners(api_server).next().is_some() || network::knock(api_server).await.is_ok()
}

fn tie_listeners(api_server: SocketAddr, device: &str) -> usize {
    let tie = |socket: &OwnedFd| {
        setsockopt(socket, sockopt::BindToDevice, &OsString::from(device))
            .inspect_err(|error| tracing::debug!("cannot change the API server's listener: {error}"))
    };
    listeners(api_server).filter(|socket| tie(socket).is_ok()).count()
}

fn listeners(api_server: SocketAddr) -> impl Iterator<Item = OwnedFd> {
    let is_listener = move |socket: &OwnedFd| {
        getsockopt(socket, sockopt::AcceptConn) == Ok(true) && port_of(socket) == Some(api_server.port())
    };
    control_plane::api_servers_at(api_server).filter_map(move |process| process.sockets().find(is_listener))
}

fn port_of(socket: &OwnedFd) -> Option<u16> {
    let address = getsockname::<SockaddrStorage>(socket.as_raw_fd()).ok()?;
    address.as_sockaddr_in().map(|v4| v4.port()).or(address.as_sockaddr_in6().map(|v6| v6.port()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_delay_above_zero_counts() {
        let delays = |flags: &str| delays_shutdown(&flags.split(' ').map(String::from).collect::<Vec<_>>());
        assert!(delays("--shutdown-delay-duration=70s") && delays("--shutdown-delay-duration 0.5s"));
        assert!(!delays("--secure-port=6443") && !delays("--shutdown-delay-duration=0s"));
    }
}
