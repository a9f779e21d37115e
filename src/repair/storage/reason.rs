//! The names of the refusals.

use crate::refusal::Reason;

#[derive(Debug, Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum StorageReason {
    UnknownResource,
    AmbiguousResource,
    NoMigrationApi,
    NotInEtcd,
}

impl Reason for StorageReason {}
