//! Reads a range of keys in pages, in bounded memory.

use std::time::Duration;

use etcd_client::{GetOptions, GetResponse, KeyValue};

use super::{AnyMember, CALL_TIMEOUT, Connection, Error, ErrorKind};

/// The size to aim for. etcd limits pages only by their number of keys.
const PAGE_BYTES: usize = 2 << 20;
/// A page above this is dropped unread and asked for again with fewer keys.
const MAX_PAGE_BYTES: usize = 16 << 20;
const FIRST_PAGE_KEYS: usize = 128;
const MAX_PAGE_KEYS: usize = 2048;
/// etcd takes about 20 ms to count so many keys, and applies no write meanwhile.
const KEYS_THAT_STALL: usize = 100_000;
const SPLIT_LEVELS: usize = 3;
/// The limit for a page from one particular member, which may be behind a slow link.
const SLOW_PAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// The keys from `start` up to, but not including, `end`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeyRange {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

impl KeyRange {
    /// `prefix` must hold a byte other than 0xff, as all text but the empty one does.
    pub fn under(prefix: &[u8]) -> Self {
        let mut end = prefix.to_vec();
        while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
        if let Some(last) = end.last_mut() {
            *last += 1;
        }
        Self { start: prefix.to_vec(), end }
    }

    pub fn inclusive(first: Vec<u8>, last: &[u8]) -> Self {
        Self { start: first, end: key_after(last) }
    }

    pub async fn count(&self, etcd: &AnyMember) -> Result<u64, Error> {
        let options = GetOptions::new().with_range(self.end.clone()).with_count_only();
        let response = etcd.retrying(async |member| member.range(self.start.clone(), options.clone()).await);
        Ok(response.await?.count().unsigned_abs())
    }
}

pub fn key_after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Any(&'a AnyMember),
    One(&'a Connection),
}

impl Source<'_> {
    async fn page(self, start: &[u8], options: GetOptions) -> Result<GetResponse, Error> {
        let get = async |member: &Connection, limit, options| {
            let mut kv = member.kv().max_decoding_message_size(MAX_PAGE_BYTES);
            member.within(limit, kv.get(start, Some(options))).await
        };
        match self {
            Self::Any(etcd) => etcd.retrying(async |it| get(it, CALL_TIMEOUT, options.clone()).await).await,
            Self::One(member) => get(member, SLOW_PAGE_TIMEOUT, options.with_serializable()).await,
        }
    }

    async fn current_revision(self) -> Result<i64, Error> {
        match self {
            Self::Any(etcd) => etcd.current_revision().await,
            Self::One(member) => member.current_revision().await,
        }
    }
}

pub struct Scan<'a> {
    etcd: Source<'a>,
    /// What is left to read, the next range last, each with the most keys that it can hold.
    rest: Vec<(KeyRange, usize)>,
    revision: i64,
    page_keys: usize,
    /// The keys that etcd counted for the last page.
    counted: usize,
}

impl<'a> Scan<'a> {
    /// Reads at `revision`. Should that be compacted meanwhile, the scan goes on at the current one,
    /// where a key's `mod_revision` shows whether it has changed.
    pub fn new(etcd: &'a AnyMember, range: KeyRange, revision: i64) -> Self {
        Self::from(Source::Any(etcd), range, revision)
    }

    /// Reads this member's own copy, without asking the leader. It must have applied `revision`.
    pub(super) fn on(member: &'a Connection, range: KeyRange, revision: i64) -> Self {
        Self::from(Source::One(member), range, revision)
    }

    fn from(etcd: Source<'a>, range: KeyRange, revision: i64) -> Self {
        Self { etcd, rest: vec![(range, usize::MAX)], revision, page_keys: FIRST_PAGE_KEYS, counted: 0 }
    }

    /// The revision of the last page.
    pub(super) fn revision(&self) -> i64 {
        self.revision
    }

    /// Saves round trips where the range is known to hold about this many keys.
    #[must_use]
    pub fn expecting(self, keys: usize) -> Self {
        Self { page_keys: keys.max(1), ..self }
    }

    /// The next keys in order; never an empty page.
    pub async fn next_page(&mut self) -> Result<Option<Vec<KeyValue>>, Error> {
        loop {
            match self.step().await? {
                Some(page) if page.is_empty() => {}
                page => return Ok(page),
            }
        }
    }

