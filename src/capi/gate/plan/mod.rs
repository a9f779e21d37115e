//! Every decision of `open-gate`, without I/O: when the gate opens, when the first Machine may be
//! deleted, and which Nodes are legacy.

mod draft;
mod open;
mod retry;
#[cfg(test)]
mod tests;

use self::draft::Draft;
pub use self::open::Opening;
pub use self::retry::Retrying;
use super::sight::Sight;
use super::step::Plan;

#[derive(Debug, Clone, Copy)]
pub enum Goal {
    Open(Opening),
    Retry(Retrying),
}

pub fn plan(sight: &Sight, goal: Goal) -> Plan {
    let mut draft = Draft::new(sight);
    let decision = match goal {
        Goal::Open(opening) => draft.open(opening),
        Goal::Retry(retrying) => draft.retry(retrying),
    };
    draft.ending_with(decision)
}
