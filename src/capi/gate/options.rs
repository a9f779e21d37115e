//! What `open-gate` is asked to do.

use std::time::Duration;

use super::plan::Draining;
use crate::capi::ClusterName;
use crate::kube::KubeconfigFlags;

#[derive(Debug, Clone)]
pub struct Options {
    pub name: ClusterName,
    pub namespace: Option<String>,
    pub kubeconfig: KubeconfigFlags,
    pub wait: bool,
    pub timeout: Duration,
    pub retry: Option<Retry>,
    /// It reaches etcd as a retry does.
    pub give_up: Option<Retry>,
    pub drain: Draining,
    /// The operator vouches for an unsigned result that nothing can confirm or refute.
    pub trusts_unsigned_result: bool,
    pub dry_run: bool,
    /// The Job from `generate job` whose pod this is.
    pub job: Option<String>,
}

#[derive(Debug, Clone)]
pub struct Retry {
    /// If empty, those in the prekubeadm hook.
    pub etcd_endpoints: Vec<String>,
    /// The operator vouches for an etcd that cannot be reached from here.
    pub without_etcd: bool,
}
