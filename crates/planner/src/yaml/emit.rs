//! Writes a tree in block style, as kubectl lays it out.

use std::fmt::Write;

use super::node::{Node, resolve};

pub fn document(root: &Node) -> String {
    let mut text = String::new();
    write_node(&mut text, root, 0);
    text
}

/// Writes from the current position, which is at column `indent` for a collection, to the end of a line.
fn write_node(out: &mut String, node: &Node, indent: usize) {
    let margin = |index: usize| " ".repeat(if index == 0 { 0 } else { indent });
    match node {
        Node::Sequence(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                out.extend([&margin(index), "- "]);
                write_node(out, item, indent + 2);
            }
        }
        Node::Mapping(entries) if !entries.is_empty() => {
            for (index, (key, value)) in entries.iter().enumerate() {
                out.extend([&margin(index), &inline(key), ":"]);
                let (gap, inner) = match value {
                    Node::Sequence(items) if !items.is_empty() => (format!("\n{:indent$}", ""), indent),
                    Node::Mapping(entries) if !entries.is_empty() => {
                        (format!("\n{:indent$}  ", ""), indent + 2)
                    }
                    _ => (" ".into(), indent + 2),
                };
                out.push_str(&gap);
                write_node(out, value, inner);
            }
        }
        Node::Text(text) if indent > 0 && suits_a_block(text) => {
            out.push_str(if text.ends_with('\n') { "|\n" } else { "|-\n" });
            for line in text.lines() {
                out.extend([&" ".repeat(if line.is_empty() { 0 } else { indent }), line, "\n"]);
            }
        }
        Node::Sequence(_) => out.push_str("[]\n"),
        Node::Mapping(_) => out.push_str("{}\n"),
        Node::Plain(text) => out.extend([if text.is_empty() { "null" } else { text }, "\n"]),
        Node::Text(text) => out.extend([&inline(text), "\n"]),
        Node::Tagged { tag, text } => out.extend(["!!", tag, " ", &quoted(text), "\n"]),
    }
}

fn suits_a_block(text: &str) -> bool {
    text.contains('\n')
        && !text.starts_with(char::is_whitespace)
        && !text.strip_suffix('\n').unwrap_or(text).ends_with(char::is_whitespace)
        && !text.chars().any(|c| needs_escape(c) && c != '\n' && c != '\t')
}

fn inline(text: &str) -> String {
    let start = text.strip_prefix("--").unwrap_or(text);
    let plain = start.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || " -_./=:,|+@".contains(c))
        && !text.ends_with([':', ' '])
        && !text.contains(": ")
        && resolve(text).is_string();
    if plain { text.into() } else { quoted(text) }
}

fn quoted(text: &str) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => out.extend(['\\', c]),
            '\n' => out.push_str("\\n"),
            _ if needs_escape(c) => _ = write!(out, "\\u{:04x}", u32::from(c)),
            _ => out.push(c),
        }
    }
    out + "\""
}

/// YAML 1.1 also breaks lines at U+2028 and U+2029.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
