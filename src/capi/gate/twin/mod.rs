//! Twins: the further Machines of a handoff to several. KubeadmControlPlane cannot scale behind the gate,
//! so `open-gate` makes each from a Machine that is verified, with the same init config and bootstrap data.

pub mod blueprint;
pub mod placement;
pub mod workshop;
