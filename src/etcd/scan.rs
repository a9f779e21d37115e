//! Reads a range of keys in pages, in bounded memory.

use std::time::Duration;

use etcd_client::{GetOptions, GetResponse, KeyValue};

use super::{AnyMember, CALL_TIMEOUT, Connection, Error, ErrorKind};

/// What a page should weigh. etcd limits pages only by their number of keys.
const PAGE_BYTES: usize = 2 << 20;
/// A page above this is dropped unread and asked for again with fewer keys.
const MAX_PAGE_BYTES: usize = 16 << 20;
const FIRST_PAGE_KEYS: usize = 128;
const MAX_PAGE_KEYS: usize = 2048;
/// For a page from one particular member, which may be behind a slow link.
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
    /// What is left to read, the next range last.
    rest: Vec<KeyRange>,
    revision: i64,
    page_keys: usize,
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
        Self { etcd, rest: vec![range], revision, page_keys: FIRST_PAGE_KEYS }
    }

    /// That of the last page.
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
        while let Some(range) = self.rest.pop() {
            let (page, in_range) = self.read(&range).await?;
            let (Some(first), Some(last)) = (page.first(), page.last()) else { continue };
            let bytes: usize = page.iter().map(|entry| entry.key().len() + entry.value().len()).sum();
            self.page_keys = (PAGE_BYTES * page.len() / bytes).clamp(1, MAX_PAGE_KEYS);
            let left = in_range.saturating_sub(page.len());
            if left > 0 {
                let rest = KeyRange { start: key_after(last.key()), end: range.end };
                let split = (left > 8 * self.page_keys).then(|| split_point(first.key(), last.key(), &rest));
                match split.flatten() {
                    Some(middle) => self.rest.extend([
                        KeyRange { start: middle.clone(), end: rest.end },
                        KeyRange { start: rest.start, end: middle },
                    ]),
                    None => self.rest.push(rest),
                }
            }
            return Ok(Some(page));
        }
        Ok(None)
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
/// quadratic. The keys that begin as this page's did are a cheap guess at the next few pages.
fn split_point(first: &[u8], last: &[u8], rest: &KeyRange) -> Option<Vec<u8>> {
    let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
    Some(KeyRange::under(&last[..shared]).end).filter(|middle| rest.start < *middle && *middle < rest.end)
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
    fn a_split_lies_inside_what_is_left() {
        let rest = KeyRange { start: key_after(b"/a/0199"), end: b"/a0".to_vec() };
        assert_eq!(split_point(b"/a/0000", b"/a/0199", &rest).unwrap(), b"/a/1");
        assert_eq!(split_point(b"/a/!", b"/a/0199", &rest), None);
        assert_eq!(split_point(b"", b"/a/0199", &rest), None);
    }
}
