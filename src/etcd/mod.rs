//! The etcd client: one connection for each member, since most calls must reach a particular one.

mod any_member;
mod cluster;
mod connection;
mod credentials;
pub(crate) mod decrypt;
pub(crate) mod directory;
mod endpoint;
mod error;
pub mod hash;
pub(crate) mod membership;
mod model;
pub(crate) mod proof;
pub mod quota;
pub mod scan;
pub mod snapshot;
pub mod stored;
mod transport;
pub(crate) mod wal;

pub use any_member::{AnyMember, OUTAGE_TIMEOUT};
pub use cluster::{Cluster, Unreachable};
pub use connection::{CALL_TIMEOUT, Connection};
pub use credentials::{CredentialFlags, Credentials};
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind};
pub use model::{
    Alarm, AlarmKind, ClusterId, Member, MemberId, MemberView, Status, View, initial_cluster, quorum,
};
pub use transport::{Dial, Stream};
