//! `migrate`: from the workstation, takes a legacy cluster to the hold.
//!
//! `legacy` and `preparation` make the legacy side ready, and `plan` runs on one of its control planes. `cluster_api`
//! or `own_hosts` then brings up the new side, and `hold` follows it. Nothing is stored on the workstation but the
//! template, so a rerun goes by what it finds.

mod apply;
pub mod boot;
mod cluster_api;
mod hold;
mod init_fields;
mod legacy;
pub mod new_hosts;
mod options;
mod own_hosts;
pub mod plan;
pub mod preparation;
pub mod secrets;
pub mod steer;

use anyhow::Result;
pub use options::Options;

use crate::output::report::{Outcome, Report};

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    match &options.from {
        Some(from) => cluster_api::run(options, from, report).await,
        None => own_hosts::run(options, report).await,
    }
}
