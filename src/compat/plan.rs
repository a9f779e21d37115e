//! Exported under `handoff::plan`.

pub use crate::handoff::model::step::{Ending, Goal, Plan, Step};
pub use crate::handoff::model::wait::Wait;
pub use crate::handoff::plan::machine::{ABORT_WAS_ASKED, assume_done, plan};
