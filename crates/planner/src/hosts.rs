//! The refusals of the commands that reach hosts over `ssh`, and what `migrate --to` does with a host.

use crate::handoff::model::Intent;
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum HostReason {
    HostInUse,
    HostNeeded,
    HostNotPrepared,
    HostUnreachable,
    NoRoot,
    NotConfirmed,
    NotDecommissioned,
    UnusableBinary,
    WrongHost,
}

impl crate::refusal::Reason for HostReason {}

impl HostReason {
    pub fn refuse(self, observed: impl Into<String>, fix: impl Into<String>) -> Refusal {
        Refusal::new(self, observed, fix)
    }
}

/// A host that `migrate --to` names.
#[derive(Debug, Clone, Default)]
pub struct NewHost {
    pub name: String,
    /// From its `state.json`.
    pub intent: Option<Intent>,
    /// It has a kubelet's kubeconfig, an API server or an etcd.
    pub is_a_node: bool,
    /// Its API server's manifest is in service.
    pub serves: bool,
    /// It still has the keys that `migrate` gave it, so nobody has reset it for another use.
    pub was_set_up_by_migrate: bool,
    pub has_run_init: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Boot {
    Begin,
    /// Leave etcd, undo `kubeadm init`, and begin.
    StartOver,
    /// Only `postkubeadm` is left.
    GoOn,
    Done,
}

impl NewHost {
    pub fn boot(&self) -> Result<Boot, Refusal> {
        use Intent::*;
        let is_ours = self.was_set_up_by_migrate;
        match self.intent {
            None | Some(Aborted | Join) if !self.is_a_node => Ok(Boot::Begin),
            Some(Completed) if is_ours && self.serves => Ok(Boot::Done),
            Some(Hold | Finish) if is_ours => Ok(Boot::GoOn),
            Some(Join) if is_ours && self.has_run_init => Ok(Boot::GoOn),
            Some(Join | Abort) if is_ours => Ok(Boot::StartOver),
            Some(Aborted) if is_ours && !self.serves => Ok(Boot::StartOver),
            _ => Err(HostReason::HostInUse.refuse(
                format!("{} is a node of a cluster, or has been", self.name),
                "name another host; or, if nothing needs it, run `kubeadm reset` there and delete /var/lib/etcd-handoff",
            )),
        }
    }
}

#[test]
fn only_what_migrate_has_set_up_is_ever_reset() {
    use Intent::*;
    for intent in [None, Some(Join), Some(Hold), Some(Finish), Some(Abort), Some(Aborted), Some(Completed)] {
        let node = NewHost { intent, is_a_node: true, ..NewHost::default() };
        assert!(node.boot().is_err(), "{intent:?}");
        // It has joined by other means since its abort, or holds the cluster's data.
        let serving = NewHost { serves: true, was_set_up_by_migrate: true, has_run_init: true, ..node };
        assert_eq!(serving.boot() == Ok(Boot::StartOver), intent == Some(Abort), "{intent:?}");
    }
    assert_eq!(NewHost::default().boot(), Ok(Boot::Begin));
}
