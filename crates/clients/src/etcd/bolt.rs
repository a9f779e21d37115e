//! Reads the top-level buckets of a bbolt file, without a lock and without changing it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const MAGIC: u32 = 0xED0C_DAED;
const PAGE_HEAD: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
/// Far above any real tree. A damaged one could have a cycle.
const DEEPEST: usize = 16;
const DAMAGED: &str = "it is damaged";

pub type Pair = (Vec<u8>, Vec<u8>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Which {
    All,
    Last,
}

pub struct Bolt {
    file: File,
    length: u64,
    page_bytes: u64,
    buckets: Vec<Pair>,
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N]> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().context(DAMAGED)
}

impl Bolt {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let mut bolt = Self { length: file.metadata()?.len(), file, page_bytes: 0, buckets: Vec::new() };
        let first = bolt.read(0, 80).ok().filter(|it| field(it, PAGE_HEAD).ok() == Some(MAGIC.to_le_bytes()));
        let first = first.context("it is no database of etcd")?;
        bolt.page_bytes = u32::from_le_bytes(field(&first, PAGE_HEAD + 8)?).into();
        let second = bolt.read(bolt.page_bytes, 80)?;
        let newest = [first, second].iter().filter_map(|page| commit_in(&page[PAGE_HEAD..])).max();
        let (_, root) = newest.context(DAMAGED)?;
        bolt.buckets = bolt.pairs(&bolt.page(root)?, Which::All, 0)?;
        Ok(bolt)
    }

    /// A missing bucket is empty.
    pub fn bucket(&self, name: &str, which: Which) -> Result<Vec<Pair>> {
        let Some((_, value)) = self.buckets.iter().find(|(key, _)| key == name.as_bytes()) else {
            return Ok(Vec::new());
        };
        match u64::from_le_bytes(field(value, 0)?) {
            // A small bucket holds its one page itself.
            0 => self.pairs(value.get(16..).context(DAMAGED)?, which, 0),
            root => self.pairs(&self.page(root)?, which, 0),
        }
    }

    fn pairs(&self, page: &[u8], which: Which, depth: usize) -> Result<Vec<Pair>> {
        let (kind, count) =
            (u16::from_le_bytes(field(page, 8)?), usize::from(u16::from_le_bytes(field(page, 10)?)));
        let number = |at| field(page, at).map(|bytes| u32::from_le_bytes(bytes) as usize);
        let mut pairs = Vec::new();
        for index in if which == Which::Last { count.saturating_sub(1) } else { 0 }..count {
            let at = PAGE_HEAD + index * ELEMENT;
            match kind {
                BRANCH if depth < DEEPEST => {
                    let child = self.page(u64::from_le_bytes(field(page, at + 8)?))?;
                    pairs.extend(self.pairs(&child, which, depth + 1)?);
                }
                LEAF => {
                    let (start, key, value) = (at + number(at + 4)?, number(at + 8)?, number(at + 12)?);
                    let (key, value) = page.get(start..start + key + value).context(DAMAGED)?.split_at(key);
                    pairs.push((key.into(), value.into()));
                }
                _ => bail!(DAMAGED),
            }
        }
        Ok(pairs)
    }

    fn page(&self, id: u64) -> Result<Vec<u8>> {
        let at = id.saturating_mul(self.page_bytes);
        let overflow = u32::from_le_bytes(field(&self.read(at, PAGE_HEAD as u64)?, 12)?);
        self.read(at, (u64::from(overflow) + 1) * self.page_bytes)
    }

    fn read(&self, at: u64, length: u64) -> Result<Vec<u8>> {
        ensure!(at.saturating_add(length) <= self.length, "it is cut short");
        let mut bytes = vec![0; usize::try_from(length)?];
        self.file.read_exact_at(&mut bytes, at)?;
        Ok(bytes)
    }
}

/// The number of a meta page's transaction, and its root page. `None` if its checksum, FNV-1a, is wrong.
fn commit_in(meta: &[u8]) -> Option<(u64, u64)> {
    let number = |at| field(meta, at).ok().map(u64::from_le_bytes);
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    (meta.get(..56)?.iter().fold(0xcbf2_9ce4_8422_2325, mix) == number(56)?)
        .then_some((number(48)?, number(16)?))
}
