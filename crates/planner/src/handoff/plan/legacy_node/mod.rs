//! The planner of a legacy control plane: `retire`, its undoing, and its agent.

mod agent;
mod by_hand;
mod context;
pub mod details;
mod forecast;

use context::NodeContext;
pub use context::own_member;
pub use forecast::assume_done;

use crate::handoff::model::{NodeCommand, NodeNext, NodeObservation, NodeRunState};
use crate::rule::decided;

pub fn plan(
    command: NodeCommand,
    observation: &NodeObservation,
    run: &NodeRunState,
    wants_snapshot: bool,
) -> NodeNext {
    let context = NodeContext { observation, node: &observation.node, run };
    decided(match command {
        NodeCommand::Agent => context.follow_the_phase(wants_snapshot),
        NodeCommand::Arm => context.arm(),
        NodeCommand::Retire => context.retire_now(),
        NodeCommand::Undo => context.undo(),
    })
}
