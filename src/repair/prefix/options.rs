//! What the operator asks of `prefix migrate`.

use std::path::PathBuf;

use super::prefixes::Prefixes;
use super::reason::PrefixReason;
use crate::etcd::{Credentials, Endpoint};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Copy,
    /// Copy, then delete the old keys.
    Move,
    DeleteOnly,
}

pub struct Options {
    pub endpoints: Vec<Endpoint>,
    pub credentials: Credentials,
    pub prefixes: Prefixes,
    pub mode: Mode,
    pub force: bool,
    /// `None` for a dry run.
    pub backup_file: Option<PathBuf>,
    pub skip_checks: Vec<PrefixReason>,
}

impl Options {
    pub(super) fn skips(&self, reason: PrefixReason) -> bool {
        self.skip_checks.contains(&reason)
    }
}
