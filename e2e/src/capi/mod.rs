//! Cluster API's own controllers, built from its Go module and run as processes.

pub mod cloud_init;
mod docker;
mod ignition;
mod job;
mod management;
mod overloaded;
mod provider;
mod release;

pub use docker::{keep_behind, start_docker_provider};
pub use job::start_pod;
pub use management::Management;
pub use overloaded::Overloaded;
pub use provider::LabProvider;
pub use release::{Provider, Release};
