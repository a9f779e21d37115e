//! etcd and kube-apiserver as plain processes on loopback: the quickest fixtures, and they need no root.

mod api_server;
mod etcd;

use std::net::Ipv4Addr;

pub use api_server::{ApiServer, ApiServerSpec, is_ready};
pub use etcd::{Etcd, EtcdMember, EtcdSpec};

/// A loopback address of its own lets each server use its usual ports beside other tests.
pub fn fresh_address() -> Ipv4Addr {
    Ipv4Addr::new(127, fastrand::u8(1..=254), fastrand::u8(..), fastrand::u8(1..=254))
}
