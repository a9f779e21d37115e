//! What a handoff stores, observes and does, as plain data.

pub mod annex;
pub mod attempt;
pub mod change;
pub mod facts;
pub mod group;
pub mod history;
pub mod kubeadm_run;
pub mod legacy_node;
pub mod next;
pub mod observation;
pub mod outage;
pub mod progress;
pub mod reason;
pub mod record;
pub mod remedy;
pub mod request;
pub mod result;
pub mod side;
pub mod size;
pub mod state;
pub mod step;
pub mod trial;
pub mod wait;
