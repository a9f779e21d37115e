//! File operations that hold up under a crash or a power cut.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Far above any real config, certificate bundle or manifest.
pub const MAX_INPUT_BYTES: u64 = 4 << 20;

/// Reads a file that a person or another program wrote.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_INPUT_BYTES,
        "{} is larger than the limit of {} MiB",
        path.display(),
        MAX_INPUT_BYTES >> 20
    );
    Ok(bytes)
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match read(path) {
        Err(error) if error.downcast_ref::<std::io::Error>().is_some_and(is_missing) => Ok(None),
        result => result.map(Some),
    }
}

/// Replaces `path` all at once, and durably. The temporary file is hidden, so the kubelet ignores it.
pub fn write_atomically(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::Builder::new().prefix(".etcd-handoff-").tempfile_in(parent(path))?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.write_all(contents.as_ref())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_parent(path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Like [`write_atomically`] for a file that exists: keeps its mode, and follows a symbolic link.
pub fn rewrite(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let (target, metadata) = fs::canonicalize(path)
        .and_then(|target| fs::metadata(&target).map(|metadata| (target, metadata)))
        .with_context(|| format!("cannot write {}", path.display()))?;
    write_atomically(&target, contents, metadata.permissions().mode() & 0o7777)
}

/// Like [`rewrite`], for a small JSON or YAML file that an abort must write. On a full disk it writes over the old
/// contents, which takes no new block, and pads with line ends so that one write is the whole change.
pub fn rewrite_even_if_full(path: &Path, contents: &str) -> Result<()> {
    let is_full =
        |error: &std::io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
    let overwrite = || -> std::io::Result<()> {
        let mut file = File::options().write(true).open(path)?;
        let length = usize::try_from(file.metadata()?.len()).unwrap_or_default();
        file.write_all(
            (contents.to_owned() + &"\n".repeat(length.saturating_sub(contents.len()))).as_bytes(),
        )?;
        file.sync_all()
    };
    match rewrite(path, contents) {
        Err(error) if error.downcast_ref().is_some_and(is_full) => overwrite().map_err(|_| error),
        result => result,
    }
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to)
        .and_then(|()| sync_parent(to))
        .and_then(|()| sync_parent(from))
        .with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    let result = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match result {
        Err(error) if !is_missing(&error) => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

/// Waits until a file, or a directory with all that it holds, is on disk.
pub fn sync_all(path: &Path) -> Result<()> {
    if path.is_dir() {
        entries(path)?.iter().try_for_each(|entry| sync_all(entry))?;
    }
    File::open(path)
        .and_then(|file| file.sync_all())
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Creates the directory for its owner alone. One that exists keeps its mode.
pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create the directory {}", path.display()))
}

/// The paths in a directory, sorted. A missing directory has none.
pub fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(directory).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match listed {
        Err(error) if is_missing(&error) => Vec::new(),
        other => other.with_context(|| format!("cannot list {}", directory.display()))?,
    };
    paths.sort();
    Ok(paths)
}

/// `path` if it is free, else the first free one of `NAME.1.EXT`, `NAME.2.EXT` and so on.
pub fn unused_path(path: &Path) -> PathBuf {
    let numbered = |number: u32| match path.extension() {
        Some(extension) => path.with_extension(format!("{number}.{}", extension.display())),
        None => path.with_extension(number.to_string()),
    };
    let mut candidates = std::iter::once(path.to_owned()).chain((1..).map(numbered));
    candidates.find(|candidate| candidate.symlink_metadata().is_err()).unwrap_or_else(|| path.to_owned())
}

/// The time in UTC, for a file name: `20260102T150405Z`.
pub fn timestamp() -> String {
    crate::clock::timestamp().replace(['-', ':'], "")
}

#[derive(Debug, Clone, Copy)]
pub struct Disk {
    pub filesystem: u64,
    pub free_bytes: u64,
}

/// The filesystem on which `path` lies, or would lie once created.
pub fn disk_of(path: &Path) -> Result<Disk> {
    use std::os::unix::fs::MetadataExt;
    let existing = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
    let failed = || format!("cannot measure the free space of {}", path.display());
    let space = nix::sys::statvfs::statvfs(existing).with_context(failed)?;
    let filesystem = fs::metadata(existing).with_context(failed)?.dev();
    Ok(Disk { filesystem, free_bytes: space.blocks_available().saturating_mul(space.fragment_size()) })
}

/// If standard output is a file, the shell has created it for everyone to read.
pub fn make_output_private() -> Result<()> {
    let output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    if output.metadata()?.is_file() {
        output
            .set_permissions(Permissions::from_mode(0o600))
            .context("cannot make the output file private")?;
    }
    Ok(())
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn sync_parent(path: &Path) -> std::io::Result<()> {
    File::open(parent(path))?.sync_all()
}

fn is_missing(error: &std::io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rewriting_keeps_the_mode_and_the_link() {
        let directory = tempfile::tempdir().unwrap();
        let (file, link) = (directory.path().join("file"), directory.path().join("link"));
        write_atomically(&file, "old", 0o640).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();

        rewrite(&link, "new").unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(entries(directory.path()).unwrap(), [file, link]);
    }

    #[test]
    fn an_unused_path_never_names_an_existing_file() {
        let directory = tempfile::tempdir().unwrap();
        let wanted = directory.path().join("backup.db");
        for expected in ["backup.db", "backup.1.db", "backup.2.db"] {
            let path = unused_path(&wanted);
            assert_eq!(path, directory.path().join(expected));
            fs::write(path, "").unwrap();
        }
    }

    #[test]
    fn endless_input_is_refused() {
        assert!(read(Path::new("/dev/zero")).unwrap_err().to_string().contains("limit of 4 MiB"));
    }
}
