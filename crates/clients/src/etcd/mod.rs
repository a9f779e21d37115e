//! The etcd client: one connection for each member, since most calls must reach a particular one.

mod any_member;
mod bolt;
mod cluster;
mod connection;
mod credentials;
pub mod database;
pub mod decrypt;
pub mod directory;
mod error;
pub mod hash;
pub mod peer;
pub mod proof;
pub mod quota;
pub mod scan;
pub mod snapshot;
pub mod stored;
mod transport;
pub mod wal;

pub use any_member::{AnyMember, OUTAGE_TIMEOUT};
pub use cluster::{Cluster, Unreachable};
pub use connection::{CALL_TIMEOUT, Connection};
pub use credentials::{Credentials, absolute};
pub use error::{Error, ErrorKind};
pub use planner::etcd::*;
use planner::refusal::UsageError;
pub use transport::{Dial, Stream};

/// Those of `urls` that are network addresses. A member may also advertise a Unix socket.
pub fn endpoints_in(urls: &[String]) -> impl Iterator<Item = Endpoint> {
    urls.iter().filter_map(|url| url.parse().ok())
}

/// The endpoints on a command line.
pub fn parse_endpoints(arguments: &[String]) -> Result<Vec<Endpoint>, UsageError> {
    Endpoint::parse_arguments(arguments).map_err(|error| UsageError(error.to_string()))
}
