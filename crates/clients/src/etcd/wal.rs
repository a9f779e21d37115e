//! A member's write-ahead log, which can be read while etcd is stopped.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use prost::Message;

use super::{ClusterId, LogPosition, MemberId};
use crate::files;

/// The kinds of record. Every file begins with a checksum, and then the metadata.
const METADATA: i64 = 1;
const ENTRY: i64 = 2;
const STATE: i64 = 3;
const CHECKSUM: i64 = 4;
const SNAPSHOT: i64 = 5;

const CONF_CHANGE: i32 = 1;
const REMOVE_NODE: i32 = 1;
const SECTOR_BYTES: u64 = 512;

#[derive(Message)]
struct Record {
    #[prost(int64, required, tag = "1")]
    kind: i64,
    /// CRC-32C of the data of this record and all before it.
    #[prost(uint32, required, tag = "2")]
    checksum: u32,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(uint64, tag = "1")]
    member: u64,
    #[prost(uint64, tag = "2")]
    cluster: u64,
}

#[derive(Clone, Message)]
struct Entry {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(uint64, required, tag = "2")]
    term: u64,
    #[prost(uint64, required, tag = "3")]
    index: u64,
    #[prost(bytes = "vec", tag = "4")]
    data: Vec<u8>,
}

#[derive(Message)]
struct ConfChange {
    #[prost(int32, tag = "2")]
    kind: i32,
    #[prost(uint64, tag = "3")]
    member: u64,
}

#[derive(Clone, Copy, Message)]
struct State {
    #[prost(uint64, required, tag = "1")]
    term: u64,
    #[prost(uint64, required, tag = "2")]
    vote: u64,
    #[prost(uint64, required, tag = "3")]
    commit: u64,
}

#[derive(Message)]
struct Snapshot {
    #[prost(uint64, tag = "1")]
    index: u64,
    #[prost(uint64, tag = "2")]
    term: u64,
}

/// Whose log this is. `None` if `directory` holds none that can be read.
pub fn owner_of(directory: &Path) -> Option<(MemberId, ClusterId)> {
    let mut reader = Reader::open(files_in(directory).ok()?.first()?).ok()?;
    let metadata =
        std::iter::from_fn(|| reader.next().ok()?).take(2).find(|record| record.kind == METADATA)?;
    let Metadata { member, cluster } = Metadata::decode(&metadata.data[..]).ok()?;
    Some((MemberId(member), ClusterId(cluster)))
}

/// The log's files, oldest first.
pub fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = files::entries(directory)?;
    paths.retain(|path| path.extension().is_some_and(|it| it == "wal"));
    Ok(paths)
}

/// Those that etcd needs at a start. It reads from its newest `.snap` file on, or from the one before if a crash
/// has left the newest out of the log. The names of both kinds of file end in an index.
pub fn files_to_start_from(directory: &Path, snap_files: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let index = |path: &PathBuf| u64::from_str_radix(path.file_stem()?.to_str()?.split_once('-')?.1, 16).ok();
    let mut snapshots = snap_files.iter().filter(|path| path.extension().is_some_and(|it| it == "snap"));
    let (start, mut paths) = (snapshots.nth_back(1).and_then(index).unwrap_or(0), files_in(directory)?);
    let first = paths.iter().rposition(|path| index(path).is_some_and(|it| it <= start)).unwrap_or(0);
    Ok(paths.split_off(first))
}

/// The end of a log.
#[derive(Default)]
pub struct Tail {
    pub member: MemberId,
    pub cluster: ClusterId,
    pub last: LogPosition,
    /// The index of the last entry that may write, and of the last that changes the membership.
    pub last_write: u64,
    pub last_membership_change: u64,
    state: State,
    /// The entries from the removal of this very member on.
    from_own_removal: Vec<Entry>,
    /// The last file, the end of its last whole record, and the checksum there.
    end: (PathBuf, u64, u32),
}

