//! `state.json` on a new machine's disk, and the etcd credentials that it names.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use clients::etcd::{CredentialFlags, Credentials};
use clients::files;
use clients::pki::{Authority, Certificate};
use planner::handoff::model::LocalState;
use planner::stored_format::{self, Stored};

use crate::node::{RUN_DIRECTORY, STATE_DIRECTORY};

/// etcd allocates each file of its write-ahead log whole, so a disk with less room counts as full.
const WAL_FILE_BYTES: u64 = 64_000_000;

pub fn path() -> PathBuf {
    Path::new(STATE_DIRECTORY).join("state.json")
}

pub fn load() -> Result<Option<LocalState>> {
    read(&path())
}

/// Reads a JSON file, and refuses one in a newer format.
pub fn read<T: Stored>(path: &Path) -> Result<Option<T>> {
    let decode = |json: Vec<u8>| stored_format::decode(&json, &path.display().to_string());
    files::read_if_present(path)?.map(decode).transpose()
}

/// Writes what [`read`] reads, for root alone.
pub fn write(path: &Path, value: &(impl Stored + serde::Serialize)) -> Result<()> {
    files::create_private_dir(files::parent(path))?;
    files::write_atomically(path, serde_json::to_vec_pretty(value)?, 0o600)
}

pub fn save(state: &LocalState) -> Result<()> {
    let json = serde_json::to_string_pretty(state)? + "\n";
    if path().exists() {
        return files::rewrite_even_if_full(&path(), &json);
    }
    files::create_private_dir(Path::new(STATE_DIRECTORY))?;
    files::write_atomically(&path(), json, 0o600)
}

/// Writes a file in /run, whose absence later shows a reboot.
pub fn mark_this_boot(state: &LocalState) -> Result<()> {
    files::write_atomically(&boot_mark(), state.attempt.0.to_string(), 0o600)
}

pub fn has_rebooted() -> bool {
    !boot_mark().exists()
}

pub fn is_disk_full(state: &LocalState) -> bool {
    files::disk_of(&state.kubeadm.etcd_data).is_ok_and(|disk| disk.free_bytes < WAL_FILE_BYTES)
}

/// When the verified snapshot was written, if it is still whole on disk.
pub fn snapshot_written(state: &LocalState) -> Option<SystemTime> {
    let snapshot = state.snapshot.as_ref()?;
    snapshot.path.metadata().ok().filter(|file| file.len() == snapshot.bytes)?.modified().ok()
}

fn boot_mark() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("this-boot")
}

/// The operator's credentials, or a temporary certificate from the etcd CA in `pki`.
pub fn etcd_credentials(given: &CredentialFlags, pki: &Path, keep_in: Option<&Path>) -> Result<Credentials> {
    let (ca, key) = (pki.join("etcd/ca.crt"), pki.join("etcd/ca.key"));
    let files = given.or(&CredentialFlags { cacert: Some(ca.clone()), ..CredentialFlags::default() });
    if files.cert.is_some() {
        return Credentials::from_files(&files);
    }
    let authority = Authority::load(&ca, &key).map_err(|error| {
        anyhow::anyhow!(
            "cannot sign a client certificate for etcd: {error:#}\n  fix: put the legacy etcd CA and its key there, \
             as the Secret from `etcd-handoff generate secrets` does; or give --etcd-cert and --etcd-key"
        )
    })?;
    let roots = Certificate::load_bundle(files.cacert.as_ref().unwrap_or(&ca))?;
    Credentials::temporary(authority, roots, keep_in).context("cannot make a client certificate for etcd")
}
