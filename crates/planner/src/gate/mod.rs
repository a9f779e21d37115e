//! The decisions of `open-gate`, and the plain data that they are made from.
//!
//! The gate is a kubeconfig Secret whose server does not exist. While it is there, Cluster API cannot reach the
//! cluster, so it gives the first machine `kubeadm init` and removes no etcd member.

pub mod cluster_api;
mod identity;
mod object;
mod observation;
pub mod plan;
mod pod;
pub mod refusals;
mod step;
pub mod stranded;
pub mod twin;
mod workload;

pub use cluster_api::{Cluster, ControlPlane, Machine};
pub use identity::NODE_ANNOTATION;
pub use object::*;
pub use observation::*;
pub use pod::Pod;
pub use refusals::Reason;
pub use step::*;
pub use workload::*;
