//! Cluster API's own controllers, built from its Go module and run as processes.

pub mod cloud_init;
mod docker;
mod ignition;
mod job;
mod kind;
mod machines;
mod management;
mod overloaded;
mod provider;
mod release;

pub use docker::{keep_behind, start_docker_provider};
pub use job::start_pod;
pub use management::Management;
pub use overloaded::Overloaded;
pub use provider::{Habit, LabProvider};
pub use release::{Provider, Release, clusterctl};

/// The name of the Cluster that the scenarios move.
pub const CLUSTER: &str = "prod";

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum ApiVersion {
    V1beta1,
    V1beta2,
}
