//! How a legacy control plane differs from a default kubeadm node. This reads what is running rather than
//! `kubeadm-config`, since manifests are often edited by hand.

pub mod address;
mod baseline;
mod carried;
mod carried_files;
mod control_plane;
pub mod etcd;
pub mod etcd_flags;
pub mod flags;
pub mod kubelet;
pub mod patch;
pub mod placement;
pub mod retired;
mod running;

pub use baseline::Baseline;
pub use carried::Carried;
pub use control_plane::{ControlPlane, SharedFile};
