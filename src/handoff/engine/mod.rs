//! The loops: observe, plan, execute. They decide nothing.

mod deadlines;
mod duties;
mod execute;
mod execute_group;
pub mod legacy_node;
mod observe;
mod probe;
mod probe_group;
mod rehearsal;
mod run;
mod site;

pub use duties::Duties;
pub use rehearsal::rehearse;
pub use run::{Run, Turn};
pub use site::{cluster_of, timestamp};
