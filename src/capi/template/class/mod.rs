//! Support for a Cluster with a ClusterClass. The Cluster gets a copy of the class, with the handoff's changes in a
//! last patch, so that the class's other clusters are not rolled out.

mod copy;
pub(super) mod go_template;
mod patch;
mod rendered;
mod schema;

pub use copy::copy_for_cluster;
pub use rendered::Rendered;
