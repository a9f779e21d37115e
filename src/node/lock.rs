//! Lock files. The kernel frees one when its holder dies.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clients::progress::Wait;
use clients::{files, process};

use super::RUN_DIRECTORY;

/// The name of the lock that serialises the runs on a node.
pub const RUN: &str = "run";
/// Longer than any wait of a run with default timeouts, but that of `finish` for further machines.
pub const TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(Debug)]
pub struct Lock {
    _file: File,
}

fn path_of(name: &str) -> PathBuf {
    Path::new(RUN_DIRECTORY).join(format!("{name}.lock"))
}

impl Lock {
    pub fn try_take(name: &str) -> Result<Option<Self>> {
        files::create_private_dir(Path::new(RUN_DIRECTORY)).context("this command must run as root")?;
        let path = path_of(name);
        let failed = || format!("cannot lock {}; this command must run as root", path.display());
        let mut file =
            File::options().create(true).truncate(false).write(true).open(&path).with_context(failed)?;
        match file.try_lock() {
            Ok(()) => {
                // Only `try_bypass` reads the process ID, so a failed write on a full disk is ignored.
                let _ = write!(file, "{:<10}", std::process::id());
                Ok(Some(Self { _file: file }))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(failed),
        }
    }

    /// While the holder is suspended, as by Ctrl-Z, one other process at a time may bypass the lock.
    pub fn try_bypass(name: &str) -> Result<Option<Self>> {
        let holder = std::fs::read_to_string(path_of(name)).ok().and_then(|id| id.trim().parse().ok());
        match holder.is_some_and(process::is_suspended) {
            true => Self::try_take(&format!("{name}-bypass")),
            false => Ok(None),
        }
    }

    pub async fn take(name: &str, timeout: Duration) -> Result<Self> {
        Self::wait_for(|| Self::try_take(name), timeout).await
    }

    /// Takes [`RUN`]. A run that changes nothing needs no lock, and so no root.
    pub async fn for_a_run_unless(changes_nothing: bool) -> Result<Option<Self>> {
        if changes_nothing { Ok(None) } else { Self::take(RUN, TIMEOUT).await.map(Some) }
    }

    pub async fn take_or_bypass(name: &str, timeout: Duration) -> Result<Self> {
        Self::wait_for(
            || Self::try_take(name)?.map_or_else(|| Self::try_bypass(name), |lock| Ok(Some(lock))),
            timeout,
        )
        .await
    }

    async fn wait_for(try_take: impl Fn() -> Result<Option<Self>>, timeout: Duration) -> Result<Self> {
        let mut wait = Wait::up_to(timeout).polling_at_least_every(Duration::from_millis(20));
        loop {
            if let Some(lock) = try_take()? {
                return Ok(lock);
            }
            wait.pause("another etcd-handoff on this machine to end").await?;
        }
    }

    /// It changes whenever any process takes the lock.
    pub fn last_taken(name: &str) -> Option<SystemTime> {
        path_of(name).metadata().and_then(|file| file.modified()).ok()
    }

    pub fn is_held(name: &str) -> bool {
        matches!(Self::try_take(name), Ok(None))
    }
}
