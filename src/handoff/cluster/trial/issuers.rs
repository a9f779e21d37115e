//! Finds the OIDC issuers that the cluster's API servers are set to trust.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use clients::kube::{self, Client, Resource, or_default};
use clients::kubeadm::{Component, PodFields, flags, this_node};
use clients::yaml;
use serde::Deserialize;
use serde_json::Value;

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// The default of `--oidc-signing-algs`. An `--authentication-config` allows it too.
const DEFAULT_ALGORITHM: &str = "RS256";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Issuer {
    pub url: String,
    #[serde(default, deserialize_with = "or_default")]
    pub audiences: Vec<String>,
    #[serde(skip)]
    algorithm: Option<String>,
}

#[derive(Deserialize)]
struct AuthenticationConfiguration {
    #[serde(default, deserialize_with = "or_default")]
    jwt: Vec<Authenticator>,
}

#[derive(Deserialize)]
struct Authenticator {
    issuer: Issuer,
}

impl Issuer {
    /// One with which its tokens may be signed.
    pub fn algorithm(&self) -> &str {
        self.algorithm.as_deref().unwrap_or(DEFAULT_ALGORITHM)
    }
}

/// In the order of their URLs. One that the API servers set up in two ways comes twice.
pub async fn all(api: &Client) -> Result<BTreeSet<Issuer>> {
    let pods = Resource::new("v1", "pods").within("kube-system");
    let mirrored =
        api.list_only(&pods, &[("labelSelector", "component=kube-apiserver")], of_mirror_pod).await?;
    Ok(mirrored.into_iter().flatten().chain(of_this_node()?).collect())
}

fn of_mirror_pod(pod: Value) -> Option<Issuer> {
    pod["metadata"]["annotations"].get(MIRROR_ANNOTATION)?;
    in_flags(&PodFields::read(&pod).ok()?.flags())
}

fn of_this_node() -> Result<Vec<Issuer>> {
    let manifest = this_node::manifest(Component::KubeApiserver)?;
    let Some(path) = manifest.and_then(|pod| pod.file("authentication-config")) else {
        return Ok(Vec::new());
    };
    in_config(&yaml::load_mapping(&path)?.value).with_context(|| format!("cannot use {}", path.display()))
}

fn in_flags(given: &[(&str, &str)]) -> Option<Issuer> {
    let flag = |name| flags::last(given, name).filter(|value| !value.is_empty());
    Some(Issuer {
        url: flag("oidc-issuer-url")?.into(),
        audiences: vec![flag("oidc-client-id")?.into()],
        algorithm: flag("oidc-signing-algs").and_then(|list| list.split(',').next()).map(Into::into),
    })
}

fn in_config(config: &Value) -> Result<Vec<Issuer>> {
    let AuthenticationConfiguration { jwt } = kube::read(config)?;
    Ok(jwt.into_iter().map(|it| it.issuer).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flags_and_a_config_describe_the_same_issuer() {
        let mut flags = vec![("oidc-issuer-url", "https://id"), ("oidc-client-id", "k8s")];
        let config =
            json!({"jwt": [{"issuer": {"url": "https://id", "audiences": ["k8s"]}, "claimMappings": {}}]});
        assert_eq!(in_config(&config).unwrap(), [in_flags(&flags).unwrap()]);
        assert_eq!(in_flags(&flags).unwrap().algorithm(), "RS256");
        flags.push(("oidc-signing-algs", "ES256,PS256"));
        assert_eq!(in_flags(&flags).unwrap().algorithm(), "ES256");
        flags.push(("oidc-issuer-url", ""));
        assert_eq!(in_flags(&flags), None);
        assert_eq!(in_config(&json!({"jwt": null, "anonymous": {"enabled": true}})).unwrap(), []);
    }
}
