//! Cluster API's own controllers, built from its Go module and run as processes.

mod cloud_init;
mod docker;
mod job;
mod management;
mod overloaded;
mod release;

pub use cloud_init::CloudInitProvider;
pub use docker::{keep_behind, start_docker_provider};
pub use job::start_pod;
pub use management::Management;
pub use overloaded::Overloaded;
pub use release::Provider;
