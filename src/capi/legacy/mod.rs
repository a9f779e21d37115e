//! What a legacy control plane has that a default kubeadm node lacks. What runs counts, not `kubeadm-config`,
//! since manifests are often edited by hand.

pub mod address;
mod baseline;
mod control_plane;
pub mod etcd;
pub mod etcd_flags;
pub mod flags;
pub mod kubelet;
pub mod retired;
mod running;
pub mod volumes;

pub use baseline::Baseline;
pub use control_plane::ControlPlane;
