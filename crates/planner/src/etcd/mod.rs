//! etcd as plain data, and the rules for changing its membership.

mod credentials;
pub mod endpoint;
pub mod membership;
mod model;
mod snapshot;

pub use credentials::CredentialFlags;
pub use endpoint::Endpoint;
pub use model::{
    Alarm, AlarmKind, ClusterId, Hashes, LogPosition, Member, MemberId, MemberView, Status, View,
    initial_cluster, quorum,
};
pub use snapshot::Snapshot;
