//! The client certificate for etcd that a command leaves on disk while it runs, for an operator's etcdctl.

use std::path::Path;

use clients::etcd::Credentials;

use crate::node::RUN_DIRECTORY;

/// Deletes the temporary certificate when it goes out of scope, however the command ends.
pub struct TemporaryCertificate;

impl TemporaryCertificate {
    pub fn unless(dry_run: bool) -> Option<Self> {
        (!dry_run).then(|| Self)
    }

    pub fn directory(&self) -> &Path {
        Path::new(RUN_DIRECTORY)
    }
}

impl Drop for TemporaryCertificate {
    fn drop(&mut self) {
        if let Err(error) = Credentials::delete_temporary(Path::new(RUN_DIRECTORY)) {
            tracing::warn!("{error:#}");
        }
    }
}
