//! The limits that keep a deep or exploding file from using up the stack or the memory.

use anyhow::{Error, Result, anyhow, ensure};

use super::node::Node;

pub const MAX_DEPTH: usize = 100;
/// Counted over a whole file, with aliases expanded. A node can take 400 bytes of memory.
pub const MAX_NODES: usize = 100_000;
pub const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// A scalar and the comma or colon after it.
const TOKENS_PER_NODE: usize = 2;
/// The scanner is always a little ahead, also at the last node that fits.
const SPARE_TOKENS: usize = 1024;

#[derive(Debug, Default)]
pub struct Budget {
    nodes: usize,
    bytes: usize,
    has_aliases: bool,
}

impl Budget {
    pub fn spend(&mut self, depth: usize, bytes: usize) -> Result<()> {
        self.nodes += 1;
        self.bytes += bytes;
        ensure!(depth <= MAX_DEPTH, "it nests deeper than the limit of {MAX_DEPTH} levels");
        ensure!(self.nodes <= MAX_NODES && self.bytes <= MAX_EXPANDED_BYTES, self.exceeded());
        Ok(())
    }

    /// How far the scanner may read ahead of the nodes that are counted.
    pub fn tokens_ahead(&self) -> usize {
        MAX_NODES.saturating_sub(self.nodes) * TOKENS_PER_NODE + SPARE_TOKENS
    }

    pub fn exceeded(&self) -> Error {
        anyhow!(
            "{}it exceeds the limit of {MAX_NODES} values or {} MiB",
            if self.has_aliases { "with its aliases expanded, " } else { "" },
            MAX_EXPANDED_BYTES >> 20
        )
    }

    pub fn spend_on_alias(&mut self, node: &Node, depth: usize) -> Result<()> {
        self.has_aliases = true;
        self.spend_on_copy(node, depth)
    }

    pub fn spend_on_copy(&mut self, node: &Node, depth: usize) -> Result<()> {
        match node {
            Node::Plain(text) | Node::Text(text) => self.spend(depth, text.len()),
            Node::Tagged { tag, text } => self.spend(depth, tag.len() + text.len()),
            Node::Sequence(items) => {
                self.spend(depth, 0)?;
                items.iter().try_for_each(|item| self.spend_on_copy(item, depth + 1))
            }
            Node::Mapping(entries) => {
                self.spend(depth, entries.iter().map(|(key, _)| key.len()).sum())?;
                entries.iter().try_for_each(|(_, value)| self.spend_on_copy(value, depth + 1))
            }
        }
    }
}
