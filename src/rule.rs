//! The idiom of every planner: a list of rules, each of which either holds, or ends the planning
//! with `?` and says what to do about it.

use std::convert::Infallible;

/// `Ok` if the rule holds and planning goes on. `Next` is what its planner can answer.
pub type Rule<Next, T = ()> = Result<T, Next>;
/// A list of rules that always comes to an answer.
pub type Decision<Next> = Rule<Next, Infallible>;

/// Answers `next`, such as a step or a refusal, unless the rule holds.
pub fn require<Next>(holds: bool, next: impl Into<Next>) -> Rule<Next> {
    if holds { Ok(()) } else { answer(next) }
}

pub fn answer<Next, T>(next: impl Into<Next>) -> Rule<Next, T> {
    Err(next.into())
}

pub fn decided<Next>(decision: Decision<Next>) -> Next {
    let Err(next) = decision;
    next
}
