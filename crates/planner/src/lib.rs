//! Every safety decision of etcd-handoff, as functions of plain data.
//!
//! This crate does no I/O and reads no clock, so that the simulation can judge each decision. It has no
//! dependency that could, and `clippy.toml` bars the standard library's own means.

#![cfg_attr(test, allow(clippy::disallowed_methods))]

pub mod add_on;
pub mod capacity;
pub mod decommission;
pub mod etcd;
pub mod gate;
pub mod handoff;
pub mod harm;
pub mod hosts;
pub mod kubelet;
pub mod member;
pub mod recover;
pub mod refusal;
pub mod rule;
pub mod stored_format;
pub mod text;
pub mod version;
pub mod yaml;
