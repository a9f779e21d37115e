//! Lock files. The kernel frees one when its holder dies.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::RUN_DIRECTORY;
use crate::files;
use crate::progress::Wait;

/// The name of the lock that serialises the runs on a node.
pub const RUN: &str = "run";
/// Longer than any wait of a run with default timeouts, but that of `finish` for further machines.
pub const PATIENCE: Duration = Duration::from_secs(15 * 60);

#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Lock {
    pub fn try_take(name: &str) -> Result<Option<Self>> {
        files::create_private_dir(Path::new(RUN_DIRECTORY)).context("this command must run as root")?;
        let path = Path::new(RUN_DIRECTORY).join(format!("{name}.lock"));
        let failed = || format!("cannot lock {}; this command must run as root", path.display());
        let file = File::create(&path).with_context(failed)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(failed),
        }
    }

    pub async fn take(name: &str, timeout: Duration) -> Result<Self> {
        let mut wait = Wait::up_to(timeout).polling_at_least_every(Duration::from_millis(20));
        loop {
            if let Some(lock) = Self::try_take(name)? {
                return Ok(lock);
            }
            wait.pause("another etcd-handoff on this machine to end").await?;
        }
    }

    pub fn is_held(name: &str) -> bool {
        matches!(Self::try_take(name), Ok(None))
    }
}
