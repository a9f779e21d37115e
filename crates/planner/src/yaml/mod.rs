//! YAML as Kubernetes programs read it: version 1.1, where `off` is a boolean and `0600` a number.
//!
//! A document is edited as JSON. On writing, an untouched document keeps its text, and within an
//! edited one every untouched scalar keeps its spelling, so that kubeadm reads it as before.

mod budget;
mod emit;
mod input;
mod node;
mod parse;
mod typed;

use anyhow::{Context, Result, anyhow};
use budget::Budget;
pub use budget::{MAX_DEPTH, MAX_EXPANDED_BYTES, MAX_NODES};
use node::Node;
use serde_json::Value;
pub use typed::typed;

#[derive(Debug, Clone)]
pub struct Document {
    pub value: Value,
    original: Option<(String, Node)>,
}

impl Document {
    pub fn new(value: Value) -> Self {
        Self { value, original: None }
    }

    pub fn kind(&self) -> &str {
        self.value["kind"].as_str().unwrap_or_default()
    }

    pub fn text(&self) -> String {
        match &self.original {
            Some((text, node)) if node.to_json() == self.value => text.clone(),
            Some((_, node)) => emit::document(&node.updated_to(&self.value)),
            None => to_string(&self.value),
        }
    }
}

/// The documents in a file, without the empty ones.
pub fn parse(bytes: &[u8]) -> Result<Vec<Document>> {
    let text = std::str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| anyhow!("it is not UTF-8 text; save it as UTF-8"))?;
    let mut budget = Budget::default();
    let mut documents = Vec::new();
    for (first_line, text) in split(text) {
        if let Some(node) = parse::document(&text, first_line, &mut budget)?
            && let value = node.to_json()
            && !value.is_null()
        {
            documents.push(Document { value, original: Some((text, node)) });
        }
    }
    Ok(documents)
}

/// The first document, which must be a mapping.
pub fn parse_mapping(bytes: &[u8]) -> Result<Document> {
    parse(bytes)?
        .into_iter()
        .next()
        .filter(|document| document.value.is_object())
        .context("it holds no YAML mapping")
}

/// Block-style YAML in which every string stays a string, in YAML 1.1 and 1.2.
pub fn to_string(value: &Value) -> String {
    emit::document(&Node::from_json(value))
}

pub fn join(documents: &[Document]) -> String {
    crate::text::joined(documents.iter().map(Document::text), "---\n")
}

/// Splits at separator lines before parsing, as Kubernetes does. Gives each part's first line number.
fn split(text: &str) -> impl Iterator<Item = (usize, String)> {
    // Files that were joined with cat can have a byte-order mark before each document.
    let mut lines =
        text.lines().map(|line| line.strip_prefix('\u{feff}').unwrap_or(line)).zip(1..).peekable();
    let is_separator = |line: &str| {
        line.strip_prefix("---").map(str::trim).is_some_and(|rest| rest.is_empty() || rest.starts_with('#'))
    };
    std::iter::from_fn(move || {
        let first_line = lines.peek()?.1;
        let part = lines.by_ref().take_while(|(line, _)| !is_separator(line));
        Some((first_line, part.flat_map(|(line, _)| [line, "\n"]).collect()))
    })
}

#[cfg(test)]
mod tests;
