//! The ConfigMap `kube-system/etcd-handoff-failure`: why the last machine failed, where no record says so.
//!
//! The next machine to pass `kubeadm init` deletes it, and so does `open-gate --give-up`.

use super::config_map::{Kind, Slot};
use super::group::FORMAT;

/// It holds a [`super::group::FailedMachine`].
pub const SLOT: Slot = Slot { name: "etcd-handoff-failure", kind: Kind::Failure, newest_format: FORMAT };
