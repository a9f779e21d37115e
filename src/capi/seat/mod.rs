//! `status`, `finish` and `abort` with `--cluster`: a move as seen and steered from the management cluster.
//!
//! `errand` asks a machine to run a command. `survey` looks at etcd, directly or through an errand. `picture` puts
//! that together with what `open-gate` sees, and `tree`, `next_step` and `markdown` word it.

pub(super) mod errand;
mod markdown;
mod next_step;
pub mod order;
mod picture;
pub(super) mod standing;
pub mod status;
pub(super) mod survey;
pub mod target;
mod tree;
