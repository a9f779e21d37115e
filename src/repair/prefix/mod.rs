//! `prefix migrate`: moves the keys under one prefix to another. `docs/prefix-migrate.md` is the manual.
//!
//! It keeps no state of its own. A target that already holds its value counts as done, so a rerun
//! does what is left.

mod api_server;
mod checks;
mod chunk;
mod copy;
mod delete;
mod prefixes;
mod survey;
mod verify;

use std::path::PathBuf;

use anyhow::Result;
pub use checks::PrefixReason;
pub use prefixes::Prefixes;
use serde_json::json;
use survey::Survey;

use crate::etcd::{AnyMember, Credentials, Endpoint, snapshot};
use crate::report::{Outcome, Report};
use crate::{crash_point, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Copy,
    /// Copy, then delete the old keys.
    Move,
    DeleteOnly,
}

pub struct Options {
    pub endpoints: Vec<Endpoint>,
    pub credentials: Credentials,
    pub prefixes: Prefixes,
    pub mode: Mode,
    pub force: bool,
    /// `None` for a dry run.
    pub backup_file: Option<PathBuf>,
    pub skip_checks: Vec<PrefixReason>,
}

pub async fn run(options: Options, report: &Report) -> Result<Outcome> {
    let (prefixes, mode) = (&options.prefixes, options.mode);
    let Prefixes { old, new } = prefixes;
    let etcd = AnyMember::connect(&options.endpoints, options.credentials.clone()).await?;
    if prefixes.new_lies_under_old() && prefixes.targets().count(&etcd).await? > 0 {
        report.warn(format!(
            "the prefix {old} also matches {new}; the keys there are neither copied nor deleted"
        ));
    }
    let survey = report.timed("survey", Survey::take(&etcd, prefixes, mode)).await?;
    let to_copy = if mode == Mode::DeleteOnly { 0 } else { survey.keys_to_write() };
    let to_delete = if mode == Mode::Copy { 0 } else { survey.keys };
    report.set("revision", survey.revision);
    report.set("keys", json!({"found": survey.keys, "alreadyCopied": survey.already_copied, "toCopy": to_copy, "toDelete": to_delete}));
    report.set("conflicts", &survey.conflicts);
    report.set("siblings", &survey.siblings);
    if survey.keys == 0 {
        report.say(format_args!("There is no key under {old}."));
        return Ok(Outcome::NothingToDo);
    }

    report.timed("checks", checks::run(&etcd, &options, &survey, report)).await?;
    let found = format!("{} under {old}", text::count(survey.keys, "key"));
    if to_copy + to_delete == 0 {
        report.say(format_args!("{new} already holds a copy of the {found}."));
        return Ok(Outcome::NothingToDo);
    }
    let Some(backup_file) = &options.backup_file else {
        report.say(format_args!("Of {found}, it would copy {to_copy} to {new} and delete {to_delete}."));
        return Ok(Outcome::Done);
    };

    let snapshot = report.timed("snapshot", snapshot::save(etcd.current(), backup_file)).await?;
    tracing::info!("saved the snapshot {snapshot}");
    report.set("snapshot", &snapshot);
    crash_point::after("snapshot");

    if mode == Mode::DeleteOnly {
        report.timed("verify", verify::source_is_unchanged(&etcd, &survey)).await?;
    } else {
        if to_copy > 0 {
            report.timed("copy", copy::run(&etcd, prefixes, &survey, options.force)).await?;
        }
        report.timed("verify", verify::copy_is_whole(&etcd, prefixes, &survey)).await?;
        report.say(format_args!("Copied {to_copy} of {found} to {new}, and verified all of them."));
    }
    crash_point::after("verify");

    if to_delete > 0 {
        report.timed("delete", delete::run(&etcd, prefixes, &survey)).await?;
        report.say(format_args!("Deleted {found}."));
    } else {
        report.say(format_args!("Once {new} is live, delete the old keys with --delete-only."));
    }
    Ok(Outcome::Done)
}
