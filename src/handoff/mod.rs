//! The handoff: moves etcd from a legacy cluster onto the first Cluster API machine.
//!
//! `plan` decides, over the plain data of `model`. `engine` observes and executes, through `cluster`
//! and `machine`. `commands` set its goal, and word the result.

pub(crate) mod checks;
pub(crate) mod cluster;
pub mod commands;
mod engine;
pub(crate) mod machine;
pub(crate) mod model;
pub mod plan;

pub use crate::compat::handoff::*;
