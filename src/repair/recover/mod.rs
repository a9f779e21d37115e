//! `recover`: founds a cluster of one member where etcd has lost its quorum, and brings the other hosts back.

mod control_plane;
mod data;
mod execute;
pub mod fence;
mod found;
mod journal;
mod options;
mod programs;
mod rebuild;
mod rejoin;
mod stop;
pub mod survey;

use anyhow::Result;
pub use options::Options;

use crate::node::etcd::LocalMember;
use crate::node::lock::Lock;
use crate::output::report::{Outcome, Report};

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let _lock = Lock::for_a_run_unless(options.dry_run).await?;
    let member = LocalMember::find(options.unit.as_deref()).await?;
    if options.rejoin {
        return rejoin::run(member, options, report).await;
    }
    let fix = "run this as root on a member's host; --unit names another systemd unit";
    let member = member.ok_or(LocalMember::not_here(fix))?;
    match (options.stop, options.undo) {
        (true, _) => stop::stop(&member, options, report).await,
        (_, true) => stop::undo(&member, options, report).await,
        _ => found::run(&member, options, report).await,
    }
}
