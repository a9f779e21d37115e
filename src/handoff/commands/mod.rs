//! The handoff's commands. Each prepares a loop, and words the result.

pub mod abort;
mod abort_summary;
mod advice;
mod beginning;
mod certificate;
pub mod check;
pub(crate) mod choices;
mod endings;
mod failure;
pub mod finish;
pub mod guardian;
pub(crate) mod hook;
pub(crate) mod members;
pub(crate) mod pending_abort;
pub(crate) mod places;
pub mod prekubeadm;
mod queue;
mod reach;
pub(crate) mod retire;
pub(crate) mod retire_agent;
pub mod status;

pub use choices::Waivers;
pub use reach::Reach;
