//! The loops: observe, plan, execute. They decide nothing.

mod background;
mod deadlines;
mod dry_run;
mod execute;
mod execute_machine;
mod execute_record;
mod host;
pub mod legacy_node;
mod log;
mod observe;
mod probe;
mod request_runner;
mod request_watcher;
mod run;
mod signs;

pub use background::BackgroundTasks;
pub use dry_run::dry_run;
pub use host::cluster_of;
pub use request_watcher::{RequestWatcher, WatcherConfig};
pub use run::{Run, Turn};
