//! The file that holds a snapshot until it is whole.
//!
//! It has one fixed name, so that killed runs leave nothing that piles up. A snapshot holds every
//! Secret, so whatever is found under that name is removed, and never written to.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::OFlag;

use crate::files;

const NAME: &str = ".etcd-handoff-snapshot.part";
const BUSY: &str = "another run is saving a snapshot in that directory";

/// Locked while it lives, and removed when it is dropped.
pub struct Partial {
    path: PathBuf,
    file: File,
}

impl Partial {
    pub fn create(directory: &Path) -> Result<Self> {
        let path = directory.join(NAME);
        remove_leftover(&path)?;
        match File::options().write(true).create_new(true).mode(0o600).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(BUSY),
            created => {
                let file = created?;
                lock(&file, &path)?;
                Ok(Self { path, file })
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> Result<File> {
        Ok(self.file.try_clone()?)
    }

    pub fn rename(self, to: &Path) -> Result<()> {
        ensure!(is_at(&self.file, &self.path), "someone has removed or replaced {}", self.path.display());
        files::rename(&self.path, to)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn remove_leftover(path: &Path) -> Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    let in_the_way =
        || format!("{} is in the way; remove it, unless another run is saving it", path.display());
    let _locked = if found.is_file() {
        // NFS locks only a file that is open for writing.
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        let file =
            File::options().write(true).custom_flags(flags.bits()).open(path).with_context(in_the_way)?;
        lock(&file, path)?;
        Some(file)
    } else {
        None
    };
    fs::remove_file(path).with_context(in_the_way)
}

/// Between the opening and the lock, another run may have taken the file for a leftover.
fn lock(file: &File, path: &Path) -> Result<()> {
    match file.try_lock() {
        Ok(()) if is_at(file, path) => Ok(()),
        Ok(()) | Err(TryLockError::WouldBlock) => bail!(BUSY),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", path.display()))
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let [open, named] =
        [file.metadata(), path.symlink_metadata()].map(|it| it.ok().map(|it| (it.dev(), it.ino())));
    open.is_some() && open == named
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_run_excludes_another_and_leaves_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let first = Partial::create(directory.path()).unwrap();
        assert_eq!(Partial::create(directory.path()).err().unwrap().to_string(), BUSY);
        assert!(is_at(&first.file, &first.path));
        drop(first);
        assert!(files::entries(directory.path()).unwrap().is_empty());
    }

    #[test]
    fn a_file_that_took_its_place_does_not_become_the_snapshot() {
        let directory = tempfile::tempdir().unwrap();
        let (path, snapshot) = (directory.path().join(NAME), directory.path().join("snapshot.db"));
        let partial = Partial::create(directory.path()).unwrap();
        fs::remove_file(&path).unwrap();
        fs::write(&path, "other").unwrap();
        assert!(partial.rename(&snapshot).is_err());
        assert_eq!(files::entries(directory.path()).unwrap(), [path]);
    }
}
