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

/// Refuses a format above `newest`, whatever else the text holds. `what` names the text in messages.
pub fn decode<T: DeserializeOwned>(json: &[u8], newest: u32, what: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Numbered {
        format: u32,
    }
    let damaged = || format!("{what} is damaged");
    let Numbered { format } = serde_json::from_slice(json).with_context(damaged)?;
    if format > newest {
        let version = env!("CARGO_PKG_VERSION");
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
