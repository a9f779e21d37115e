//! This node: its static pods, its API server's process, its services and its locks.

pub mod api_server;
pub mod boot_errors;
pub mod connections;
mod drain;
pub mod etcd;
pub mod failsafe;
pub mod isolated;
pub mod keepalived;
pub mod kubeconfig;
pub mod lock;
pub mod manifests;
pub mod pause;
pub mod service;
pub mod standbys;
pub mod systemd;

pub const STATE_DIRECTORY: &str = "/var/lib/etcd-handoff";
pub const RUN_DIRECTORY: &str = "/run/etcd-handoff";
