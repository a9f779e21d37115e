//! A host as `ssh` takes it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// `[USER@]HOST`, or `ssh://[USER@]HOST:PORT`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Destination(String);

impl Destination {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Destination {
    type Err = &'static str;

    /// `ssh` pastes the name into a ProxyCommand, which a shell runs. So only plain characters pass.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.strip_prefix("ssh://").unwrap_or(text);
        let is_plain = |part: &str| {
            !part.is_empty()
                && !part.starts_with('-')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:%+[]".contains(c))
        };
        if !name.split('@').all(is_plain) {
            return Err("write [USER@]HOST, with letters, digits, '.', '_' and '-'");
        }
        let has_a_port = name == text && name.matches(':').count() == 1;
        if has_a_port { Err("for another port, write ssh://USER@HOST:PORT") } else { Ok(Self(text.into())) }
    }
}

impl TryFrom<String> for Destination {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[test]
fn only_a_plain_name_reaches_ssh() {
    for text in ["legacy-1", "root@10.0.0.1", "a.b@corp@host", "fd00::1", "ssh://ops@[fd00::1]:22"] {
        assert!(text.parse::<Destination>().is_ok(), "{text}");
    }
    for text in
        ["", "-oProxyCommand=x", "a@-b", "a b", "a;b", "$(x)", "`x`", "root@", "a\nb", "host:22", "a'b"]
    {
        assert!(text.parse::<Destination>().is_err(), "{text}");
    }
}