    pub(super) fn next_step_may_stall(&self) -> bool {
        self.rest.last().is_some_and(|(_, keys)| *keys > KEYS_THAT_STALL)
    }

    pub(super) fn last_step_stalled(&self) -> bool {
        self.counted > KEYS_THAT_STALL
    }

    /// Reads from the next range, which may hold nothing.
    pub(super) async fn step(&mut self) -> Result<Option<Vec<KeyValue>>, Error> {
        self.counted = 0;
        let Some((range, _)) = self.rest.pop() else { return Ok(None) };
        let (page, in_range) = self.read(&range).await?;
        self.counted = in_range;
        let (Some(first), Some(last)) = (page.first(), page.last()) else { return Ok(Some(page)) };
        let bytes: usize = page.iter().map(|entry| entry.key().len() + entry.value().len()).sum();
        self.page_keys = (PAGE_BYTES * page.len() / bytes).clamp(1, MAX_PAGE_KEYS);
        let left = in_range.saturating_sub(page.len());
        if left > 0 {
            let rest = KeyRange { start: key_after(last.key()), end: range.end };
            let mut parts =
                if left > 8 * self.page_keys { split(first.key(), last.key(), rest) } else { vec![rest] };
            if left > KEYS_THAT_STALL {
                // Where a page runs from small directories into a large one, only its end shows what follows.
                let nearest = parts.remove(0);
                parts.splice(..0, split(page[page.len() * 3 / 4].key(), last.key(), nearest));
            }
            self.rest.extend(parts.into_iter().rev().map(|part| (part, left)));
        }
        Ok(Some(page))
    }

    /// A page, and the number of keys in the whole range.
    async fn read(&mut self, range: &KeyRange) -> Result<(Vec<KeyValue>, usize), Error> {
        loop {
            let options = GetOptions::new()
                .with_range(range.end.clone())
                .with_revision(self.revision)
                .with_limit(self.page_keys as i64);
            match self.etcd.page(&range.start, options).await {
                Ok(mut response) => {
                    let page = response.take_kvs();
                    // Old releases stop counting at the limit.
                    let at_least = page.len() + usize::from(response.more());
                    return Ok((page, usize::try_from(response.count()).unwrap_or(0).max(at_least)));
                }
                Err(error) if error.kind == ErrorKind::TooLarge && self.page_keys > 1 => {
                    self.page_keys = self.page_keys.div_ceil(8);
                }
                Err(error) if error.kind == ErrorKind::Compacted => {
                    self.revision = self.etcd.current_revision().await?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// To count, etcd walks its index to the end of the range for every page, which makes a plain scan
/// quadratic. So the rest is cut where the common prefix of this page's keys ends, which probably leaves
/// a few pages in the first part, and again where each shorter prefix ends.
fn split(first: &[u8], last: &[u8], mut rest: KeyRange) -> Vec<KeyRange> {
    let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
    let mut parts = Vec::new();
    for length in (0..=shared).rev().take(SPLIT_LEVELS) {
        let end = KeyRange::under(&last[..length]).end;
        if rest.start < end && end < rest.end {
            parts.push(KeyRange { start: std::mem::replace(&mut rest.start, end.clone()), end });
        }
    }
    parts.push(rest);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_ends_where_its_last_byte_can_grow() {
        assert_eq!(KeyRange::under(b"/a/").end, b"/a0");
        assert_eq!(KeyRange::under(b"/a\xff\xff").end, b"/b");
    }

    #[test]
    fn a_split_tiles_what_is_left() {
        let rest = KeyRange { start: key_after(b"/a/00199"), end: b"/a0".to_vec() };
        let ends = |first: &[u8]| {
            let parts = split(first, b"/a/00199", rest.clone());
            assert!(parts[0].start == rest.start && parts.windows(2).all(|it| it[0].end == it[1].start));
            Vec::from_iter(parts.into_iter().map(|part| String::from_utf8(part.end).unwrap()))
        };
        assert_eq!(ends(b"/a/00100"), ["/a/002", "/a/01", "/a/1", "/a0"]);
        assert_eq!(ends(b"/a/00000"), ["/a/01", "/a/1", "/a0"]);
        assert_eq!(ends(b"/a/!"), ["/a0"]);
        assert_eq!(ends(b""), ["/a0"]);
    }
}
