//! The names of the refusals.

use crate::refusal::Reason;

/// Those that `--skip-check` does not offer would lose data whatever the operator knows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, clap::ValueEnum, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum PrefixReason {
    ApiServerRunning,
    CopyIncomplete,
    NewPrefixEmpty,
    Quota,
    SiblingPrefix,
    TargetWithoutSource,
    ValueBoundToKey,
    #[value(skip)]
    PrefixOverlap,
    #[value(skip)]
    TargetConflict,
}

impl Reason for PrefixReason {}
