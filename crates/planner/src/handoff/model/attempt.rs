//! What names an attempt at a handoff, and how far it has come.

use serde::{Deserialize, Serialize};

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Phase {
    Joining,
    Verified,
    Retiring,
    Removing,
    Complete,
    Aborting,
}

impl Phase {
    /// Whether `abort` can still bring the legacy cluster back.
    pub fn is_reversible(self) -> bool {
        !matches!(self, Self::Removing | Self::Complete)
    }
}

/// Tells one handoff from the next, also from the same machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AttemptId(pub u32);
