//! Moves a running kubeadm cluster into Cluster API by etcd membership, and repairs it around the move.
//!
//! The interface to build on is the command line, its JSON output and the stored formats, which
//! `docs/reference.md` describes. The items that this library exports keep compiling, but are frozen:
//! whatever is new stays private to the crate.

pub mod capi;
mod check;
pub mod cli;
mod clock;
mod compat;
pub mod crash_point;
pub mod etcd;
pub mod files;
pub mod handoff;
pub mod kube;
pub mod kubeadm;
pub mod logging;
mod markdown;
pub mod network;
mod node;
mod output_flags;
pub mod pki;
mod process;
pub mod progress;
mod random;
pub mod refusal;
mod repair;
pub mod report;
mod rule;
pub mod stored_format;
pub mod text;
mod transient;
pub mod version;
mod virtual_ip;
pub mod yaml;

pub use compat::root::*;
