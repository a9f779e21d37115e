//! How a legacy control plane differs from a default kubeadm node. This reads what is running rather than
//! `kubeadm-config`, since manifests are often edited by hand.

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
