//! Builds the tree of one document, expanding aliases and merge keys within fixed limits.

use std::cell::Cell;
use std::collections::HashMap;

use anyhow::{Result, anyhow, bail};
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};
use serde_json::Value;

use super::budget::Budget;
use super::input::LimitedInput;
use super::node::Node;

pub fn document(text: &str, first_line: usize, budget: &mut Budget) -> Result<Option<Node>> {
    let tokens_left = &Cell::new(None);
    let parser = Parser::new(LimitedInput { text: StrInput::new(text), tokens_left });
    let mut builder = Builder { parser, tokens_left, anchors: HashMap::new(), budget, line: 1 };
    builder.document().map_err(|error| anyhow!("line {}: {error}", builder.line + first_line - 1))
}

struct Builder<'a> {
    parser: Parser<'a, LimitedInput<'a>>,
    tokens_left: &'a Cell<Option<usize>>,
    anchors: HashMap<usize, Node>,
    budget: &'a mut Budget,
    line: usize,
}

impl<'a> Builder<'a> {
    fn document(&mut self) -> Result<Option<Node>> {
        let mut root = None;
        loop {
            match self.next()? {
                Event::StreamEnd => return Ok(root),
                Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                _ if root.is_some() => {
                    bail!("a second document begins here; put --- on a line of its own before it")
                }
                event => root = Some(self.node(event, 1)?),
            }
        }
    }

    fn next(&mut self) -> Result<Event<'a>> {
        self.tokens_left.set(Some(self.budget.tokens_ahead()));
        match self.parser.next_event() {
            _ if self.tokens_left.get().is_none() => Err(self.budget.exceeded()),
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                bail!("{}", error.info())
            }
            None => bail!("the text ends too early"),
        }
    }

    fn node(&mut self, event: Event<'a>, depth: usize) -> Result<Node> {
        let (node, anchor) = match event {
            Event::Alias(anchor) => {
                let node =
                    self.anchors.get(&anchor).ok_or_else(|| anyhow!("an alias refers to its own parent"))?;
                self.budget.spend_on_alias(node, depth)?;
                return Ok(node.clone());
            }
            Event::Scalar(text, style, anchor, tag) => {
                self.budget.spend(depth, text.len() + bytes_of(tag.as_deref()))?;
                (scalar(text.into_owned(), style, tag.as_deref()), anchor)
            }
            Event::SequenceStart(anchor, tag) => {
                self.budget.spend(depth, bytes_of(tag.as_deref()))?;
                (self.sequence(depth)?, anchor)
            }
            Event::MappingStart(anchor, tag) => {
                self.budget.spend(depth, bytes_of(tag.as_deref()))?;
                (self.mapping(depth)?, anchor)
            }
            _ => bail!("a value is missing"),
        };
        if anchor != 0 {
            self.budget.spend_on_copy(&node, depth)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn sequence(&mut self, depth: usize) -> Result<Node> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Node::Sequence(items)),
                event => items.push(self.node(event, depth + 1)?),
            }
        }
    }

    /// A key may occur more than once. The last one wins, also if it comes from a merge, as in kubeadm.
    fn mapping(&mut self, depth: usize) -> Result<Node> {
        let mut entries = Vec::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd => return Ok(Node::Mapping(entries)),
                event => self.node(event, depth + 1)?,
            };
            let event = self.next()?;
            let value = self.node(event, depth + 1)?;
            if matches!(&key, Node::Plain(text) if text == "<<") {
                let sources = if let Node::Sequence(sources) = value { sources } else { vec![value] };
                for source in sources.into_iter().rev() {
                    let Node::Mapping(merged) = source else {
                        bail!("<< takes a mapping, or a list of mappings")
                    };
                    entries.extend(merged);
                }
                continue;
            }
            match key.to_json() {
                Value::String(key) => entries.push((key, value)),
                key @ (Value::Bool(_) | Value::Number(_)) => entries.push((key.to_string(), value)),
                _ => bail!("a key is empty, a list or a mapping; quote any text that holds braces"),
            }
        }
    }
}

/// A `%TAG` line can make each use of a short handle expand to megabytes.
fn bytes_of(tag: Option<&Tag>) -> usize {
    tag.map_or(0, |tag| tag.handle.len() + tag.suffix.len())
}

fn scalar(text: String, style: ScalarStyle, tag: Option<&Tag>) -> Node {
    match tag {
        Some(tag) if tag.is_yaml_core_schema() && tag.suffix != "str" => {
            Node::Tagged { tag: tag.suffix.clone(), text }
        }
        None if style == ScalarStyle::Plain && !text.contains('\n') => Node::Plain(text),
        _ => Node::Text(text),
    }
}
