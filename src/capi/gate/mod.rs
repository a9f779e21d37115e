//! `open-gate`: lets KubeadmControlPlane into the cluster once the handoff is complete. In a handoff to
//! several machines it first creates all but one of them, as twins.
//!
//! `planner::gate` decides, `observe` reads, `execute` writes, and `run` repeats the three. Each pass starts from a
//! new observation, so a rerun resumes anywhere. With `--wait`, `annotation` and `phases` run concurrently.

mod annotation;
pub mod beside;
mod changes;
pub mod drain;
pub mod etcd;
pub mod events;
mod execute;
mod give_up;
pub mod health_checks;
pub mod idle;
mod infrastructure;
pub mod job_rights;
pub mod management;
pub mod observe;
pub mod options;
mod phases;
mod release;
pub mod retrying;
mod run;
pub mod twin;
pub mod workload;
pub mod workload_objects;

pub use run::{retry, run, wait};
