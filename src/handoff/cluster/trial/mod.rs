//! Tries whether the new API server serves and admits what a legacy one does. The planner judges the outcome.

mod reads;
pub mod webhooks;

use std::path::Path;

use super::published;
use crate::handoff::model::result::HandoffResult;
use crate::handoff::model::trial::{Failure, LegacyOutcome, Trial};
use crate::kube::{Client, Resource};

/// `result` is a draft of what the handoff will publish.
pub async fn run(new: &Client, legacy: Option<&Client>, pki: &Path, result: &HandoffResult) -> Trial {
    let mut aggregated = match new.list(&Resource::new("apiregistration.k8s.io/v1", "apiservices"), &[]).await
    {
        Ok(all) => all,
        Err(error) => {
            return Trial { result_rejected: None, failures: unproven("serve the aggregated APIs", error) };
        }
    };
    aggregated.retain(|api| api["spec"]["service"].is_object());
    let (calls, reads, admitted) = futures::join!(
        webhooks::failures(new, legacy, &aggregated),
        reads::failures(new, legacy, &aggregated),
        published::try_publishing(new, pki, result)
    );
    let calls = calls.unwrap_or_else(|error| unproven("reach the webhooks", error));
    let reads = reads.unwrap_or_else(|error| unproven("read every resource", error));
    Trial {
        result_rejected: admitted.err().map(|error| format!("{error:#}")),
        failures: [calls, reads].concat(),
    }
}

/// A test that cannot run has failed, which the operator may waive.
fn unproven(task: &str, error: anyhow::Error) -> Vec<Failure> {
    let (task, cause) = (format!("be shown to {task}"), format!("{error:#}"));
    vec![Failure { task, cause, is_optional: false, legacy: LegacyOutcome::Unknown }]
}
