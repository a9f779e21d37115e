//! A bare machine's first process: as much of a kubelet as kubeadm and the product can tell apart.
//!
//! It runs static pods as plain processes, without probes, and keeps a Node and mirror pods.
//! Only the pods of [`images`] get their volumes.

mod bootstrap;
pub mod images;
mod node;
mod pods;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use anyhow::Result;
pub(crate) use bootstrap::KUBECONFIG;
pub(crate) use node::{lease_of, node_leases, now, ready};
pub(crate) use pods::{MANIFESTS, manifests_in};

/// A file here, named after a static pod, keeps that pod from starting.
pub const WITHHELD: &str = "/etc/lab/withheld";
/// While this file exists, no pod is started or stopped.
pub const FROZEN: &str = "/etc/lab/kubelet-frozen";
/// The annotation that marks a mirror pod.
pub(crate) const MIRROR: &str = "kubernetes.io/config.mirror";

pub fn run() -> Result<()> {
    let health = TcpListener::bind("127.0.0.1:10248")?;
    std::thread::spawn(move || {
        for mut stream in health.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok");
        }
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || runtime.block_on(node::keep_registered()));
    pods::supervise()
}

fn log(message: impl std::fmt::Display) {
    eprintln!("{} {message}", time::OffsetDateTime::now_utc().time());
}
