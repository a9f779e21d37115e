//! The client certificate for etcd that a command leaves on disk while it runs, for an operator's etcdctl.

use std::path::Path;

use clients::etcd::Credentials;

use crate::node::RUN_DIRECTORY;

/// Deletes the temporary certificate when it goes out of scope, however the command ends.
pub struct TemporaryCertificate(Option<&'static Path>);

impl TemporaryCertificate {
    pub fn unless(dry_run: bool) -> Self {
        Self((!dry_run).then_some(Path::new(RUN_DIRECTORY)))
    }

    /// `None` in a dry run, which writes nothing.
    pub fn directory(&self) -> Option<&Path> {
        self.0
    }
}

impl Drop for TemporaryCertificate {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.map(Credentials::delete_temporary) {
            tracing::warn!("{error:#}");
        }
    }
}
