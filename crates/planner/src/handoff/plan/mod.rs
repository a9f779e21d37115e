//! Every safety decision of a handoff. Nothing here does I/O: each planner is handed observations,
//! and answers with the one next thing to do.
//!
//! `opening` gives a command its goal. `cluster` plans the handoff, and stands above `machine`, which
//! plans one machine's way into etcd and out again. `group` stands above both, for a handoff to several
//! machines. `legacy_node` plans `retire`.

pub mod cluster;
pub mod group;
pub mod legacy_node;
pub mod machine;
pub mod opening;
pub mod pickup;
#[cfg(test)]
mod tests;
