//! A kubeadm node's files: its configuration, static pods and certificates.

pub mod block;
pub mod cluster_config;
pub mod data_directory;
pub mod init_config;
mod pod_fields;
pub mod process;
pub mod render;
pub mod this_node;

pub mod encryption;
pub mod flags;
pub mod standard;
pub mod static_pod;

pub use flags::parse_flags;
pub use pod_fields::PodFields;
pub use static_pod::{Component, StaticPod};

pub use planner::gate::stranded::registration::{CONTROL_PLANE_LABEL, CONTROL_PLANE_LABELS};

pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
pub const PKI: &str = "/etc/kubernetes/pki";
pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const ETCD_DATA: &str = "/var/lib/etcd";
pub const ETCD_PREFIX: &str = "/registry";
