//! `check`'s released flags. The command itself is in `crate::check`, since it also judges templates.

use std::path::PathBuf;

use anyhow::Result;

use super::choices::AlsoWaived;
use super::{Reach, Waivers};
use crate::check::Request;
use crate::report::{Outcome, Report};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Also judge this kubeadm config, planned for the first Cluster API machine
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub waivers: Waivers,
    #[command(flatten)]
    pub reach: Reach,
}

impl Options {
    pub(crate) fn into_request(self, also_waived: &AlsoWaived) -> Request {
        Request {
            config: self.config,
            waived: also_waived.names_with(&self.waivers),
            reach: self.reach,
            ..Request::default()
        }
    }
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    crate::check::run(options.into_request(&AlsoWaived::default()), report).await
}
