//! Real clusters for testing and measuring etcd-handoff. `docs/testing.md` is the guide.

pub mod loopback;
pub mod pki;
pub mod process;
pub mod product;
pub mod scratch;
pub mod tools;
pub mod wait;
