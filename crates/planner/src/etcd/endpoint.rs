use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::Host;

pub const CLIENT_PORT: u16 = 2379;
pub const PEER_PORT: u16 = 2380;

/// Where an etcd member listens.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Endpoint {
    pub tls: bool,
    host: Host,
    pub port: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an etcd endpoint; write HOST, HOST:PORT, NAME:IP, [IPv6]:PORT or a URL")]
pub struct BadEndpoint(String);

impl Endpoint {
    /// Reads the hooks' arguments: every form of [`FromStr`], lists of them, and `name:NAME ip:IP` pairs.
    pub fn parse_arguments(arguments: &[String]) -> Result<Vec<Self>, BadEndpoint> {
        let words = arguments.iter().flat_map(|argument| argument.split([',', ' ', '\t', '\r', '\n']));
        let mut words = words.filter(|word| !word.is_empty()).peekable();
        let mut endpoints = Vec::new();
        while let Some(word) = words.next() {
            if word.starts_with("name:") && words.peek().is_some_and(|next| next.starts_with("ip:")) {
                continue;
            }
            let address = word.strip_prefix("ip:").filter(|address| address.parse::<u16>().is_err());
            let endpoint = address.unwrap_or(word).parse()?;
            if !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        Ok(endpoints)
    }

    /// The host without brackets.
    pub fn host(&self) -> String {
        self.address().map_or_else(|| self.host.to_string(), |address| address.to_string())
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.host {
            Host::Ipv4(address) => Some(address.into()),
            Host::Ipv6(address) => Some(address.into()),
            Host::Domain(_) => None,
        }
    }

    /// Whether this means "the machine that dials it".
    pub fn is_loopback(&self) -> bool {
        self.address()
            .map_or(self.host() == "localhost", |address| address.is_loopback() || address.is_unspecified())
    }

    pub fn at(address: IpAddr, port: u16) -> Self {
        let host = match address {
            IpAddr::V4(address) => Host::Ipv4(address),
            IpAddr::V6(address) => Host::Ipv6(address),
        };
        Self { tls: true, host, port }
    }

    /// `HOST:PORT`, with brackets around an IPv6 address.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    fn from_url(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://")?;
        let tls = match scheme.to_lowercase().as_str() {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let (written, port) = split_port(rest.strip_suffix('/').unwrap_or(rest))?;
        // This also rejects a user, a path and a query.
        let host = Host::parse(written).ok()?;
        let sound = match &host {
            Host::Domain(name) => name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
            // The parser would read "10.1" as 10.0.0.1.
            Host::Ipv4(address) => written.trim_end_matches('.') == address.to_string(),
            Host::Ipv6(_) => true,
        };
        let port = port.unwrap_or(CLIENT_PORT);
        (sound && port != 0).then_some(Self { tls, host, port })
    }
}

/// Splits `HOST` or `HOST:PORT`. The host comes as written: each caller has its own rules for it.
pub fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let is_only_host = text.ends_with(']') || text.parse::<IpAddr>().is_ok();
    let (host, port) = text.rsplit_once(':').filter(|_| !is_only_host).unwrap_or((text, ""));
    if host.is_empty() || !port.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some((host, if port.is_empty() { None } else { Some(port.parse().ok()?) }))
}

impl FromStr for Endpoint {
    type Err = BadEndpoint;

    /// Takes a URL, `HOST`, `HOST:PORT`, `NAME:IP` or an IPv6 address. Without a scheme, TLS is on.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bare = |text: &str| match text.parse::<Ipv6Addr>() {
            Ok(address) => Some(Self::at(address.into(), CLIENT_PORT)),
            Err(_) => Self::from_url(&format!("https://{text}")),
        };
        let after_name = || bare(text.split_once(':')?.1).filter(|endpoint| endpoint.address().is_some());
        let endpoint =
            if text.contains("://") { Self::from_url(text) } else { bare(text).or_else(after_name) };
        // What precedes an @ may be a password.
        endpoint.ok_or_else(|| {
            BadEndpoint(text.rsplit_once('@').map_or(text.into(), |(_, rest)| format!("...@{rest}")))
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl TryFrom<String> for Endpoint {
    type Error = BadEndpoint;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &[&str]) -> Result<String, BadEndpoint> {
        let arguments: Vec<_> = arguments.iter().map(ToString::to_string).collect();
        Endpoint::parse_arguments(&arguments).map(|endpoints| crate::text::joined(endpoints, " "))
    }

    #[test]
    fn takes_every_argument_form() {
        let cases: &[(&[&str], &str)] = &[
            (&["10.0.0.2"], "https://10.0.0.2:2379"),
            (&["cp-1:10.0.0.2", "cp-2:10.0.0.25"], "https://10.0.0.2:2379 https://10.0.0.25:2379"),
            (&["name:cp-1", "ip:10.0.0.2"], "https://10.0.0.2:2379"),
            (&["name:cp-1 ip:10.0.0.2 name:cp-2 ip:fd00::2"], "https://10.0.0.2:2379 https://[fd00::2]:2379"),
            (&["name:10.0.0.2"], "https://10.0.0.2:2379"),
            (&["Etcd.Example.com", "etcd:443"], "https://etcd.example.com:2379 https://etcd:443"),
            (&["http://a:80/,https://b"], "http://a:80 https://b:2379"),
            (
                &["[fd00::2]:12379", "[::1]", "fd00::3"],
                "https://[fd00::2]:12379 https://[::1]:2379 https://[fd00::3]:2379",
            ),
            (&["cp-1:[fd00::2]", "cp-2:fd00::3"], "https://[fd00::2]:2379 https://[fd00::3]:2379"),
            (&["cp-1:10.0.0.2:12379"], "https://10.0.0.2:12379"),
            (&["a,,a, a"], "https://a:2379"),
        ];
        for (arguments, expected) in cases {
            assert_eq!(parse(arguments).unwrap(), *expected, "{arguments:?}");
        }
    }

    #[test]
    fn refuses_what_it_would_have_to_guess_at() {
        for text in [
            "10.1",
            "a:99999",
            "a:0",
            "name:cp-1",
            "unix://x",
            "https://a/path",
            "${IP}",
            "10.0.0.256",
            ":",
            "https://a?b",
            "u@a",
            "https://fd00::1",
        ] {
            assert!(parse(&[text]).is_err(), "{text}");
        }
        assert!(!parse(&["https://root:hunter2@a"]).unwrap_err().to_string().contains("hunter2"));
    }
}
