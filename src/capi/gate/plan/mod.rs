//! Every decision of `open-gate`, without I/O: when a twin is made, when the gate opens, which Machines may
//! be deleted, and which Nodes are legacy.

mod deletion;
mod draft;
mod drain;
mod give_up;
mod grow;
mod open;
mod retry;
mod retry_several;
mod seating;
#[cfg(test)]
mod tests;

pub use self::deletion::Retrying;
use self::draft::Draft;
pub use self::drain::Draining;
pub use self::open::Opening;
use super::sight::Sight;
use super::step::Plan;

#[derive(Debug, Clone, Copy)]
pub enum Goal {
    Open(Opening),
    Retry(Retrying),
    GiveUp(Retrying),
}

pub fn plan(sight: &Sight, goal: Goal) -> Plan {
    let mut draft = Draft::new(sight);
    let decision = match goal {
        Goal::Open(opening) => draft.open(opening),
        Goal::Retry(retrying) => draft.retry(retrying),
        Goal::GiveUp(retrying) => draft.give_up(retrying),
    };
    draft.ending_with(decision)
}
