//! What a handoff reads from and writes to etcd and the Kubernetes API.

pub mod access_rules;
pub mod admission;
pub mod after_init;
pub mod api;
pub mod api_health;
pub mod config_map;
pub mod endpoint;
pub mod join_token;
pub mod kubeadm_objects;
pub mod kubelets;
pub mod leased_key;
pub mod legacy;
pub mod metrics;
pub mod objects;
pub mod observe;
pub mod pause_all;
pub mod published;
pub mod restore;
pub mod retire_lock;
pub mod signed;
pub mod store;
pub mod topology;
pub mod trial;
pub mod unsigned_result;
pub mod workloads;
