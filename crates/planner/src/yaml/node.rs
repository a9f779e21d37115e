//! A YAML tree that remembers how its scalars were spelled.

use base64::Engine;
use serde_json::{Number, Value};

#[derive(Debug, Clone, PartialEq)]
pub enum Node {
    /// Unquoted, so that its spelling decides its type.
    Plain(String),
    Text(String),
    /// With a standard tag such as `!!binary`.
    Tagged {
        tag: String,
        text: String,
    },
    Sequence(Vec<Node>),
    Mapping(Vec<(String, Node)>),
}

impl Node {
    pub fn from_json(value: &Value) -> Self {
        match value {
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::Sequence(items.iter().map(Self::from_json).collect()),
            Value::Object(map) => {
                Self::Mapping(map.iter().map(|(k, v)| (k.clone(), Self::from_json(v))).collect())
            }
            scalar => Self::Plain(scalar.to_string()),
        }
    }

    pub fn to_json(&self) -> Value {
        match self {
            Self::Plain(text) => resolve(text),
            Self::Text(text) => text.as_str().into(),
            Self::Tagged { tag, text } if tag == "binary" => {
                let decoded = base64::prelude::BASE64_STANDARD.decode(text.replace(char::is_whitespace, ""));
                decoded.map_or(text.as_str().into(), |bytes| String::from_utf8_lossy(&bytes).into())
            }
            Self::Tagged { text, .. } => resolve(text),
            Self::Sequence(items) => items.iter().map(Self::to_json).collect(),
            Self::Mapping(entries) => {
                entries.iter().map(|(key, node)| (key.clone(), node.to_json())).collect()
            }
        }
    }

    /// A tree for `value` that reuses every part of this one that still means the same.
    pub fn updated_to(&self, value: &Value) -> Self {
        let reuse =
            |old: Option<&Self>, new| old.map_or_else(|| Self::from_json(new), |old| old.updated_to(new));
        match (self, value) {
            (Self::Mapping(entries), Value::Object(map)) => {
                let old: std::collections::HashMap<_, _> =
                    entries.iter().map(|(key, node)| (key, node)).collect();
                Self::Mapping(
                    map.iter().map(|(key, new)| (key.clone(), reuse(old.get(key).copied(), new))).collect(),
                )
            }
            (Self::Sequence(items), Value::Array(new)) => Self::Sequence(
                new.iter().enumerate().map(|(index, new)| reuse(items.get(index), new)).collect(),
            ),
            _ if self.to_json() == *value => self.clone(),
            _ => Self::from_json(value),
        }
    }
}

/// What an unquoted scalar means in YAML 1.1.
pub fn resolve(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        _ => number(text).map_or_else(|| text.into(), Value::Number),
    }
}

fn number(text: &str) -> Option<Number> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(&text);
    let (radix, digits) = match unsigned.to_ascii_lowercase().get(..2) {
        Some("0x") => (16, &unsigned[2..]),
        Some("0o") => (8, &unsigned[2..]),
        Some("0b") => (2, &unsigned[2..]),
        _ if unsigned.starts_with('0') => (8, unsigned),
        _ => (10, unsigned),
    };
    if !digits.starts_with(['+', '-'])
        && let Ok(magnitude) = u64::from_str_radix(digits, radix)
        && let Some(number) =
            Number::from_i128(if text.starts_with('-') { -1 } else { 1 } * i128::from(magnitude))
    {
        return Some(number);
    }
    let decimal = text.chars().all(|c| c.is_ascii_digit() || "+-.eE".contains(c));
    text.parse().ok().filter(|_| decimal).and_then(Number::from_f64)
}
