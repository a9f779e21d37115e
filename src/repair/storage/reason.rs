//! The names of the refusals.

use crate::refusal::Reason;

#[derive(Debug, Clone, Copy, strum::IntoStaticStr, clap::ValueEnum, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum StorageReason {
    KeyUnproven,
    #[value(skip)]
    UnknownResource,
    #[value(skip)]
    AmbiguousResource,
    #[value(skip)]
    NoMigrationApi,
    #[value(skip)]
    NotInEtcd,
}

impl Reason for StorageReason {}
