//! The loops: observe, plan, execute. They decide nothing.

mod courier;
mod deadlines;
mod duties;
mod errand;
mod execute;
mod execute_group;
pub mod legacy_node;
mod logbook;
mod observe;
mod probe;
mod probe_group;
mod rehearsal;
mod run;
mod site;

pub use courier::{Courier, Posting};
pub use duties::Duties;
pub use rehearsal::rehearse;
pub use run::{Run, Turn};
pub use site::cluster_of;
