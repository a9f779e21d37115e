//! Which control-plane endpoint the Cluster gets.

use std::str::FromStr;

use anyhow::Result;
use planner::refusal::Refusal;
use serde_json::json;

use super::documents::Documents;
use super::tree::{take, value_at};
use super::view::View;
use crate::capi::api_endpoint::ApiEndpoint;
use crate::capi::provider::Provider;
use crate::capi::{LEGACY_ENDPOINT_ANNOTATION, Reason};
use crate::handoff::checks::shared_endpoint::NEW_ENDPOINT;

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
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
    let view = documents.view()?;
    let of_the_cluster = ApiEndpoint::of(&view.cluster.spec.control_plane_endpoint);
    let in_template = of_the_cluster.clone().or(view.provider_endpoint.clone());
    let balancer = view.provider.as_ref().and_then(Provider::own_balancer);
    let choice = match (choice, &in_template, balancer) {
        (Some(choice), ..) => choice,
        // An earlier run's patch set the endpoint on the provider's object, and the new patch must do so again.
        (None, Some(endpoint), _) if documents.class.is_some() && of_the_cluster.is_some() => {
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
        EndpointChoice::Provider => view.endpoint(),
        EndpointChoice::Given(endpoint) => Some(set(documents, &view, endpoint)),
        EndpointChoice::Legacy => {
            let observed = "kubeadm-config has no controlPlaneEndpoint, so there is none to keep";
            let legacy =
                legacy.ok_or_else(|| Refusal::new(Reason::NoSharedEndpoint, observed, NEW_ENDPOINT))?;
            Some(set(documents, &view, legacy.clone()))
        }
    };
    if let Some(legacy) = legacy.filter(|legacy| chosen.as_ref() != Some(legacy)) {
        let note = ["metadata", "annotations", LEGACY_ENDPOINT_ANNOTATION];
        *value_at(documents.cluster(), &note) = json!(legacy.to_string());
    }
    Ok(chosen.is_some() && chosen.as_ref() == legacy)
}

fn set(documents: &mut Documents, view: &View, endpoint: ApiEndpoint) -> ApiEndpoint {
    *value_at(documents.cluster(), &["spec", "controlPlaneEndpoint"]) = json!(endpoint);
    // Not every provider's schema has the field.
    let needs_it = view.provider.as_ref().is_some_and(Provider::needs_the_endpoint);
    if let Some(object) =
        documents.infrastructure().filter(|it| needs_it || it["spec"].get("controlPlaneEndpoint").is_some())
    {
        *value_at(object, &["spec", "controlPlaneEndpoint"]) = json!(endpoint);
    }
    take(documents.config_spec(), "/clusterConfiguration/controlPlaneEndpoint");
    endpoint
}
