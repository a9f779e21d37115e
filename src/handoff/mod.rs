//! The handoff: moves etcd from a legacy cluster onto new machines.
//!
//! `plan` decides, over the plain data of `model`. `engine` observes and executes, through `cluster`
//! and `machine`. `commands` set its goal, and word the result.

pub mod checks;
pub mod cluster;
pub mod commands;
mod engine;
#[cfg(test)]
mod formats;
pub mod machine;
