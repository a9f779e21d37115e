//! A Cluster that comes from a ClusterClass. It gets a copy of the class, whose last patch holds all that the
//! handoff adds, so that no other cluster rolls.

mod copy;
pub(super) mod go_template;
mod patch;
mod rendered;
mod schema;

pub use copy::copy_for_cluster;
pub use rendered::Rendered;
