//! What is remembered of a snapshot.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub path: PathBuf,
    pub bytes: u64,
    /// Of the whole file. Earlier releases stored the trailer here, which covers only the database.
    pub sha256: String,
    /// The snapshot holds at least this revision.
    pub revision: i64,
}

impl std::fmt::Display for Snapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({}, revision {})", self.path.display(), text::bytes(self.bytes), self.revision)
    }
}
