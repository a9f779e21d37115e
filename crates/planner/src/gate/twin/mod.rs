//! Twins: the further Machines of a handoff to several. KubeadmControlPlane cannot scale behind the gate,
//! so `open-gate` makes each from a Machine that is verified, with the same init config and bootstrap data.

pub(super) mod objects;
pub mod placement;
pub mod rules;

/// Labels on each of a twin's objects: the attempt and the place that the twin was created for.
pub const ATTEMPT_LABEL: &str = "etcd-handoff/attempt";
pub const PLACE_LABEL: &str = "etcd-handoff/place";
