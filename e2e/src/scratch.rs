//! Where a test keeps its data, which goes with it, and its logs, which stay.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use tempfile::TempDir;

use crate::tools::cache;

/// A directory on the cache's disk. One left by a killed test is removed by the next.
pub fn directory() -> Result<TempDir> {
    sweep();
    let parent = cache::root().join("scratch");
    fs::create_dir_all(&parent)?;
    Ok(tempfile::Builder::new().prefix(&format!("{}-", std::process::id())).tempdir_in(parent)?)
}

/// Removes the scratch directories of processes that have ended.
pub fn sweep() {
    for entry in fs::read_dir(cache::root().join("scratch")).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.split_once('-').is_some_and(|(owner, _)| !Path::new("/proc").join(owner).exists()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// `target/lab/TEST`, after the name of this thread, emptied at its first use in a run.
pub fn logs() -> Result<PathBuf> {
    static IN_USE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let name = std::thread::current().name().unwrap_or("unnamed").replace("::", ".");
    let path = repository().join("target/lab").join(name);
    if IN_USE.lock().unwrap_or_else(PoisonError::into_inner).insert(path.clone()) {
        let _ = fs::remove_dir_all(&path);
    }
    fs::create_dir_all(&path)?;
    Ok(path)
}

pub fn repository() -> &'static Path {
    let e2e = Path::new(env!("CARGO_MANIFEST_DIR"));
    e2e.parent().unwrap_or(e2e)
}
