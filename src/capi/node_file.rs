//! A file that every new control plane needs, and how it gets there.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

/// Cluster API's limit on a `files[].content`.
const MAX_INLINE_BYTES: usize = 10_240;

#[derive(Clone)]
pub struct NodeFile {
    pub path: String,
    pub content: Vec<u8>,
    pub mode: u32,
    /// Whether the file is known to hold no credential, and so may be stored in Git.
    pub is_public: bool,
}

impl NodeFile {
    pub fn public(path: &str, content: impl Into<Vec<u8>>) -> Self {
        Self { path: path.into(), content: content.into(), mode: 0o644, is_public: true }
    }

    pub fn private(path: &str, content: impl Into<Vec<u8>>) -> Self {
        Self { mode: 0o600, is_public: false, ..Self::public(path, content) }
    }

    pub fn travels_in_secret(&self) -> bool {
        !self.is_public || self.payload().len() > MAX_INLINE_BYTES
    }

    /// The file's key in the Secret. Every `_` in the path is doubled, so two paths never share a key.
    pub fn secret_key(&self) -> String {
        self.path.trim_start_matches('/').replace('_', "__").replace('/', "_.")
    }

    /// The content as the template or the Secret stores it: plain text, or else base64.
    pub fn payload(&self) -> String {
        self.as_plain_text().map_or_else(|| BASE64.encode(&self.content), String::from)
    }

    /// The file's entry in a KubeadmConfigSpec's `files`.
    pub fn entry(&self, secret_name: &str) -> Value {
        if !self.travels_in_secret() {
            return self.inline_entry();
        }
        self.entry_with("contentFrom", json!({"secret": {"name": secret_name, "key": self.secret_key()}}))
    }

    pub fn inline_entry(&self) -> Value {
        self.entry_with("content", json!(self.payload()))
    }

    fn entry_with(&self, field: &str, content: Value) -> Value {
        let mut entry =
            json!({"path": self.path, "owner": "root:root", "permissions": format!("{:04o}", self.mode)});
        if self.as_plain_text().is_none() {
            entry["encoding"] = json!("base64");
        }
        entry[field] = content;
        entry
    }

    /// The content, if it survives cloud-init unchanged: Cluster API pastes it into a YAML block
    /// scalar, and cloud-init passes that through Jinja.
    fn as_plain_text(&self) -> Option<&str> {
        let text = std::str::from_utf8(&self.content).ok()?;
        let fits_block_scalar = text.ends_with('\n')
            && !text.ends_with("\n\n")
            && !text.starts_with(char::is_whitespace)
            && text.chars().all(|c| c.is_ascii_graphic() || matches!(c, ' ' | '\n' | '\t'));
        (fits_block_scalar && !has_jinja_syntax(text)).then_some(text)
    }
}

pub fn has_jinja_syntax(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|opening| text.contains(opening))
}

/// Cluster API writes a path unquoted into YAML, and CAPD into a shell command.
pub fn is_plain_path(path: &str) -> bool {
    path.starts_with('/')
        && path.len() <= 120
        && path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_that_cloud_init_would_change_is_encoded() {
        for content in
            [&b"a: {{ b }}\n"[..], b"no newline", b"crlf\r\n", b"  indented\n", b"\xff\n", b"two\n\n"]
        {
            let entry = NodeFile::public("/etc/a", content).inline_entry();
            assert_eq!(entry["encoding"], "base64");
            assert_eq!(BASE64.decode(entry["content"].as_str().unwrap()).unwrap(), content);
        }
        assert_eq!(NodeFile::public("/etc/a", "a: b\n").inline_entry()["content"], "a: b\n");
    }

    #[test]
    fn similar_paths_have_different_keys() {
        let keys =
            ["/a/b", "/a_b", "/a_.b", "/a_/b", "/a/_b"].map(|path| NodeFile::public(path, "").secret_key());
        assert_eq!(keys.iter().collect::<std::collections::BTreeSet<_>>().len(), keys.len());
    }
}
