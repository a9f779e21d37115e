//! Keeps `kubeadm init` from starting. Under cloud-init it runs even after a failed hook, and would
//! found an empty cluster under the production CA.
//!
//! The block is one line above the config: a document separator with text after it. kubeadm rejects
//! that before it does anything, whatever preflight errors it ignores, and quotes the text.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::files;

const MARK: &str = "--- etcd-handoff blocks kubeadm init: ";
const WHERE_TO_LOOK: &str = "see `journalctl -t etcd-handoff`, then run `etcd-handoff prekubeadm` again";
const MAX_REASON_CHARS: usize = 600;

/// Blocks kubeadm, or replaces the reason of an earlier block. Without a config, kubeadm cannot start anyway.
pub fn set(config: &Path, reason: &str) -> Result<()> {
    let reason: String =
        reason.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_REASON_CHARS).collect();
    let written = read(config).and_then(|contents| match contents {
        Some(contents) => {
            write(config, &[format!("{MARK}{reason}; {WHERE_TO_LOOK}\n").as_bytes(), &contents].concat())
        }
        None => Ok(()),
    });
    // On a full disk, or with a file too large to read, a rename still works.
    written.or_else(|error| match is_set(config) {
        true => Ok(()),
        false => files::rename(config, &hidden(config)).map_err(|_| error),
    })
}

pub fn lift(config: &Path) -> Result<()> {
    read(config)?.map_or(Ok(()), |contents| write(config, &contents))
}

pub fn is_set(config: &Path) -> bool {
    match files::read_if_present(config) {
        Ok(Some(contents)) => contents.starts_with(MARK.as_bytes()),
        Ok(None) => hidden(config).exists(),
        Err(_) => false,
    }
}

/// Whether there is a config at this path, blocked or not.
pub fn exists(config: &Path) -> bool {
    config.exists() || hidden(config).exists()
}

/// The config without the block.
pub fn read(config: &Path) -> Result<Option<Vec<u8>>> {
    let contents = files::read_if_present(&if config.exists() { config.to_owned() } else { hidden(config) })?;
    Ok(contents.map(|contents| contents[block_length(&contents)..].to_vec()))
}

/// Replaces the config, and leaves the block as it is.
pub fn replace_contents(config: &Path, contents: &[u8]) -> Result<()> {
    if !config.exists() {
        return files::rewrite(&hidden(config), contents);
    }
    let old = files::read(config)?;
    files::rewrite(config, [&old[..block_length(&old)], contents].concat())
}

fn write(config: &Path, contents: &[u8]) -> Result<()> {
    if config.exists() {
        return files::rewrite(config, contents);
    }
    files::rewrite(&hidden(config), contents)?;
    files::rename(&hidden(config), config)
}

fn block_length(contents: &[u8]) -> usize {
    let first_line = contents.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
    if first_line.starts_with(MARK.as_bytes()) { first_line.len() } else { 0 }
}

fn hidden(config: &Path) -> PathBuf {
    config.with_added_extension("blocked-by-etcd-handoff")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lifting_gives_back_every_byte_however_often_it_was_blocked() {
        let directory = tempfile::tempdir().unwrap();
        let config = directory.path().join("kubeadm.yaml");
        let original = b"\xef\xbb\xbf---\r\nkind: \xff\r\n";
        std::fs::write(&config, original).unwrap();

        set(&config, "first").unwrap();
        set(&config, "second\nline").unwrap();
        assert!(is_set(&config));
        assert!(std::fs::read(&config).unwrap().starts_with(format!("{MARK}second line; see").as_bytes()));
        lift(&config).unwrap();
        assert_eq!(std::fs::read(&config).unwrap(), original);
    }

    #[test]
    fn a_config_that_cannot_be_rewritten_is_moved_out_of_the_way() {
        let directory = tempfile::tempdir().unwrap();
        let config = directory.path().join("kubeadm.yaml");
        std::fs::write(&config, vec![b'#'; 5 << 20]).unwrap();
        set(&config, "too large").unwrap();
        assert!(is_set(&config) && exists(&config) && !config.exists());
    }
}
