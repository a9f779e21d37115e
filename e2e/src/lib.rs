//! Real clusters for testing and measuring etcd-handoff. `docs/development.md` is the guide.

pub mod bench;
pub mod capi;
pub mod cluster;
pub mod delay;
pub mod demo;
pub mod guest;
pub mod kind;
pub mod kubelet;
pub mod loopback;
pub mod machine;
pub mod network;
pub mod pki;
pub mod process;
pub mod product;
pub mod repair;
pub mod scenario;
pub mod scratch;
pub mod tools;
pub mod versions;
pub mod wait;
pub mod workstation;
pub mod writer;
