//! The planner of a legacy control plane: `retire`, its undoing, and its agent.

mod agent;
mod by_hand;
mod forecast;
mod situation;

pub use forecast::assume_done;
use situation::Situation;
pub use situation::own_member;

use crate::handoff::model::legacy_node::{NodeCommand, NodeFacts, NodeNext, NodeProgress};
use crate::rule::decided;

pub fn plan(
    command: NodeCommand,
    facts: &NodeFacts,
    progress: &NodeProgress,
    wants_snapshot: bool,
) -> NodeNext {
    let situation = Situation { facts, node: &facts.node, progress };
    decided(match command {
        NodeCommand::Agent => situation.follow_the_phase(wants_snapshot),
        NodeCommand::Arm => situation.arm(),
        NodeCommand::Retire => situation.retire_now(),
        NodeCommand::Undo => situation.undo(),
    })
}
