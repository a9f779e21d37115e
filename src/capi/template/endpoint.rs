//! Which control-plane endpoint the Cluster gets.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::documents::Documents;
use super::tree::{take, value_at};
use crate::capi::{Reason, Warnings, is_dns_label};
use crate::network;
use crate::refusal::Refusal;

pub const DEFAULT_PORT: u16 = 6443;
const FIELD: &str = "/spec/controlPlaneEndpoint";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiEndpoint {
    pub host: String,
    pub port: u16,
}

impl ApiEndpoint {
    /// The endpoint in a Cluster or in a provider's cluster object, once there is one.
    pub fn of(object: &Value) -> Option<Self> {
        let endpoint = Self::deserialize(object.pointer(FIELD)?).ok()?;
        (!endpoint.host.is_empty() && endpoint.port != 0).then_some(endpoint)
    }
}

impl FromStr for ApiEndpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mistake = || format!("{text:?} is not HOST or HOST:PORT");
        let (written, port) = network::split_port(text).with_context(mistake)?;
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
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EndpointChoice {
    Legacy,
    /// Whatever the provider's template says, or the provider creates.
    Provider,
    Given(ApiEndpoint),
}

impl FromStr for EndpointChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "legacy" => Self::Legacy,
            "provider" => Self::Provider,
            _ => Self::Given(text.parse()?),
        })
    }
}

pub fn of_legacy_cluster(configuration: &Value) -> Result<Option<ApiEndpoint>> {
    let text = configuration["controlPlaneEndpoint"].as_str().filter(|text| !text.is_empty());
    text.map(str::parse).transpose().context("cannot use the controlPlaneEndpoint in kubeadm-config")
}

/// Sets the endpoint, and says whether it is the legacy one.
pub fn apply(
    documents: &mut Documents,
    legacy: Option<ApiEndpoint>,
    choice: Option<EndpointChoice>,
    warnings: &mut Warnings,
) -> Result<bool> {
    let in_template = ApiEndpoint::of(documents.cluster())
        .or_else(|| documents.infrastructure_cluster().and_then(|object| ApiEndpoint::of(object)));
    let default = if in_template.is_some() { EndpointChoice::Provider } else { EndpointChoice::Legacy };
    let chosen = match choice.unwrap_or(default) {
        EndpointChoice::Provider => in_template,
        EndpointChoice::Given(endpoint) => Some(set(documents, endpoint)),
        EndpointChoice::Legacy => {
            let observed = "kubeadm-config has no controlPlaneEndpoint, so there is none to keep";
            let fix = "put a load balancer or virtual IP before the API servers, repoint the workers as \
                       `etcd-handoff check` describes, and pass --endpoint HOST:PORT";
            Some(set(
                documents,
                legacy.clone().ok_or_else(|| Refusal::new(Reason::NoSharedEndpoint, observed, fix))?,
            ))
        }
    };
    if let Some(legacy) = legacy.as_ref().filter(|legacy| chosen.as_ref() != Some(legacy)) {
        warnings.add(format!(
            "the endpoint changes from {legacy} to {}; existing workers keep using {legacy}, so it must lead \
             to the new machines too",
            chosen.as_ref().map_or("the one that the provider creates".into(), ToString::to_string)
        ));
    }
    Ok(chosen.is_some() && chosen == legacy)
}

fn set(documents: &mut Documents, endpoint: ApiEndpoint) -> ApiEndpoint {
    *value_at(documents.cluster(), &["spec", "controlPlaneEndpoint"]) = json!(endpoint);
    // Only where the provider's template has the field, since not every provider's schema does.
    if let Some(field) = documents.infrastructure_cluster().and_then(|object| object.pointer_mut(FIELD)) {
        *field = json!(endpoint);
    }
    take(documents.config_spec(), "/clusterConfiguration/controlPlaneEndpoint");
    endpoint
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
