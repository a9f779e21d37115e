//! The loops: observe, plan, execute. They decide nothing.

mod deadlines;
mod execute;
pub mod legacy_node;
mod observe;
mod probe;
mod rehearsal;
mod run;
mod site;

pub use rehearsal::rehearse;
pub use run::{Run, Turn};
pub use site::cluster_of;
