//! This node: its static pods, its API server's process, its services and its locks.

pub mod control_plane;
pub mod drain;
pub mod lock;
pub mod service;
pub mod standstill;
pub mod systemd;

pub const STATE_DIRECTORY: &str = "/var/lib/etcd-handoff";
pub const RUN_DIRECTORY: &str = "/run/etcd-handoff";
