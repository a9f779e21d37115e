//! `open-gate`: lets KubeadmControlPlane into the cluster once the handoff is complete. In a handoff to
//! several machines it first creates all but one of them, as twins.
//!
//! `plan` decides, over the plain data of `sight` and `step`. `observe` and `execute` do the I/O.
//! Everything is observed afresh in each round, so a rerun picks up anywhere. Beside a run that waits,
//! `attendant` serves the Cluster's annotation, and `chronicle` writes Events.

pub(super) mod adopted;
mod attendant;
pub mod chronicle;
pub(crate) mod drain;
mod execute;
mod give_up;
pub(super) mod job_rights;
pub(super) mod legacy_etcd;
pub(super) mod machine;
pub(super) mod management;
pub(super) mod observe;
mod options;
pub(super) mod patience;
pub(super) mod placeholder;
pub(super) mod plan;
pub(crate) mod refusals;
mod release;
mod rounds;
pub(super) mod sight;
pub(super) mod step;
pub(super) mod twin;
mod twin_refusals;
mod unsigned_result;
mod wish;

pub use options::{Options, Retry};
pub use plan::Draining;
pub use rounds::run;
