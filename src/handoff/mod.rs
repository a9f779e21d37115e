//! The handoff: moves etcd from a legacy cluster onto the first Cluster API machine.

pub mod result;
