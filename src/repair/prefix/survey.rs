//! Reads the old prefix once, before anything is written.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use clients::etcd::AnyMember;
use clients::etcd::scan::{KeyRange, Scan, key_after};
use clients::etcd::stored::Encryption;
use clients::progress::Progress;
use etcd_client::KeyValue;

use super::chunk::{self, Chunk, SourceChanged, Target};
use super::prefixes::{Prefixes, show};
use super::{Mode, api_server};

/// Limits the siblings that are listed. With a prefix such as /a/pod-, every key is a sibling of its own.
const MAX_SIBLINGS: usize = 20;
/// What stays in memory, so that the copy need not read it again.
const CACHED_BYTES: usize = 24 << 20;
/// What an entry takes in memory, beside its key and value.
const ENTRY_BYTES: usize = 128;

#[derive(Debug, Default)]
pub struct Survey {
    pub revision: i64,
    pub chunks: Vec<Chunk>,
    pub keys: usize,
    pub first_key: Vec<u8>,
    /// The revision of the last write to any of them.
    pub last_write: i64,
    pub already_copied: usize,
    /// Keys and values that a copy would add.
    pub bytes_to_write: u64,
    /// Targets that hold another value.
    pub conflicts: Vec<String>,
    pub siblings: BTreeMap<String, usize>,
    /// Values that only decrypt under their present key, by provider.
    pub bound_values: BTreeMap<Encryption, usize>,
    /// A key whose copy would lie under the old prefix.
    pub overlap: Option<Vec<u8>>,
    pub heartbeats: Vec<api_server::Heartbeat>,
}

impl Survey {
    pub async fn take(etcd: &AnyMember, revision: i64, prefixes: &Prefixes, mode: Mode) -> Result<Self> {
        let mut survey = Self { revision, ..Self::default() };
        let progress = Progress::items("reading the old prefix");
        let mut bytes = 0;
        for source in prefixes.sources() {
            let mut scan = Scan::new(etcd, source.clone(), revision);
            let mut start = source.start;
            let mut next = scan.next_page().await?;
            while let Some(page) = next {
                let targets = async {
                    match mode {
                        Mode::DeleteOnly => Ok(Vec::new()),
                        Mode::Copy | Mode::Move => chunk::targets(etcd, prefixes, &page, revision).await,
                    }
                };
                let (following, targets) = tokio::join!(scan.next_page(), targets);
                next = following?;
                page.iter().try_for_each(|entry| survey.note_source(prefixes, entry))?;
                page.iter()
                    .zip(targets?)
                    .for_each(|(entry, target)| survey.note_target(prefixes, entry, target));

                let end = page
                    .last()
                    .filter(|_| next.is_some())
                    .map_or(source.end.clone(), |last| key_after(last.key()));
                let range = KeyRange { start: std::mem::replace(&mut start, end.clone()), end };
                let mut chunk = Chunk::new(range, revision, &page);
                progress.advance(page.len() as u64);
                bytes += page.iter().map(|it| ENTRY_BYTES + it.key().len() + it.value().len()).sum::<usize>();
                if bytes <= CACHED_BYTES {
                    chunk.cached = Some(page);
                }
                survey.chunks.push(chunk);
            }
            if start < source.end {
                survey.chunks.push(Chunk::new(KeyRange { start, end: source.end }, revision, &[]));
            }
        }
        Ok(survey)
    }

    pub fn keys_to_write(&self) -> usize {
        self.keys - self.already_copied
    }

    /// False under a sibling that does not move: from /old to /new, the key /newer/a is no target.
    pub fn covers(&self, prefixes: &Prefixes, source: &[u8]) -> bool {
        prefixes.sibling_of(source).is_none_or(|sibling| self.siblings.contains_key(&show(sibling)))
    }

    fn note_source(&mut self, prefixes: &Prefixes, entry: &KeyValue) -> Result<()> {
        let key = entry.key();
        if entry.mod_revision() > self.revision {
            bail!(SourceChanged(format!("{} was written", show(key))));
        }
        if self.keys == 0 {
            self.first_key = key.to_vec();
        }
        self.keys += 1;
        self.last_write = self.last_write.max(entry.mod_revision());
        if let Some(sibling) = prefixes.sibling_of(key).map(show) {
            let has_room = self.siblings.len() < MAX_SIBLINGS || self.siblings.contains_key(&sibling);
            *self.siblings.entry(if has_room { sibling } else { "others".into() }).or_default() += 1;
        }
        if let Some(encryption) = Encryption::of(entry.value()).filter(is_bound_to_its_key) {
            *self.bound_values.entry(encryption).or_default() += 1;
        }
        if self.overlap.is_none() && prefixes.lands_among_sources(key) {
            self.overlap = Some(key.to_vec());
        }
        self.heartbeats.extend(api_server::Heartbeat::of(entry));
        Ok(())
    }

    fn note_target(&mut self, prefixes: &Prefixes, source: &KeyValue, target: Target) {
        if target == Target::Same {
            self.already_copied += 1;
            return;
        }
        let key = prefixes.target_of(source.key());
        self.bytes_to_write += (key.len() + source.value().len()) as u64;
        if target == Target::Different {
            self.conflicts.push(show(&key));
        }
    }
}

/// aesgcm and KMS authenticate the etcd key with the value. An unknown provider may do so too.
fn is_bound_to_its_key(encryption: &Encryption) -> bool {
    !matches!(encryption.provider.as_str(), "aescbc" | "secretbox")
}
