//! What a handoff reads from and writes to etcd and the Kubernetes API.

pub mod admission;
pub mod after_init;
pub mod api;
pub mod endpoint;
pub mod legacy;
pub mod objects;
pub mod presence;
pub mod restore;
pub mod store;
pub mod topology;
pub mod turn;
