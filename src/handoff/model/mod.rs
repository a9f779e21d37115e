//! What a handoff stores, observes and does, as plain data.

pub mod annex;
pub mod attempt;
pub mod bulletin;
pub mod change;
pub mod config_map;
pub mod facts;
pub mod failure_notice;
pub mod group;
pub mod history;
pub mod kubeadm_run;
pub mod legacy_node;
pub mod next;
pub mod observation;
pub mod outage;
pub mod reason;
pub mod record;
pub mod remedy;
pub mod request;
pub mod result;
pub mod side;
pub mod size;
pub mod state;
pub mod step;
#[cfg(test)]
mod tests;
pub mod trial;
pub mod unedited;
pub mod unsigned_result;
pub mod wait;
