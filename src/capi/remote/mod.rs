//! `status`, `finish` and `abort` with `--cluster`: a move as seen and steered from the management cluster.
//!
//! `request` runs a command on a machine. `etcd_status` reads etcd, directly or through a request. `move_status`
//! joins that with what `open-gate` observes, and `tree`, `next_step` and `markdown` format the result.

pub mod command;
pub mod etcd_status;
mod markdown;
pub mod move_status;
mod next_step;
pub(super) mod request;
pub mod state;
pub mod status;
pub mod target;
pub mod tree;
