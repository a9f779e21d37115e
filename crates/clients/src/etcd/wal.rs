//! Reads a member's ID from the head of its write-ahead log, which works while etcd is stopped.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use prost::Message;

use super::MemberId;
use crate::files;

/// Every log file begins with a checksum record, and then this one.
const METADATA: i64 = 1;
const LONGEST_HEAD_RECORD: u64 = 1024;

#[derive(Message)]
struct Record {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(bytes = "vec", tag = "3")]
    data: Vec<u8>,
}

#[derive(Message)]
struct Metadata {
    #[prost(uint64, tag = "1")]
    member: u64,
}

/// `None` if `directory` holds no log that can be read.
pub fn member_in(directory: &Path) -> Option<MemberId> {
    let logs = files::entries(directory).ok()?;
    let mut log =
        File::open(logs.iter().find(|path| path.extension().is_some_and(|it| it == "wal"))?).ok()?;
    let metadata =
        std::iter::from_fn(|| next_record(&mut log)).take(2).find(|record| record.kind == METADATA)?;
    Some(MemberId(Metadata::decode(&metadata.data[..]).ok()?.member))
}

/// A frame is a length of seven bytes, a byte that counts the padding, the record and the padding.
fn next_record(log: &mut File) -> Option<Record> {
    let mut head = [0; 8];
    log.read_exact(&mut head).ok()?;
    let padding = usize::from(std::mem::take(&mut head[7]) & 7);
    let length = Some(u64::from_le_bytes(head)).filter(|length| *length <= LONGEST_HEAD_RECORD)? as usize;
    let mut frame = vec![0; length + padding];
    log.read_exact(&mut frame).ok()?;
    Record::decode(&frame[..length]).ok()
}
