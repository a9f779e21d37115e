//! Moves a running kubeadm cluster into Cluster API by etcd membership, and repairs it around the move.

pub mod capi;
pub mod cli;
pub mod crash_point;
pub mod etcd;
pub mod files;
pub mod handoff;
pub mod kube;
pub mod kubeadm;
pub mod logging;
pub mod member_replace;
pub mod network;
pub mod pki;
pub mod prefix_migrate;
mod process;
pub mod progress;
pub mod refusal;
pub mod report;
pub mod storage_migrate;
pub mod stored_format;
pub mod systemd;
pub mod text;
pub mod version;
pub mod yaml;
