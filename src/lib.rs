//! Moves a running kubeadm cluster into Cluster API by etcd membership, and repairs it around the move.

pub mod crash_point;
pub mod etcd;
pub mod files;
pub mod logging;
pub mod pki;
pub mod progress;
pub mod refusal;
pub mod report;
pub mod text;
pub mod version;
