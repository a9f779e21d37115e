//! Which control-plane endpoint the Cluster gets.

use std::str::FromStr;

use anyhow::Result;
use serde_json::{Value, json};

use super::documents::Documents;
use super::tree::{take, value_at};
use crate::capi::api_endpoint::{ApiEndpoint, FIELD};
use crate::capi::provider::Provider;
use crate::capi::{LEGACY_ENDPOINT_ANNOTATION, Reason};
use crate::refusal::Refusal;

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

/// Sets the endpoint, and says whether it is the legacy one.
pub fn apply(
    documents: &mut Documents,
    legacy: Option<&ApiEndpoint>,
    choice: Option<EndpointChoice>,
) -> Result<bool> {
    let of_the_cluster = ApiEndpoint::of(documents.pair().0);
    let in_template = of_the_cluster.clone().or_else(|| ApiEndpoint::of(documents.infrastructure()?));
    let balancer = documents.infrastructure().and_then(Provider::own_balancer);
    let choice = match (choice, &in_template, balancer) {
        (Some(choice), ..) => choice,
        // An earlier run's patch, which has set it on the provider's object too, is being written again.
        (None, Some(endpoint), _) if documents.class().is_some() && of_the_cluster.is_some() => {
            EndpointChoice::Given(endpoint.clone())
        }
        (None, Some(_), _) => EndpointChoice::Provider,
        (None, None, None) => EndpointChoice::Legacy,
        (None, None, Some(balancer)) => {
            let observed = format!(
                "the provider would create an endpoint ({}), and the cluster has {}; which one is meant?",
                balancer.field,
                legacy.map_or("none".into(), ToString::to_string)
            );
            let fix =
                "add --endpoint provider to use the provider's, or --endpoint legacy to keep the present one";
            return Err(Refusal::new(Reason::EndpointChoice, observed, fix).into());
        }
    };
    let chosen = match choice {
        EndpointChoice::Provider => documents.endpoint(),
        EndpointChoice::Given(endpoint) => Some(set(documents, endpoint)),
        EndpointChoice::Legacy => {
            let observed = "kubeadm-config has no controlPlaneEndpoint, so there is none to keep";
            let fix = "put a load balancer or virtual IP before the API servers, repoint the workers as \
                       `etcd-handoff check` describes, and pass --endpoint HOST:PORT";
            Some(set(
                documents,
                legacy.cloned().ok_or_else(|| Refusal::new(Reason::NoSharedEndpoint, observed, fix))?,
            ))
        }
    };
    if let Some(legacy) = legacy.filter(|legacy| chosen.as_ref() != Some(legacy)) {
        let note = ["metadata", "annotations", LEGACY_ENDPOINT_ANNOTATION];
        *value_at(documents.cluster(), &note) = json!(legacy.to_string());
    }
    Ok(chosen.is_some() && chosen.as_ref() == legacy)
}

fn set(documents: &mut Documents, endpoint: ApiEndpoint) -> ApiEndpoint {
    *value_at(documents.cluster(), &["spec", "controlPlaneEndpoint"]) = json!(endpoint);
    // Not every provider's schema has the field.
    let takes_it = |object: &&mut Value| object.pointer(FIELD).is_some() || Provider::must_be_told(object);
    if let Some(object) = documents.infrastructure_cluster().filter(takes_it) {
        *value_at(object, &["spec", "controlPlaneEndpoint"]) = json!(endpoint);
    }
    take(documents.config_spec(), "/clusterConfiguration/controlPlaneEndpoint");
    endpoint
}
