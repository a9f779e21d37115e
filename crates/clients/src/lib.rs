//! The clients of etcd and Kubernetes, and the files and processes of a kubeadm node. The lab uses them too.

pub mod clock;
pub mod crash_point;
pub mod etcd;
pub mod files;
pub mod https;
pub mod kube;
pub mod kubeadm;
pub mod network;
pub mod pki;
pub mod process;
pub mod progress;
pub mod random;
pub mod transient;
pub mod yaml;
