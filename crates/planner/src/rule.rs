//! The idiom of every planner: a list of rules, each of which either holds, or ends the planning
//! with `?` and says what to do about it.

use std::convert::Infallible;

/// `Ok` if the rule holds and planning goes on. `Next` is what its planner can answer.
pub type Rule<Next, T = ()> = Result<T, Next>;
/// A list of rules that always comes to an answer.
pub type Decision<Next> = Rule<Next, Infallible>;

pub fn answer<Next, T>(next: impl Into<Next>) -> Rule<Next, T> {
    Err(next.into())
}

/// Gives a planner its own `Rule`, `Decision` and `require`: before a `?`, the compiler cannot infer `Next`.
#[macro_export]
macro_rules! rules_for {
    ($next:ty) => {
        pub type Rule<T = ()> = $crate::rule::Rule<$next, T>;
        pub type Decision = $crate::rule::Decision<$next>;

        /// Answers `next`, such as a step or a refusal, unless the rule holds.
        pub fn require(holds: bool, next: impl Into<$next>) -> Rule {
            if holds { Ok(()) } else { $crate::rule::answer(next) }
        }
    };
}
pub use rules_for;

/// Lets rules answer with a value in place of the variant that holds it: `answers!(Next: Do(Step))`.
#[macro_export]
macro_rules! answers {
    ($next:ident: $($variant:ident($value:ty)),+) => {$(
        impl From<$value> for $next {
            fn from(value: $value) -> Self {
                Self::$variant(value)
            }
        }
    )+};
}
pub use answers;

pub fn decided<Next>(decision: Decision<Next>) -> Next {
    let Err(next) = decision;
    next
}
