//! Snapshots in etcd's own format, the database followed by its SHA-256, as `etcdutl` restores them.

mod partial;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use partial::Partial;
use planner::refusal::UsageError;
use planner::text;
use ring::digest::{Context as Hasher, SHA256, SHA256_OUTPUT_LEN};
use tokio::sync::mpsc;

use super::{Connection, Snapshot};
use crate::files;
use crate::progress::Progress;

pub const SAVING: &str = "saving the snapshot";
/// The longest silence within the stream.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// etcd sends 32 KiB at a time, which is too little to wake another thread for.
const BLOCK_BYTES: usize = 1 << 20;
/// Blocks between the network and the disk.
const QUEUE_LENGTH: usize = 4;
/// Syncing as we go keeps a large backlog of dirty pages from stalling an etcd on the same disk.
const SYNC_EVERY_BYTES: u64 = 8 << 20;
/// Two of etcd's log files.
pub const SPARE_BYTES: u64 = 128 << 20;

/// Earlier releases recorded the trailer as the SHA-256. This puts in the whole file's, if the file is on this
/// machine.
pub fn with_sum_of_file(snapshot: Snapshot) -> Snapshot {
    let is_trailer = trailer(&snapshot.path).is_ok_and(|trailer| hex::encode(trailer) == snapshot.sha256);
    let sum_of_file = is_trailer.then(|| verify(&snapshot.path).ok()).flatten();
    Snapshot { sha256: sum_of_file.unwrap_or(snapshot.sha256), ..snapshot }
}

/// Fails unless a snapshot leaves room to spare, since an etcd on the same disk dies when that is full.
pub fn require_room(directory: &Path, database_bytes: u64) -> Result<()> {
    let (free, needed) = (files::disk_of(directory)?.free_bytes, database_bytes + SPARE_BYTES);
    ensure!(
        free >= needed,
        "the disk of {} has {} free, and a snapshot needs {}; make room, or name another disk with --snapshot-dir",
        directory.display(),
        text::bytes(free),
        text::bytes(needed)
    );
    Ok(())
}

/// Where a workstation keeps snapshots. One holds every Secret, and the current directory may be a Git checkout.
pub fn private_directory() -> Result<PathBuf, UsageError> {
    let candidates = [
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from),
        std::env::home_dir().map(|home| home.join(".local/state")),
    ];
    let found = candidates.into_iter().flatten().find(|directory| directory.is_absolute());
    let missing = || UsageError("there is no home directory for the snapshot; give --snapshot-dir".into());
    Ok(found.ok_or_else(missing)?.join("etcd-handoff"))
}

/// Saves to `snapshot-TIME.db` in `directory`.
pub async fn save_in(voter: &Connection, directory: &Path) -> Result<Snapshot> {
    files::create_private_dir(directory)?;
    save(voter, &directory.join(format!("snapshot-{}.db", files::timestamp()))).await
}

/// Streams a snapshot and verifies it. If `path` is taken, a numbered name beside it is used.
/// The file appears only when it is whole.
pub async fn save(voter: &Connection, path: &Path) -> Result<Snapshot> {
    Unnamed::receive(voter, path, &Progress::bytes(SAVING)).await?.keep()
}

/// A whole and verified snapshot that is not yet at its path. Its file goes when it is dropped.
pub struct Unnamed {
    partial: Partial,
    snapshot: Snapshot,
}

impl Unnamed {
    pub async fn receive(voter: &Connection, path: &Path, progress: &Progress) -> Result<Self> {
        let partial = Partial::create(files::parent(path));
        let partial = partial.with_context(|| format!("cannot write the snapshot {}", path.display()))?;
        let received = receive(voter, partial.file()?, progress).await;
        let (bytes, sha256, revision) = received.with_context(|| cannot_save(path))?;
        Ok(Self { partial, snapshot: Snapshot { path: path.into(), bytes, sha256, revision } })
    }

