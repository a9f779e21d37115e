//! `state.json` on the first machine's disk, and the credentials that it leads to.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::etcd::{CredentialFlags, Credentials};
use crate::handoff::model::state::{FORMAT, Memory, State};
use crate::node::{RUN_DIRECTORY, STATE_DIRECTORY};
use crate::pki::{Authority, Certificate};
use crate::{files, stored_format};

/// etcd allocates the next file of its write-ahead log whole.
const WAL_FILE_BYTES: u64 = 64_000_000;

impl State {
    pub fn path() -> PathBuf {
        Path::new(STATE_DIRECTORY).join("state.json")
    }

    pub fn decode(json: &[u8]) -> Result<Self> {
        stored_format::decode(json, FORMAT, &Self::path().display().to_string())
    }

    /// Leaves a mark that a reboot wipes.
    pub fn mark_this_boot(&self) -> Result<()> {
        files::write_atomically(&boot_mark(), self.attempt.0.to_string(), 0o600)
    }

    pub fn has_rebooted(&self) -> bool {
        !boot_mark().exists()
    }

    pub fn is_disk_full(&self) -> bool {
        files::disk_of(&self.kubeadm.etcd_data).is_ok_and(|disk| disk.free_bytes < WAL_FILE_BYTES)
    }

    /// When the verified snapshot was written, if it is still whole on disk.
    pub(crate) fn snapshot_written(&self) -> Option<SystemTime> {
        let snapshot = self.snapshot.as_ref()?;
        snapshot.path.metadata().ok().filter(|file| file.len() == snapshot.bytes)?.modified().ok()
    }
}

impl Memory {
    pub fn load() -> Result<Option<Self>> {
        let decode =
            |json: Vec<u8>| stored_format::decode(&json, FORMAT, &State::path().display().to_string());
        files::read_if_present(&State::path())?.map(decode).transpose()
    }

    pub fn save(&self) -> Result<()> {
        let json = serde_json::to_string_pretty(self)? + "\n";
        if State::path().exists() {
            return files::rewrite_even_if_full(&State::path(), &json);
        }
        files::create_private_dir(Path::new(STATE_DIRECTORY))?;
        files::write_atomically(&State::path(), json, 0o600)
    }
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
