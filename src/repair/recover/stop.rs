//! `recover --stop` and `recover --undo`, for a host whose member is not the one that is kept.

use std::time::Duration;

use anyhow::Result;
use clients::progress::Wait;
use planner::recover::advice::REJOIN;
use planner::recover::checks;

use super::control_plane::ControlPlane;
use super::{Options, journal, survey};
use crate::node::etcd::{KUBELET_REACTION, LocalMember};
use crate::output::report::{Outcome, Report};

pub async fn stop(member: &LocalMember, options: &Options, report: &Report) -> Result<Outcome> {
    let survey = survey::from_here(member, &options.credentials, report).await?;
    survey::show(&survey, report);
    report.refuse_unless_waived(checks::before_stopping(&survey), &options.skip_check)?;
    let name = &member.identity.name;
    if options.dry_run {
        report.say(format_args!(
            "Nothing was changed. A real run would stop etcd and any API server on {name}."
        ));
        return Ok(Outcome::Done);
    }
    stop_now(member, options.timeout).await?;
    report.say(format_args!(
        "Stopped {name}. Once another host is recovered, run {REJOIN} here.\n\
         Until then, `etcd-handoff recover --undo` starts it again."
    ));
    Ok(Outcome::Done)
}

pub async fn stop_now(member: &LocalMember, timeout: Duration) -> Result<()> {
    if member.in_service()? {
        ControlPlane::find()?.stop()?;
        member.stop().await?;
        tokio::time::sleep(KUBELET_REACTION).await;
    }
    let mut wait = Wait::up_to(timeout);
    while member.is_running() {
        wait.pause("etcd to stop").await?;
    }
    Ok(())
}

pub async fn undo(member: &LocalMember, options: &Options, report: &Report) -> Result<Outcome> {
    let name = &member.identity.name;
    if member.in_service()? {
        tracing::info!("nothing to do: {name} is in service");
        // A run may have been killed between the API server and etcd.
        if !options.dry_run && journal::load()?.is_none() {
            ControlPlane::find()?.put_back()?;
        }
        return Ok(Outcome::NothingToDo);
    }
    let survey = survey::from_here(member, &options.credentials, report).await?;
    report.refuse_unless_waived(
        checks::before_undoing(&survey, journal::load()?.as_ref()),
        &options.skip_check,
    )?;
    if options.dry_run {
        report.say(format_args!("Nothing was changed. A real run would start {name} on its old data."));
        return Ok(Outcome::Done);
    }
    journal::delete(member)?;
    ControlPlane::find()?.put_back()?;
    member.start().await?;
    report.say(format_args!("{name} starts again on its old data."));
    Ok(Outcome::Done)
}
