//! Tries whether the new API server serves and admits what a legacy one does. The planner judges the outcome.

mod reads;
pub mod webhooks;

use anyhow::Result;

use super::published;
use crate::handoff::model::result::HandoffResult;
use crate::handoff::model::trial::Trial;
use crate::kube::{Client, Resource};

/// `result` is a draft of what the handoff will publish.
pub async fn run(new: &Client, legacy: Option<&Client>, result: &HandoffResult) -> Result<Trial> {
    let mut aggregated = new.list(&Resource::new("apiregistration.k8s.io/v1", "apiservices"), &[]).await?;
    aggregated.retain(|api| api["spec"]["service"].is_object());
    let (calls, reads, admitted) = futures::join!(
        webhooks::failures(new, legacy, &aggregated),
        reads::failures(new, legacy, &aggregated),
        published::publish(new, result, true)
    );
    Ok(Trial {
        result_rejected: admitted.err().map(|error| format!("{error:#}")),
        failures: [calls?, reads?].concat(),
    })
}
