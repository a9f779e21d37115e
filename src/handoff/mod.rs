//! The handoff: moves etcd from a legacy cluster onto the first Cluster API machine.
//!
//! [`plan`] decides, from an [`observation`]; `run` observes and executes; [`commands`] set the goal.

mod after_init;
mod api;
mod checks;
pub mod commands;
pub mod config_edit;
mod control_plane;
mod drain;
mod endpoint;
mod kept_record;
mod kubeadm_files;
mod legacy;
pub mod lock;
mod objects;
pub mod observation;
pub mod plan;
mod presence;
pub mod reason;
pub mod record;
mod restore;
pub mod result;
pub mod retire;
mod run;
mod service;
mod standstill;
pub mod state;
pub mod store;
mod topology;

pub const STATE_DIRECTORY: &str = "/var/lib/etcd-handoff";
pub const RUN_DIRECTORY: &str = "/run/etcd-handoff";

const SINGLE_VOTER_WARNING: &str = "the legacy etcd has one voter, so once the new member is promoted, \
    both machines are needed for quorum; if either is lost before the handoff ends, follow the manual's recovery page";
