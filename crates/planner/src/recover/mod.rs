//! The decisions of `recover`, which founds a cluster of one member where etcd has lost its quorum.
//!
//! [`checks`] judges a [`Survey`] of the members, [`next`] orders the steps, and [`rejoin`] decides for the other hosts.

pub mod advice;
pub mod checks;
mod journal;
pub mod note;
pub mod rejoin;
mod steps;
mod survey;
#[cfg(test)]
mod tests;

pub use checks::RecoverReason;
pub use journal::{Journal, Stage};
pub use note::Note;
pub use steps::{Founded, Next, Observation, Step, forecast, next, revision_bump};
pub use survey::{Activity, Loss, OwnData, Peer, Survey};
