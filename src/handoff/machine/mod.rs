//! A handoff's files on this machine.

pub mod config_edit;
pub mod dependents;
pub mod kept_record;
pub mod kubeadm_files;
pub mod legacy_node;
pub mod state_file;
