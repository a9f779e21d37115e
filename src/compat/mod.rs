//! The released library's paths, for items that have moved or have no use left. Nothing else imports this.

pub mod handoff;
mod init_config;
pub mod plan;
mod retire_plan;
pub mod root;
