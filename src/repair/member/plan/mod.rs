//! Chooses the next step of a replacement from what is observed. No I/O.
//!
//! The order is fixed here: hold the surroundings still, remove, clear, add a learner, start it,
//! promote, verify, release. What holding, clearing and starting mean depends on the site.

pub mod checks;
mod forecast;
pub mod observation;
mod situation;
mod stateful_set;
mod static_pod;
mod step;
#[cfg(test)]
mod tests;

pub use forecast::forecast;
pub use observation::{Observation, SiteState};
pub use situation::Situation;
pub use static_pod::wanted_initial_cluster;
use step::{Decision, require, wait_for};
pub use step::{Next, NodeStep, SetStep, Step};

use super::journal::Journal;
use crate::rule::{answer, decided};

pub fn next(journal: &Journal, seen: &Observation) -> Next {
    decided(decide(Situation { journal, seen }))
}

fn decide(situation: Situation) -> Decision {
    let Situation { journal, seen } = situation;
    // A member that restarted on empty data can found a cluster of its own with the same ID.
    let is_ours = journal.others.iter().any(|other| seen.view.member(other.id).is_some());
    require(is_ours, wait_for("an answer from one of the members that stay"))?;
    require(seen.view.has_quorum, wait_for(format_args!("etcd to have quorum ({})", situation.ailments())))?;
    match &seen.site {
        SiteState::StaticPod(node) => static_pod::replace(situation, node)?,
        SiteState::StatefulSet(set) => stateful_set::replace(situation, set)?,
    }
    answer(Next::Done)
}
