//! Addresses and ports, as this machine sees them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use planner::etcd::endpoint::split_port;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(3);

/// The address from which this machine would reach `peer`. No packet is sent.
pub fn source_address(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The address on the default route, which kubeadm advertises unless told otherwise.
pub fn default_route_address() -> Option<IpAddr> {
    // Addresses reserved for documentation, which only a default route covers.
    let nowhere: [IpAddr; 2] =
        [Ipv4Addr::new(203, 0, 113, 1).into(), Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into()];
    nowhere.into_iter().find_map(source_address)
}

pub fn local_addresses() -> Vec<IpAddr> {
    let addresses =
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        address
            .as_sockaddr_in()
            .map(|v4| v4.ip().into())
            .or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    addresses.filter_map(ip).collect()
}

/// The name that kubeadm gives a Node unless told otherwise.
pub fn host_name() -> Result<String> {
    Ok(nix::unistd::gethostname()
        .context("cannot read the host name")?
        .to_string_lossy()
        .trim()
        .to_lowercase())
}

pub async fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    let found = timeout(TIMEOUT, tokio::net::lookup_host((host, 0))).await.ok().and_then(Result::ok);
    Ok(found
        .with_context(|| format!("the name {host} does not resolve"))?
        .map(|address| address.ip())
        .collect())
}

/// The host, and the addresses that it has here.
pub async fn spellings_of(host: &str) -> Vec<String> {
    let addresses = resolve(host).await.unwrap_or_default();
    [host.to_owned()].into_iter().chain(addresses.iter().map(ToString::to_string)).collect()
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Like [`is_loopback`], but also true of a name that resolves only to loopback.
pub async fn leads_to_loopback(host: &str) -> bool {
    is_loopback(host) || resolve(host).await.is_ok_and(|addresses| addresses.iter().all(IpAddr::is_loopback))
}

/// Opens a TCP connection and closes it again.
pub async fn knock(address: SocketAddr) -> Result<()> {
    timeout(TIMEOUT, tokio::net::TcpStream::connect(address)).await.ok().context("no answer")??;
    Ok(())
}

/// Splits `HOST`, `HOST:PORT` or a URL. The host comes without brackets.
pub fn host_and_port(endpoint: &str, default_port: u16) -> Option<(String, u16)> {
    if endpoint.parse::<IpAddr>().is_ok() {
        return Some((endpoint.into(), default_port));
    }
    let (rest, default_port) =
        endpoint.strip_prefix("https://").map_or((endpoint, default_port), |rest| (rest, 443));
    let (host, port) = split_port(rest.trim().split(['/', '?', '#']).next()?.rsplit('@').next()?)?;
    let host = url::Host::parse_opaque(host).ok()?.to_string();
    Some((host.trim_matches(['[', ']']).to_lowercase(), port.unwrap_or(default_port)))
}

/// `HOST:PORT`, with brackets around an IPv6 address.
pub fn authority((host, port): &(String, u16)) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_an_endpoint_in_each_of_kubeadms_forms() {
        for (text, expected) in [
            ("API.example.com", "api.example.com:6443"),
            ("api:443", "api:443"),
            ("https://api", "api:443"),
            ("https://10.0.0.1:8443/", "10.0.0.1:8443"),
            ("https://user:secret@api:8443/path?a=b:1", "api:8443"),
            ("fd00::1", "[fd00::1]:6443"),
            ("[fd00::1]:7443", "[fd00::1]:7443"),
        ] {
            assert_eq!(authority(&host_and_port(text, 6443).unwrap()), expected);
        }
        for text in ["", "a:b", "a:65536", ":1", "a b", "[a]", "https://fd00::1"] {
            assert_eq!(host_and_port(text, 6443), None, "{text}");
        }
    }
}
