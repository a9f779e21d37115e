//! What a handoff stores, observes and does, as plain data.

pub mod change;
pub mod flags;
pub mod group;
pub mod history;
pub mod keys;
pub mod kubeadm_run;
pub mod legacy_node;
pub mod observation;
pub mod outage;
pub mod policy;
pub mod probe;
pub mod progress;
pub mod reason;
pub mod record;
pub mod remedy;
pub mod request;
pub mod result;
pub mod run;
pub mod side;
pub mod size;
pub mod state;
pub mod step;
pub mod trial;
pub mod wait;
