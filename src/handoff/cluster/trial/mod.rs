//! Tries whether the new API server serves and admits what a legacy one does. The planner judges the outcome.

mod issuers;
mod kubelets;
mod oidc;
mod reads;
mod reviews;
pub mod webhooks;

use std::path::Path;

use anyhow::Result;
use clients::kube::{Client, Resource};
use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::{APIService, ServiceReference};
use planner::handoff::model::{Failure, HandoffResult, LegacyOutcome, Trial};

use super::published;

/// An APIService that an extension server serves.
pub struct AggregatedApi {
    group: String,
    version: String,
    service: ServiceReference,
}

/// `result` is a draft of what the handoff will publish.
pub async fn run(new: &Client, legacy: Option<&Client>, pki: &Path, result: &HandoffResult) -> Trial {
    let aggregated = match aggregated_apis(new).await {
        Ok(aggregated) => aggregated,
        Err(error) => {
            return Trial::new(None, unproven("serve the aggregated APIs", error));
        }
    };
    let machines = result.members();
    let (calls, reads, nodes, reviews, tokens, admitted) = futures::join!(
        webhooks::failures(new, legacy, &aggregated),
        reads::failures(new, legacy, &aggregated),
        kubelets::failure(new, legacy, &machines),
        reviews::failures(new, legacy),
        oidc::failures(new, legacy),
        published::try_publishing(new, pki, result)
    );
    let calls = calls.unwrap_or_else(|error| unproven("reach the webhooks", error));
    let reads = reads.unwrap_or_else(|error| unproven("read every resource", error));
    let nodes = nodes.map_or_else(|error| unproven(kubelets::TASK, error), Vec::from_iter);
    let tokens = tokens.unwrap_or_else(|error| unproven("verify OIDC tokens", error));
    Trial::new(
        admitted.err().map(|error| format!("{error:#}")),
        [nodes, reviews, tokens, calls, reads].concat(),
    )
}

async fn aggregated_apis(api: &Client) -> Result<Vec<AggregatedApi>> {
    let all: Vec<APIService> =
        api.list_as(&Resource::new("apiregistration.k8s.io/v1", "apiservices"), &[]).await?;
    let specs = all.into_iter().filter_map(|api| api.spec);
    Ok(specs
        .filter_map(|it| Some(AggregatedApi { group: it.group?, version: it.version?, service: it.service? }))
        .collect())
}

/// Puts a question to the new API server and, only if that fails, to the legacy one.
/// `task` must be the same in every trial, since a later one is compared with an earlier one by it.
async fn compare<'a, F: Future<Output = Result<()>>>(
    task: &str,
    new: &'a Client,
    legacy: Option<&'a Client>,
    ask: impl Fn(&'a Client) -> F,
) -> Option<Failure> {
    let cause = format!("{:#}", ask(new).await.err()?);
    let legacy = match legacy {
        Some(legacy) => LegacyOutcome::of(&ask(legacy).await),
        None => LegacyOutcome::Unknown,
    };
    Some(Failure { task: task.into(), cause, is_optional: false, legacy })
}

/// A test that cannot run has failed, which the operator may waive.
fn unproven(task: &str, error: anyhow::Error) -> Vec<Failure> {
    let (task, cause) = (format!("be shown to {task}"), format!("{error:#}"));
    vec![Failure { task, cause, is_optional: false, legacy: LegacyOutcome::Unknown }]
}