    /// `write` fills the file with a snapshot that was saved elsewhere, which must be one of `originals`.
    pub async fn copy(
        originals: impl IntoIterator<Item = &Snapshot>,
        path: &Path,
        write: impl AsyncFnOnce(&mut tokio::fs::File) -> Result<()>,
    ) -> Result<Self> {
        let partial = Partial::create(files::parent(path)).with_context(|| cannot_save(path))?;
        let mut file = tokio::fs::File::from_std(partial.file()?);
        write(&mut file).await.with_context(|| cannot_save(path))?;
        file.sync_all().await.with_context(|| cannot_save(path))?;
        let sha256 = verify(partial.path())?;
        // Earlier releases recorded the trailer.
        let sums = [sha256.clone(), hex::encode(trailer(partial.path())?)];
        let original = originals.into_iter().find(|it| sums.contains(&it.sha256));
        let original = original.context("its SHA-256 is not that of a snapshot that the handoff saved")?;
        Ok(Self { partial, snapshot: Snapshot { path: path.into(), sha256, ..original.clone() } })
    }

    pub fn keep(self) -> Result<Snapshot> {
        let path = files::unused_path(&self.snapshot.path);
        self.partial.rename(&path).with_context(|| cannot_save(&self.snapshot.path))?;
        Ok(Snapshot { path, ..self.snapshot })
    }
}

fn cannot_save(path: &Path) -> String {
    format!("cannot save the snapshot {}", path.display())
}

async fn receive(voter: &Connection, file: File, progress: &Progress) -> Result<(u64, String, i64)> {
    // Snapshot itself is not linearizable: without this read, a lagging member would give old data.
    let revision = voter.current_revision().await?;
    let mut stream = voter.within(STALL_TIMEOUT, voter.client().snapshot()).await?;
    let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
    let (written, emptied) = std::sync::mpsc::channel();
    let writer = tokio::task::spawn_blocking(move || write_all(file, queued, written));

    let (mut checksum, mut block) = (Checksum::new(), Vec::new());
    // The trailer follows the message that says no bytes remain, so read to the end.
    while let Some(message) = voter.within(STALL_TIMEOUT, stream.message()).await? {
        checksum.update(message.blob());
        progress.set_total(checksum.bytes + message.remaining_bytes());
        progress.advance(message.blob().len() as u64);
        block.extend_from_slice(message.blob());
        if block.len() >= BLOCK_BYTES {
            let full = std::mem::replace(&mut block, emptied.try_recv().unwrap_or_default());
            if queue.send(full).await.is_err() {
                break;
            }
        }
    }
    // If the writer has gone, its own error follows.
    let _ = queue.send(block).await;
    drop(queue);
    writer.await??;
    Ok((checksum.bytes, checksum.verify()?, revision))
}

/// Hands each block back through `written`, since fresh memory costs a fault for every page.
fn write_all(
    file: File,
    mut queued: mpsc::Receiver<Vec<u8>>,
    written: std::sync::mpsc::Sender<Vec<u8>>,
) -> std::io::Result<()> {
    let mut unsynced = 0;
    std::thread::scope(|scope| {
        let mut syncing: Option<std::thread::ScopedJoinHandle<std::io::Result<()>>> = None;
        let finish = |syncing: Option<std::thread::ScopedJoinHandle<_>>| {
            syncing.map_or(Ok(()), |thread| {
                thread.join().unwrap_or_else(|_| Err(std::io::Error::other("sync failed")))
            })
        };
        while let Some(mut block) = queued.blocking_recv() {
            (&file).write_all(&block)?;
            unsynced += block.len() as u64;
            block.clear();
            let _ = written.send(block);
            if unsynced >= SYNC_EVERY_BYTES {
                unsynced = 0;
                finish(syncing.take())?;
                syncing = Some(scope.spawn(|| sync_and_uncache(&file)));
            }
        }
        finish(syncing)?;
        file.sync_all()
    })
}

/// Nobody reads a snapshot soon, and in the page cache it would push out the database of an etcd on this machine.
fn sync_and_uncache(file: &File) -> std::io::Result<()> {
    file.sync_data()?;
    _ = posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    Ok(())
}

