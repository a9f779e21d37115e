//! The member's directories during a recovery. Each is within the data directory, so that a move is a rename.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clients::etcd::snapshot::SPARE_BYTES;
use clients::etcd::wal;
use clients::files;
use planner::recover::{Journal, RecoverReason};
use planner::refusal::Refusal;
use planner::text;

use crate::node::etcd::{LocalMember, Service};

pub struct Directories<'a>(pub &'a LocalMember);

impl Directories<'_> {
    pub fn work(&self) -> PathBuf {
        self.0.data.join("recovering")
    }

    /// The data directory on which the log is replayed.
    pub fn copy(&self) -> PathBuf {
        self.work().join("copy")
    }

    pub fn restored(&self) -> PathBuf {
        self.work().join("restored")
    }

    /// Where the old data goes, and the old log if that has a directory of its own.
    pub fn aside(&self, journal: &Journal) -> Vec<PathBuf> {
        self.0.directories().map(|it| it.join(format!("before-recovery-{}", journal.started_at))).collect()
    }

    /// `snapshot` is restored as it is. The member's own database is copied first, with its log.
    pub fn lack_of_room(&self, snapshot: Option<&Path>) -> Result<Option<Refusal>> {
        let size = |path: &Path| path.metadata().map_or(0, |file| file.len());
        let own = 2 * size(&self.0.database())
            + wal::files_in(&self.0.log())?.iter().map(|it| size(it)).sum::<u64>();
        let (needed, free) =
            (snapshot.map_or(own, size) + SPARE_BYTES, files::disk_of(&self.0.data)?.free_bytes);
        Ok((free < needed).then(|| {
            let observed = format!(
                "the disk of {} has {} free, and a recovery may need {}",
                self.0.data.display(),
                text::bytes(free),
                text::bytes(needed)
            );
            Refusal::new(RecoverReason::DiskSpace, observed, "make room; a disk that fills up harms no data")
        }))
    }

    /// Gives the restored data to the user as whom etcd runs, and waits until it is on disk.
    pub fn hand_over(&self) -> Result<()> {
        let owner = match &self.0.service {
            Service::Unit(unit) if !unit.user.is_empty() => nix::unistd::User::from_name(&unit.user)?,
            _ => None,
        };
        let directory = self.0.data.metadata()?;
        let owner =
            owner.map_or((directory.uid(), directory.gid()), |user| (user.uid.into(), user.gid.into()));
        std::os::unix::fs::chown(&self.0.data, Some(owner.0), None)?;
        give(&self.restored(), owner)?;
        files::sync_all(&self.work())?;
        Ok(files::sync_parent(&self.work())?)
    }

    pub fn set_aside(&self, journal: &Journal) -> Result<()> {
        let log = self.0.separate_log.as_deref().map(wal::files_in).transpose()?;
        let old = [vec![self.0.data.join("member")]].into_iter().chain(log);
        for (paths, aside) in old.zip(self.aside(journal)) {
            for path in paths.iter().filter(|path| path.exists()) {
                files::create_private_dir(&aside)?;
                files::rename(path, &aside.join(path.file_name().unwrap_or_default()))?;
            }
        }
        Ok(())
    }

    pub fn install(&self) -> Result<()> {
        let (restored, log) = (self.restored().join("member"), self.restored().join("member/wal"));
        if let Some(directory) = &self.0.separate_log {
            for file in wal::files_in(&log)? {
                let (target, like) = (directory.join(file.file_name().unwrap_or_default()), file.metadata()?);
                std::fs::create_dir_all(directory)?;
                files::write_atomically(&target, std::fs::read(&file)?, 0o600)?;
                give(&target, (like.uid(), like.gid()))?;
            }
            files::remove_if_present(&log)?;
        }
        if restored.exists() {
            files::rename(&restored, &self.0.data.join("member"))?;
        }
        files::remove_if_present(&self.work())
    }
}

fn give(path: &Path, (user, group): (u32, u32)) -> Result<()> {
    if path.is_dir() {
        files::entries(path)?.iter().try_for_each(|entry| give(entry, (user, group)))?;
    }
    std::os::unix::fs::chown(path, Some(user), Some(group))
        .with_context(|| format!("cannot chown {}", path.display()))
}
