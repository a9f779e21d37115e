//! `prefix migrate`: moves the keys under one prefix to another. `docs/repair.md` is the manual.
//!
//! A target that already holds its value counts as done, so a rerun does what is left.

mod api_server;
mod backup;
mod checks;
mod chunk;
mod copy;
mod delete;
mod options;
mod orphans;
mod prefixes;
mod reason;
mod receipt;
mod survey;
mod verify;

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
pub use options::{Mode, Options};
use orphans::Orphans;
pub use prefixes::Prefixes;
use prefixes::show;
pub use reason::PrefixReason;
use serde_json::json;
use survey::Survey;

use crate::etcd::{AnyMember, snapshot};
use crate::progress::Progress;
use crate::report::{Outcome, Report};
use crate::{crash_point, text};

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let (prefixes, mode) = (&options.prefixes, options.mode);
    let new = &prefixes.new;
    let etcd = AnyMember::connect(&options.endpoints, options.credentials.clone()).await?;
    // Before the snapshot begins, so that it holds all that the survey sees.
    let revision = etcd.current_revision().await?;
    let progress = Progress::hidden_bytes(snapshot::SAVING.into());
    let early = backup::begin(&etcd, &options, &progress);
    let (prepared, early) = backup::beside(prepare(&etcd, revision, &options, report), early).await;
    let Work { survey, orphans, to_copy, to_delete, backup_file } = match prepared? {
        ControlFlow::Continue(work) => work,
        ControlFlow::Break(outcome) => return Ok(outcome),
    };
    let found = found(&survey, prefixes);

    progress.reveal();
    let saving = async { backup::keep(&etcd, early.await, backup_file).await };
    let snapshot = report.timed("snapshot", saving).await?;
    drop(progress);
    tracing::info!("saved the snapshot {snapshot}");
    report.set("snapshot", &snapshot);
    crash_point::after("snapshot");

    if mode == Mode::DeleteOnly {
        report.timed("verify", verify::source_is_unchanged(&etcd, &survey)).await?;
    } else {
        let mut accounted_for = Some(survey.revision);
        let orphans = orphans.to_delete(&options);
        if to_copy + orphans.len() > 0 {
            // An earlier copy is no longer whole, and this one may be cut short.
            receipt::remove(&etcd, prefixes).await?;
        }
        if !orphans.is_empty() {
            report.timed("delete-targets", orphans::delete(&etcd, orphans, survey.revision)).await?;
            report.say(format_args!(
                "Deleted {} under {new} that had no source.",
                text::count(orphans.len(), "key")
            ));
        }
        if to_copy > 0 {
            accounted_for = report.timed("copy", copy::run(&etcd, prefixes, &survey, options.force)).await?;
        }
        report.timed("verify", verify::copy_is_whole(&etcd, &options, &survey, accounted_for)).await?;
        receipt::write(&etcd, prefixes, survey.revision, report).await?;
        report.say(format_args!("Copied {to_copy} of {found} to {new}, and verified all of them."));
    }
    crash_point::after("verify");

    if to_delete > 0 {
        receipt::begin_deletion(&etcd, prefixes).await?;
        report.timed("delete", delete::run(&etcd, prefixes, &survey)).await?;
        receipt::end_deletion(&etcd, prefixes).await?;
        report.say(format_args!("Deleted {found}."));
    } else {
        report.say(format_args!("Once {new} is live, delete the old keys with --delete-only."));
    }
    Ok(Outcome::Done)
}

/// What is left to do once the checks have passed.
struct Work<'a> {
    survey: Survey,
    orphans: Orphans,
    to_copy: usize,
    to_delete: usize,
    backup_file: &'a Path,
}

/// Ends the run if it is a dry run, or if there is nothing to copy or delete.
async fn prepare<'a>(
    etcd: &AnyMember,
    revision: i64,
    options: &'a Options,
    report: &Report,
) -> Result<ControlFlow<Outcome, Work<'a>>> {
    let is_dry_run = options.backup_file.is_none();
    let (prefixes, mode) = (&options.prefixes, options.mode);
    let Prefixes { old, new } = prefixes;
    let survey = report.timed("survey", Survey::take(etcd, revision, prefixes, mode)).await?;
    let to_copy = if mode == Mode::DeleteOnly { 0 } else { survey.keys_to_write() };
    let to_delete = if mode == Mode::Copy { 0 } else { survey.keys };
    report.set("revision", survey.revision);
    report.set("keys", json!({"found": survey.keys, "alreadyCopied": survey.already_copied, "toCopy": to_copy, "toDelete": to_delete}));
    report.set("conflicts", &survey.conflicts);
    report.set("siblings", &survey.siblings);
    report.set("targetsWithoutSource", json!([]));
    if survey.keys == 0 {
        if !is_dry_run {
            receipt::end_deletion(etcd, prefixes).await?;
        }
        report.say(format_args!("There is no key under {old}."));
        return Ok(ControlFlow::Break(Outcome::NothingToDo));
    }

    let orphans = Orphans::find(etcd, options, &survey).await?;
    report.set("targetsWithoutSource", Vec::from_iter(orphans.keys.iter().map(|key| show(key))));
    report.timed("checks", checks::run(etcd, options, &survey, &orphans, report)).await?;
    let targets_to_delete = orphans.to_delete(options).len();
    let found = found(&survey, prefixes);
    if to_copy + to_delete + targets_to_delete == 0 {
        // The run that made the copy may have been killed before it recorded it.
        if !is_dry_run && receipt::copied_up_to(etcd, prefixes).await? < Some(survey.last_write) {
            receipt::write(etcd, prefixes, survey.revision, report).await?;
        }
        report.say(format_args!("{new} already holds a copy of the {found}."));
        return Ok(ControlFlow::Break(Outcome::NothingToDo));
    }
    let Some(backup_file) = &options.backup_file else {
        report.say(format_args!("Of {found}, it would copy {to_copy} to {new} and delete {to_delete}."));
        if targets_to_delete > 0 {
            let targets = text::count(targets_to_delete, "key");
            report.say(format_args!("It would also delete {targets} with no source under {new}."));
        }
        return Ok(ControlFlow::Break(Outcome::Done));
    };
    Ok(ControlFlow::Continue(Work { survey, orphans, to_copy, to_delete, backup_file }))
}

fn found(survey: &Survey, prefixes: &Prefixes) -> String {
    format!("{} under {}", text::count(survey.keys, "key"), prefixes.old)
}