impl Tail {
    /// `None` if `directory` has no log.
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        let (paths, mut tail) = (files_in(directory)?, Self::default());
        // The last file may have been begun just now.
        for path in &paths[paths.len().saturating_sub(2)..] {
            let mut read = || -> Result<()> {
                let mut reader = Reader::open(path)?;
                while let Some(record) = reader.next()? {
                    tail.take(&record)?;
                }
                tail.end = (path.clone(), reader.offset, reader.checksum);
                Ok(())
            };
            read().with_context(|| format!("cannot read etcd's log {}", path.display()))?;
        }
        if tail.state.commit > tail.last.index {
            tail.last = LogPosition { term: tail.state.term, index: tail.state.commit };
            tail.last_write = tail.last.index;
        }
        Ok((!paths.is_empty()).then_some(tail))
    }

    pub fn committed_index(&self) -> u64 {
        self.state.commit
    }

    fn take(&mut self, record: &Record) -> Result<()> {
        let data = &record.data[..];
        match record.kind {
            METADATA => {
                let Metadata { member, cluster } = Metadata::decode(data)?;
                (self.member, self.cluster) = (MemberId(member), ClusterId(cluster));
            }
            ENTRY => self.take_entry(Entry::decode(data)?)?,
            STATE => self.state = State::decode(data)?,
            SNAPSHOT => {
                let Snapshot { index, term } = Snapshot::decode(data)?;
                // Only the leader's snapshot is ahead of the commit index. It replaces the whole log.
                if index > self.state.commit {
                    (self.last, self.last_write) = (LogPosition { term, index }, index);
                    self.from_own_removal.clear();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// An entry replaces those from its index on.
    fn take_entry(&mut self, entry: Entry) -> Result<()> {
        self.last = LogPosition { term: entry.term, index: entry.index };
        self.last_write = if entry.data.is_empty() { self.last_write.min(entry.index) } else { entry.index };
        self.from_own_removal.retain(|earlier| earlier.index < entry.index);
        if entry.kind == CONF_CHANGE {
            self.last_membership_change = entry.index;
            let change = ConfChange::decode(&entry.data[..])?;
            if (change.kind, MemberId(change.member)) == (REMOVE_NODE, self.member) {
                self.from_own_removal.push(Entry {
                    term: entry.term,
                    index: entry.index,
                    ..Entry::default()
                });
                return Ok(());
            }
        }
        if !self.from_own_removal.is_empty() {
            self.from_own_removal.push(entry);
        }
        Ok(())
    }

    /// Marks every entry as committed, in the log that this was read from, so that etcd applies them all.
    /// The member's own removal becomes an empty entry, since etcd would stop at it. Call it only on a copy.
    pub fn commit_all(self) -> Result<()> {
        let (path, offset, mut checksum) = self.end;
        let state =
            State { term: self.state.term.max(self.last.term), commit: self.last.index, ..self.state };
        let entries = self.from_own_removal.iter().map(|entry| (ENTRY, entry.encode_to_vec()));
        let frames: Vec<u8> = entries
            .chain([(STATE, state.encode_to_vec())])
            .flat_map(|(kind, data)| frame(kind, data, &mut checksum))
            .collect();
        let append = || {
            let file = File::options().write(true).open(&path)?;
            file.set_len(offset)?;
            file.write_all_at(&frames, offset)
        };
        append().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A frame is a length of seven bytes, a byte that counts the padding, the record, and the padding.
fn frame(kind: i64, data: Vec<u8>, checksum: &mut u32) -> Vec<u8> {
    *checksum = crc32c::crc32c_append(*checksum, &data);
    let record = Record { kind, checksum: *checksum, data }.encode_to_vec();
    let padding = record.len().next_multiple_of(8) - record.len();
    let mut head = (record.len() as u64).to_le_bytes();
    head[7] = if padding == 0 { 0 } else { 0x80 | padding as u8 };
    [&head[..], &record, &[0; 8][..padding]].concat()
}

struct Reader {
    file: BufReader<File>,
    length: u64,
    offset: u64,
    checksum: u32,
}

impl Reader {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        Ok(Self {
            length: file.metadata()?.len(),
            file: BufReader::with_capacity(1 << 16, file),
            offset: 0,
            checksum: 0,
        })
    }

    /// `None` at the end, which may be a record that a power cut has torn.
    fn next(&mut self) -> Result<Option<Record>> {
        let mut head = [0; 8];
        match self.file.read_exact(&mut head) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            read => read?,
        }
        let padding = u64::from(std::mem::take(&mut head[7]) & 7);
        let (length, start) = (u64::from_le_bytes(head), self.offset + 8);
        if length == 0 || start + length + padding > self.length {
            return Ok(None);
        }
        let mut bytes = vec![0; usize::try_from(length + padding)?];
        self.file.read_exact(&mut bytes)?;
        let is_whole = |record: &Record| {
            record.kind == CHECKSUM || record.checksum == crc32c::crc32c_append(self.checksum, &record.data)
        };
        let Some(record) = Record::decode(&bytes[..usize::try_from(length)?]).ok().filter(is_whole) else {
            // A sector that was never written holds zeros.
            let (first, rest) =
                bytes.split_at(bytes.len().min((SECTOR_BYTES - start % SECTOR_BYTES) as usize));
            let mut sectors = [first].into_iter().chain(rest.chunks(SECTOR_BYTES as usize));
            if sectors.any(|sector| sector.iter().all(|byte| *byte == 0)) {
                return Ok(None);
            }
            bail!("the record at byte {} is damaged", self.offset)
        };
        (self.offset, self.checksum) = (start + length + padding, record.checksum);
        Ok(Some(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: u64 = 7;

    fn put(term: u64, index: u64) -> (i64, Vec<u8>) {
        (ENTRY, Entry { kind: 0, term, index, data: vec![1; 900] }.encode_to_vec())
    }

    fn removal(member: u64, index: u64) -> (i64, Vec<u8>) {
        let data = ConfChange { kind: REMOVE_NODE, member }.encode_to_vec();
        (ENTRY, Entry { kind: CONF_CHANGE, term: 1, index, data }.encode_to_vec())
    }

    fn commit(index: u64) -> (i64, Vec<u8>) {
        (STATE, State { term: 1, vote: 0, commit: index }.encode_to_vec())
    }

    /// `spoil` gets the bytes before the zeros with which etcd fills the file.
    fn log(records: &[(i64, Vec<u8>)], spoil: fn(&mut Vec<u8>)) -> tempfile::TempDir {
        let head = [(CHECKSUM, Vec::new()), (METADATA, Metadata { member: OWN, cluster: 9 }.encode_to_vec())];
        let mut checksum = 0;
        let mut bytes: Vec<u8> = head
            .iter()
            .chain(records)
            .flat_map(|(kind, data)| frame(*kind, data.clone(), &mut checksum))
            .collect();
        spoil(&mut bytes);
        bytes.resize(16384, 0);
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("0-0.wal"), bytes).unwrap();
        directory
    }

    fn tail(directory: &tempfile::TempDir) -> Tail {
        Tail::read(directory.path()).unwrap().unwrap()
    }

    #[test]
    fn a_later_leader_overwrites_the_end_and_a_torn_record_does_not_count() {
        let records = [put(1, 1), commit(1), put(1, 2), removal(OWN, 3), put(2, 2), put(2, 3)];
        let log = log(&records, |bytes| bytes.truncate(bytes.len() - 800));
        assert_eq!(owner_of(log.path()), Some((MemberId(OWN), ClusterId(9))));
        assert_eq!(tail(&log).last, LogPosition { term: 2, index: 2 });
        assert!(tail(&log).from_own_removal.is_empty());
        tail(&log).commit_all().unwrap();
        assert_eq!((tail(&log).state.commit, tail(&log).state.term), (2, 2));
    }

    #[test]
    fn only_the_members_own_removal_is_taken_out() {
        let log = log(&[removal(8, 1), commit(1), removal(OWN, 2), put(1, 3)], |_| ());
        assert_eq!(
            Vec::from_iter(tail(&log).from_own_removal.iter().map(|it| (it.index, it.data.len()))),
            [(2, 0), (3, 900)]
        );
        tail(&log).commit_all().unwrap();
        let after = tail(&log);
        assert_eq!((after.state.commit, after.last_write, after.from_own_removal.len()), (3, 3, 0));
    }

    #[test]
    fn damage_in_the_middle_is_not_taken_for_the_end() {
        let log = log(&[put(1, 1), put(1, 2)], |bytes| bytes[500] = 2);
        assert!(format!("{:#}", Tail::read(log.path()).err().unwrap()).contains("is damaged"));
    }
}
