//! The decisions of `member replace`: which member is meant, whether to start, and the next step.
//!
//! The order is the same for a static pod and a StatefulSet: stop rollouts, remove the old member, clear its
//! data, add a learner, start it, promote it, compare the data, and allow rollouts again.

pub mod checks;
pub mod divergence;
mod forecast;
pub mod journal;
pub mod observation;
mod replacement;
pub mod selection;
mod stateful_set;
mod static_pod;
mod step;
#[cfg(test)]
mod tests;

pub use checks::ReplaceReason;
pub use forecast::forecast;
pub use journal::Journal;
pub use observation::{HostState, Observation};
pub use replacement::Replacement;
pub use static_pod::wanted_initial_cluster;
use step::{Decision, require, wait_for};
pub use step::{Next, NodeStep, SetStep, Step};

use crate::rule::{answer, decided};

pub fn next(journal: &Journal, seen: &Observation) -> Next {
    decided(decide(Replacement { journal, seen }))
}

fn decide(replacement: Replacement) -> Decision {
    let Replacement { journal, seen } = replacement;
    // A member that restarted on empty data can found a cluster of its own with the same ID.
    let is_ours = journal.others.iter().any(|other| seen.view.member(other.id).is_some());
    require(is_ours, wait_for("an answer from one of the members that stay"))?;
    require(
        seen.view.has_quorum,
        wait_for(format_args!("etcd to have quorum ({})", replacement.ailments())),
    )?;
    match &seen.host {
        HostState::StaticPod(node) => static_pod::replace(replacement, node)?,
        HostState::StatefulSet(set) => stateful_set::replace(replacement, set)?,
    }
    answer(Next::Done)
}
