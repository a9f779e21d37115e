//! Real clusters for testing and measuring etcd-handoff.
