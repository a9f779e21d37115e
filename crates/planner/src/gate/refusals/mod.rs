//! The names and the messages of the refusals of `open-gate`.
//!
//! After a handoff the Machines hold the only live copy of the data, and from the management cluster a complete
//! handoff can look like one that never began. So no fix says to delete a Machine or the Cluster.

mod deletion;
mod opening;
mod twins;

pub(super) use deletion::*;
pub use opening::*;
pub(super) use twins::*;

use super::Machine;
use crate::refusal::Refusal;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    ClusterDeleting,
    ClusterMissing,
    EndpointUnreachable,
    ForeignSecret,
    GateMissing,
    GateOpen,
    GateReturned,
    HandoffComplete,
    HandoffIncomplete,
    KeyMissing,
    LiteralIdentity,
    MachineDeleting,
    MachineFailed,
    MachineMissing,
    MachineOutdated,
    MachineSilent,
    MembershipUnknown,
    NoNewWorker,
    NotFullSize,
    OtherMachine,
    PolicyMissing,
    SeveralMachines,
    StillAMember,
    StrandedPod,
    TooFewReplicas,
    WorkersUnknown,
}

impl crate::refusal::Reason for Reason {}

impl Reason {
    pub fn refuse(self, observed: impl Into<String>, fix: impl Into<String>) -> Refusal {
        Refusal::new(self, observed, fix)
    }
}

fn names<'a>(machines: impl IntoIterator<Item = &'a Machine>) -> String {
    crate::text::list(machines.into_iter().map(Machine::name))
}
