//! The drain of the legacy Nodes. The planner judges every Node's pods before the first is cordoned, and
//! `evict` judges its own Node's again before each eviction.

pub mod departure;
pub mod evict;
pub mod pods;
pub mod read;
mod volumes;
