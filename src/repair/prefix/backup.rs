//! The snapshot before the first write. The API servers are down for the whole run, so it streams beside the
//! survey and the checks. It gets its name only if the run goes on, and is removed otherwise.

use std::path::Path;
use std::pin::pin;

use anyhow::Result;
use clients::etcd::snapshot::{self, Unnamed};
use clients::etcd::{AnyMember, Connection, Snapshot};
use clients::files;
use clients::progress::Progress;
use futures::future::{Either, select};

use super::Migration;

impl Migration<'_> {
    /// `None` if the snapshot has to wait for the checks, and after a failure, which [`keep`] will meet again.
    pub(super) async fn early_snapshot(&self, progress: &Progress) -> Option<Unnamed> {
        // What --force overwrites may be written as late as during the checks.
        let path = self.options.backup_file().filter(|_| !self.options.force)?;
        // A run that is refused must not have filled a disk.
        let db_bytes = self.etcd.voters().iter().map(|(_, status)| status.db_bytes).max()?;
        snapshot::require_room(files::parent(path), db_bytes).ok()?;
        // A stream that waits for the disk blocks its whole connection.
        let own = Connection::new(self.etcd.current().endpoint(), &self.credentials).await.ok()?;
        Unnamed::receive(&own, path, progress).await.ok()
    }
}

/// Runs `work`, and meanwhile `early`. Returns the result of `work`, and a future for that of `early`.
pub async fn beside<T, F: Future>(
    work: impl Future<Output = T>,
    early: F,
) -> (T, impl Future<Output = F::Output>) {
    match select(pin!(work), Box::pin(early)).await {
        Either::Left((done, early)) => (done, Either::Left(early)),
        Either::Right((early, work)) => (work.await, Either::Right(std::future::ready(early))),
    }
}

pub async fn keep(etcd: &AnyMember, early: Option<Unnamed>, path: &Path) -> Result<Snapshot> {
    match early {
        Some(early) => early.keep(),
        None => snapshot::save(etcd.current(), path).await,
    }
}
