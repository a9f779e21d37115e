//! What the facts would be after an action, so that `--dry-run` can ask the planner for the next.

use crate::handoff::model::legacy_node::{NodeAction, NodeFacts, NodeProgress};
use crate::handoff::model::record::Retirer;

pub fn assume_done(action: NodeAction, facts: &mut NodeFacts, progress: &mut NodeProgress) {
    progress.did(action, facts);
    let node = &mut facts.node;
    match action {
        NodeAction::TakeTurn => facts.turn = Some(Ok(())),
        NodeAction::StartAgent => {
            node.agent_running = true;
            let word = Retirer::new(String::new(), node.api_server);
            facts.etcd.iter_mut().for_each(|shared| shared.retirers.push(word.clone()));
        }
        NodeAction::StopAgent => node.agent_installed = false,
        NodeAction::StopServing => node.api_server_in_service = false,
        _ => {}
    }
}
