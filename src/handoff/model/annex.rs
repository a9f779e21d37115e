//! What is stored beside the record, under keys of its own: an older agent that rewrites the record
//! drops the fields that it does not know.

use serde::{Deserialize, Serialize};

/// No handoff may begin, since `open-gate --retry` is deleting this Machine.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClosedAdmission {
    pub format: u32,
    pub machine: String,
}
