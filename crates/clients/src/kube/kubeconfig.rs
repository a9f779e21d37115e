//! Reads kubeconfigs into the kube crate's types.
//!
//! The crate's own reader quotes the lines around a syntax error, which may hold a key. It also takes
//! an empty string for a value, where kubectl takes it for none.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kube::config::Kubeconfig;
use serde_json::{Map, Value, json};

use crate::{files, yaml};

const FILE_FIELDS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

/// For each name, and for the current context, the first file wins.
pub(super) fn merge(paths: &[PathBuf]) -> Result<Kubeconfig> {
    paths.iter().try_fold(Kubeconfig::default(), |merged, path| {
        let next = parse(&files::read(path)?, files::parent(path));
        Ok(merged.merge(next.with_context(|| format!("cannot parse {}", path.display()))?)?)
    })
}

/// Relative paths in it start at `directory`.
pub(super) fn parse(bytes: &[u8], directory: &Path) -> Result<Kubeconfig> {
    let converted = from_utf16(bytes);
    let documents = yaml::parse(converted.as_ref().map_or(bytes, String::as_bytes))?;
    let mut config = documents.into_iter().next().map_or(json!({}), |document| document.value);
    let fields = config.as_object_mut().context("it holds no YAML mapping")?;
    remove_empty(fields);
    for (list, field) in [("clusters", "cluster"), ("users", "user"), ("contexts", "context")] {
        let entries = fields.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for section in entries.filter_map(|entry| entry.get_mut(field)?.as_object_mut()) {
            normalize(section, directory);
            if field == "context" {
                // kubectl minds a context without a cluster only if it is the chosen one.
                section.entry("cluster").or_insert("".into());
            }
        }
    }
    super::read_secret(&config)
}

fn normalize(section: &mut Map<String, Value>, directory: &Path) {
    remove_empty(section);
    for (field, value) in section {
        match value {
            Value::Object(plugin) if field == "exec" => normalize(plugin, directory),
            // Go's base64 decoder skips line breaks.
            Value::String(data) if field.ends_with("-data") => data.retain(|c| !c.is_whitespace()),
            Value::String(path)
                if FILE_FIELDS.contains(&&**field) || (field == "command" && path.contains('/')) =>
            {
                *path = directory.join(&path).display().to_string();
            }
            _ => {}
        }
    }
}

fn remove_empty(fields: &mut Map<String, Value>) {
    fields.retain(|_, value| !value.is_null() && value != "");
}

/// PowerShell's `>` writes UTF-16, with a byte-order mark.
fn from_utf16(bytes: &[u8]) -> Option<String> {
    let unit = match bytes.first_chunk()? {
        [0xff, 0xfe] => u16::from_le_bytes,
        [0xfe, 0xff] => u16::from_be_bytes,
        _ => return None,
    };
    String::from_utf16(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit))).ok()
}
