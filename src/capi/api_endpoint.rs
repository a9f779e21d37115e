//! A control-plane endpoint, as Cluster API's objects and kubeadm write it.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result};
use planner::gate::cluster_api::HostAndPort;
use serde::{Deserialize, Serialize};

use super::is_dns_label;

pub const DEFAULT_PORT: u16 = 6443;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiEndpoint {
    pub host: String,
    pub port: u16,
}

impl ApiEndpoint {
    /// The endpoint in a Cluster or in a provider's cluster object, once there is one.
    pub fn of(HostAndPort { host, port }: &HostAndPort) -> Option<Self> {
        (!host.is_empty() && *port != 0).then(|| Self { host: host.clone(), port: *port })
    }
}

impl FromStr for ApiEndpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mistake = || format!("{text:?} is not HOST or HOST:PORT");
        let (written, port) = planner::etcd::endpoint::split_port(text).with_context(mistake)?;
        let has_empty_port = port.is_none() && written != text;
        let host = written.trim_matches(['[', ']']).to_lowercase();
        let is_host = host.parse::<IpAddr>().is_ok() || host.split('.').all(is_dns_label);
        let port = Some(port.unwrap_or(DEFAULT_PORT))
            .filter(|port| is_host && !has_empty_port && *port != 0)
            .with_context(mistake)?;
        Ok(Self { host, port })
    }
}

impl std::fmt::Display for ApiEndpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&clients::network::authority(&(self.host.clone(), self.port)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_form_that_kubeadm_does() {
        for (text, shown) in [
            ("api.example", "api.example:6443"),
            ("10.0.0.1:443", "10.0.0.1:443"),
            ("fd00::1", "[fd00::1]:6443"),
            ("[fd00::1]:8443", "[fd00::1]:8443"),
        ] {
            assert_eq!(text.parse::<ApiEndpoint>().unwrap().to_string(), shown);
        }
        for text in ["", "a:b", "a:0", "https://a:1", "a b"] {
            assert!(text.parse::<ApiEndpoint>().is_err(), "{text}");
        }
    }
}
