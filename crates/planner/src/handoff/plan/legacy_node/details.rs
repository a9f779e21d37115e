//! The particulars of retiring a legacy control plane.

use crate::handoff::model::{Change, Check, NodeObservation, NodeRunState, Phase, PublishedResult, Record};

/// Anyone who may write ConfigMaps could forge a result, and so stop this node for good.
pub fn counts(published: &PublishedResult, run: &NodeRunState) -> bool {
    published.is_proven || run.waived.contains(&Check::UnsignedResult)
}

/// Whether a `retire` that stops this node now only does early what its agent was to do. An abort then undoes it too.
pub fn forestalls_the_agent(observation: &NodeObservation, run: &NodeRunState) -> bool {
    let is_armed = observation.node.agent_installed && !observation.node.by_hand && !run.started_agent;
    is_armed && observation.record().is_some_and(|record| record.phase != Phase::Complete)
}

/// The record after a call-off. The driver tries `retiring` again, but a switch that was proven is over.
pub fn called_off(observation: &NodeObservation, node: &str) -> Option<Record> {
    let mut record = observation.record()?.clone();
    if record.phase != Phase::Switched {
        return Some(Record { phase: record.way_back(), ..record });
    }
    let refusal = match &observation.new_api_server {
        Some(Err(cause)) => crate::handoff::plan::switching::no_api_server_served(cause),
        _ => Check::Retirement.refuse(
            format!("`etcd-handoff retire --undo` on {node} has ended the switch"),
            "run `etcd-handoff retire --on-handoff` there; then run `etcd-handoff switch`",
        ),
    };
    Change::GoBack(Box::new(refusal.into()), Default::default()).apply(&mut record);
    Some(record)
}

/// The legacy endpoint, if the new machines' keepalived takes its address over. This node's must then let go of it.
pub fn endpoint_taken_over(observation: &NodeObservation) -> Option<&str> {
    let found = observation.etcd.as_ref().ok()?.keys.found_by_this_attempt()?;
    observation.record()?.legacy.endpoint.as_deref().filter(|_| found.takes_over_keepalived)
}
