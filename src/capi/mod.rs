//! The Cluster API side of a move: the Secrets and template that describe a legacy cluster, and
//! the gate that keeps KubeadmControlPlane out until the handoff is complete.

pub mod gate;
pub mod secrets;
pub mod template;

pub(crate) mod allowlist;
pub(crate) mod api_endpoint;
pub(crate) mod job;
pub(crate) mod legacy;
pub(crate) mod node_file;
mod provider;
pub(crate) mod remote;
pub(crate) mod review;

use std::str::FromStr;

use clients::yaml;
use planner::gate::cluster_api::CLUSTER_NAME_LABEL;
use planner::text;
use serde_json::Value;

use crate::output::report::{Outcome, Report};

pub const CLUSTER_GROUP: &str = "cluster.x-k8s.io";
pub const CONTROL_PLANE_GROUP: &str = "controlplane.cluster.x-k8s.io";
const BOOTSTRAP_GROUP: &str = "bootstrap.cluster.x-k8s.io";
const INFRASTRUCTURE_GROUP: &str = "infrastructure.cluster.x-k8s.io";

/// A Cluster annotation with the legacy endpoint. It is set if the Cluster gets a different endpoint.
pub(crate) const LEGACY_ENDPOINT_ANNOTATION: &str = "etcd-handoff/legacy-endpoint";

/// The refusals of `generate`. Those of `open-gate` are `planner::gate::Reason`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    NotAControlPlane,
    KeyMissing,
    KeyMismatch,
    EtcdWithoutTls,
    NoSharedEndpoint,
    EndpointChoice,
    ClassNotUnderstood,
}

impl planner::refusal::Reason for Reason {}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, clap::ValueEnum, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum ApiVersion {
    V1beta1,
    #[default]
    V1beta2,
}

/// A Cluster's name. It is also a label's value, and the start of its Secrets' names.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ClusterName(String);

impl ClusterName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn secret(&self, purpose: SecretPurpose) -> String {
        format!("{self}-{purpose}")
    }
}

impl FromStr for ClusterName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.len() <= 63 && text.split('.').all(is_dns_label) {
            return Ok(Self(text.into()));
        }
        Err("write up to 63 lower-case letters, digits, '-' and '.', with a letter or digit at each end")
    }
}

impl std::fmt::Display for ClusterName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_dns_label(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.trim_matches('-') == text
        && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
}

pub(crate) fn parse_namespace(text: &str) -> Result<String, &'static str> {
    is_dns_label(text).then(|| text.into()).ok_or("write up to 63 lower-case letters, digits and '-'")
}

pub fn parse_kind_prefix(text: &str) -> Result<String, &'static str> {
    let is_valid =
        text.starts_with(|c: char| c.is_ascii_uppercase()) && text.chars().all(|c| c.is_ascii_alphanumeric());
    is_valid
        .then(|| text.into())
        .ok_or("write the kind of the provider's cluster without \"Cluster\", such as VSphere")
}

/// The suffix of a Secret's name. Cluster API defines all but `Files`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum SecretPurpose {
    Ca,
    Etcd,
    Proxy,
    Sa,
    Kubeconfig,
    Files,
}

/// Prints YAML for kubectl, or sets `items` in the JSON output.
fn print(documents: &[yaml::Document], report: &Report) -> Outcome {
    let items: Vec<&Value> = documents.iter().map(|document| &document.value).collect();
    report.set("items", items);
    let yaml = yaml::join(documents);
    report.say(yaml.strip_suffix('\n').unwrap_or(&yaml));
    tracing::debug!("printed {}", text::count(documents.len(), "object"));
    Outcome::Done
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_name_is_valid_as_a_label_and_in_a_secret_name() {
        for name in ["prod", "a", "eu-1.prod"] {
            assert!(name.parse::<ClusterName>().is_ok(), "{name}");
        }
        for name in ["", "Prod", "-a", "a-", "a..b", "a/b", "a b", &"a".repeat(64)] {
            assert!(name.parse::<ClusterName>().is_err(), "{name}");
        }
    }
}