/// Checks a saved snapshot against its trailer, and gives the SHA-256 of the whole file.
pub fn verify(path: &Path) -> Result<String> {
    let read = || -> Result<String> {
        let (mut file, mut buffer, mut checksum) = (File::open(path)?, vec![0; 1 << 20], Checksum::new());
        loop {
            match file.read(&mut buffer)? {
                0 => return checksum.verify(),
                length => checksum.update(&buffer[..length]),
            }
        }
    };
    read().with_context(|| format!("cannot verify the snapshot {}", path.display()))
}

fn trailer(path: &Path) -> std::io::Result<[u8; SHA256_OUTPUT_LEN]> {
    let (mut file, mut trailer) = (File::open(path)?, [0; SHA256_OUTPUT_LEN]);
    file.seek(SeekFrom::End(-(SHA256_OUTPUT_LEN as i64)))?;
    file.read_exact(&mut trailer).map(|()| trailer)
}

/// Holds back a stream's last 32 bytes, which must be the hash of the rest.
struct Checksum {
    hasher: Hasher,
    tail: Vec<u8>,
    bytes: u64,
}

impl Checksum {
    fn new() -> Self {
        Self { hasher: Hasher::new(&SHA256), tail: Vec::new(), bytes: 0 }
    }

    fn update(&mut self, chunk: &[u8]) {
        self.bytes += chunk.len() as u64;
        let surplus = (self.tail.len() + chunk.len()).saturating_sub(SHA256_OUTPUT_LEN);
        let from_tail = surplus.min(self.tail.len());
        let (body, rest) = chunk.split_at(surplus - from_tail);
        self.hasher.update(&self.tail[..from_tail]);
        self.hasher.update(body);
        self.tail.drain(..from_tail);
        self.tail.extend_from_slice(rest);
    }

    /// Gives the hash of the whole stream, as `sha256sum` prints it.
    fn verify(mut self) -> Result<String> {
        let whole =
            self.bytes > SHA256_OUTPUT_LEN as u64 && self.hasher.clone().finish().as_ref() == self.tail;
        ensure!(whole, "its {} bytes do not match the SHA-256 at its end", self.bytes);
        self.hasher.update(&self.tail);
        Ok(hex::encode(self.hasher.finish()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_holds_however_the_stream_is_cut_and_catches_damage() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut file: Vec<u8> = (0..4096).map(|_| random.u8(..)).collect();
        file.extend(ring::digest::digest(&SHA256, &file).as_ref());
        let digest = ring::digest::digest(&SHA256, &file);
        let verify = |bytes: &[u8], chunk: usize| {
            let mut checksum = Checksum::new();
            bytes.chunks(chunk).for_each(|chunk| checksum.update(chunk));
            checksum.verify()
        };

        for chunk in [1, 7, 31, 32, 33, 4096, 5000] {
            assert_eq!(verify(&file, chunk).unwrap(), hex::encode(digest));
        }
        assert!(verify(&file[..4096], 512).is_err());
        assert!(verify(&[], 1).is_err());
        file[100] ^= 1;
        assert!(verify(&file, 512).is_err());
    }

    #[tokio::test]
    async fn a_copy_is_the_original_that_has_its_sum() {
        use tokio::io::AsyncWriteExt;
        let sum = |bytes: &[u8]| ring::digest::digest(&SHA256, bytes);
        let file = [b"database", sum(b"database").as_ref()].concat();
        let original = |revision, bytes: &[u8]| Snapshot {
            path: "snapshot.db".into(),
            bytes: 40,
            sha256: hex::encode(sum(bytes)),
            revision,
        };
        let directory = tempfile::tempdir().unwrap();
        let copy = async |originals: &[Snapshot]| {
            let write = async |to: &mut tokio::fs::File| Ok(to.write_all(&file).await?);
            let copied = Unnamed::copy(originals, &directory.path().join("copy.db"), write).await;
            copied.map(|it| it.snapshot.revision).ok()
        };
        assert_eq!(copy(&[original(2, b"another node's"), original(1, &file)]).await, Some(1));
        assert_eq!(copy(&[original(3, b"database")]).await, Some(3));
        assert_eq!(copy(&[original(2, b"another node's")]).await, None);
    }
}
