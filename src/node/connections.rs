//! This node's TCP connections, and the programs that have them.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use procfs::net::{TcpState, tcp, tcp6};
use procfs::process::{FDTarget, all_processes};

pub struct Connection {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub inode: u64,
}

pub fn established() -> Vec<Connection> {
    // A listener on both families sees its IPv4 clients at mapped addresses.
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let all = [tcp(), tcp6()].into_iter().flatten().flatten().filter(|it| it.state == TcpState::Established);
    all.map(|it| Connection {
        local: plain(it.local_address),
        remote: plain(it.remote_address),
        inode: it.inode,
    })
    .collect()
}

/// Those that the other end has opened.
pub fn inbound() -> Vec<Connection> {
    let listeners = [tcp(), tcp6()].into_iter().flatten().flatten().filter(|it| it.state == TcpState::Listen);
    let ports = Vec::from_iter(listeners.map(|it| it.local_address.port()));
    established().into_iter().filter(|it| ports.contains(&it.local.port())).collect()
}

/// The name of the program that has each socket, by inode. It reads every process's open files.
pub fn owners() -> BTreeMap<u64, String> {
    let mut owners = BTreeMap::new();
    for process in all_processes().into_iter().flatten().flatten() {
        // The kernel's name for a program that starts itself through /proc is `exe`.
        let Some(name) =
            process.cmdline().ok().and_then(|words| Some(words.first()?.rsplit('/').next()?.to_owned()))
        else {
            continue;
        };
        for file in process.fd().into_iter().flatten().flatten() {
            if let FDTarget::Socket(inode) = file.target {
                owners.insert(inode, name.split(' ').next().unwrap_or_default().chars().take(40).collect());
            }
        }
    }
    owners
}
