//! The handoff: moves etcd from a legacy cluster onto new machines.
//!
//! The `planner` crate decides. `engine` observes and executes, through `cluster` and `machine`. `commands` set
//! the goal and report the result, and `checks` run before a handoff begins.

pub mod checks;
pub mod cluster;
pub mod commands;
mod engine;
#[cfg(test)]
mod formats;
pub mod machine;
