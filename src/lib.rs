//! Moves a running kubeadm cluster into Cluster API by etcd membership, and repairs it around the move.
//!
//! Build on the command line, its JSON output and the stored formats, which `docs/reference.md` describes.

mod capi;
mod check;
pub mod cli;
mod comparison;
mod decommission;
mod endpoint;
mod handoff;
mod host;
mod migrate;
mod node;
mod output;
mod repair;
mod ssh;
mod virtual_ip;
