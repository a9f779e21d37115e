//! The handoff's commands. Each sets up a loop, and reports the result.

pub mod abort;
mod abort_summary;
mod advice;
mod beginning;
mod certificate;
mod endings;
mod etcd_flags;
mod failure;
pub mod finish;
pub mod flags;
pub mod guardian;
pub(crate) mod hook;
pub(crate) mod members;
pub(crate) mod pending_abort;
pub(crate) mod places;
pub mod prekubeadm;
mod queue;
pub(crate) mod retire;
pub(crate) mod retire_agent;
pub mod status;
pub mod switch;
pub(crate) mod switch_status;

pub use etcd_flags::EtcdFlags;
