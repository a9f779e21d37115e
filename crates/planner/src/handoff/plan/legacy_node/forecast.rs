//! What would be observed after a step, so that `--dry-run` can ask the planner for the next.

use crate::handoff::model::{AgentStatus, NodeObservation, NodeRunState, NodeStep};

pub fn assume_done(step: NodeStep, observation: &mut NodeObservation, run: &mut NodeRunState) {
    run.did(step, observation);
    let node = &mut observation.node;
    match step {
        NodeStep::TakeTurn => observation.turn = Some(Ok(())),
        NodeStep::StartAgent => {
            node.agent_running = true;
            let status = AgentStatus::new(String::new(), node.api_server, None);
            observation.etcd.iter_mut().for_each(|etcd| etcd.keys.agents.push(status.clone()));
        }
        NodeStep::StopAgent => node.agent_installed = false,
        NodeStep::StopServing => node.api_server_in_service = false,
        _ => {}
    }
}
