//! JSON that outlives a run, and so carries a format number.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::refusal::{Reason, Refusal};

#[derive(Debug, Clone, Copy, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum FormatReason {
    NewerFormat,
}

impl Reason for FormatReason {}

/// A type whose JSON has the field `format`.
pub trait Stored: DeserializeOwned {
    /// The newest format that this release reads.
    const FORMAT: u32;
}

/// Refuses a newer format, whatever else the text holds. `what` names the text in messages.
pub fn decode<T: Stored>(json: &[u8], what: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Numbered {
        format: u32,
    }
    let damaged = || format!("{what} is damaged");
    let Numbered { format } = serde_json::from_slice(json).with_context(damaged)?;
    if format > T::FORMAT {
        let (version, newest) = (env!("CARGO_PKG_VERSION"), T::FORMAT);
        let observed =
            format!("{what} has format {format}, and etcd-handoff {version} knows formats up to {newest}");
        return Err(Refusal::new(
            FormatReason::NewerFormat,
            observed,
            "use the release that wrote it, or a later one",
        )
        .into());
    }
    serde_json::from_slice(json).with_context(damaged)
}
