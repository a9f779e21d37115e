//! The process of this node's API server, and its listening socket.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use clients::network;
use clients::process::Process;
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{SockaddrStorage, getsockname, getsockopt, setsockopt, sockopt};

const LOOPBACK: &str = "lo";
const ANY_DEVICE: &str = "";

pub fn processes(address: SocketAddr) -> impl Iterator<Item = Process> {
    let flag = format!("--advertise-address={}", address.ip());
    Process::on_host_network("kube-apiserver").filter(move |process| process.has_word(&flag))
}

/// Signals the API server. Returns whether any process received the signal.
pub fn signal(api_server: SocketAddr, signal: Signal) -> bool {
    processes(api_server).filter(|process| kill(process.id, signal).is_ok()).count() > 0
}

/// An API server that has stopped listening keeps its watches open until the kubelet kills it, 30 s
/// later. Once its etcd is gone they deliver nothing, and their clients cannot tell. A second SIGTERM
/// makes it exit, so that they resume elsewhere.
pub fn end_watches_of(api_server: SocketAddr) {
    signal(api_server, Signal::SIGTERM);
}

/// Binds the listening socket to loopback. `false` if it cannot be had from the process, as before Linux 5.6.
pub fn refuse_clients(api_server: SocketAddr) -> bool {
    bind_listeners(api_server, LOOPBACK) > 0
}

/// Undoes all of a drain.
pub fn admit_clients(api_server: SocketAddr) {
    bind_listeners(api_server, ANY_DEVICE);
    hold_answers(api_server, false);
}

/// Makes the kernel hold back what the API server sends to its present clients, or lets that go. Closing a
/// connection lets it go too, and so does the kernel after 200 ms. `false` if there is no client.
pub fn hold_answers(api_server: SocketAddr, holds: bool) -> bool {
    // It is its own client through loopback, and cannot stop without those answers.
    let is_from_outside = |peer: SocketAddr| !peer.ip().to_canonical().is_loopback();
    let is_client = |socket: &OwnedFd| {
        let peer = rustix::net::getpeername(socket).ok().flatten().and_then(|it| it.try_into().ok());
        port_of(socket) == Some(api_server.port()) && peer.is_some_and(is_from_outside)
    };
    let clients = processes(api_server).flat_map(|process| process.sockets()).filter(is_client);
    clients.filter(|socket| rustix::net::sockopt::set_tcp_cork(socket, holds).is_ok()).count() > 0
}

/// Whether the API server listens, even if its socket is bound to loopback.
pub async fn is_listening(api_server: SocketAddr) -> bool {
    listeners(api_server).next().is_some() || network::knock(api_server).await.is_ok()
}

fn bind_listeners(api_server: SocketAddr, device: &str) -> usize {
    let bind = |socket: &OwnedFd| {
        setsockopt(socket, sockopt::BindToDevice, &OsString::from(device))
            .inspect_err(|error| tracing::debug!("cannot change the API server's listener: {error}"))
    };
    listeners(api_server).filter(|socket| bind(socket).is_ok()).count()
}

fn listeners(api_server: SocketAddr) -> impl Iterator<Item = OwnedFd> {
    let is_listener = move |socket: &OwnedFd| {
        getsockopt(socket, sockopt::AcceptConn) == Ok(true) && port_of(socket) == Some(api_server.port())
    };
    processes(api_server).filter_map(move |process| process.sockets().find(is_listener))
}

fn port_of(socket: &OwnedFd) -> Option<u16> {
    let address = getsockname::<SockaddrStorage>(socket.as_raw_fd()).ok()?;
    address.as_sockaddr_in().map(|v4| v4.port()).or(address.as_sockaddr_in6().map(|v6| v6.port()))
}
