//! `prefix migrate`: moves the keys under one prefix to another.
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
mod receipt;
mod survey;
mod verify;

use std::ops::ControlFlow::{self, Break, Continue};
use std::path::Path;

use anyhow::Result;
pub use checks::PrefixReason;
use clients::crash_point;
use clients::etcd::{AnyMember, Credentials, snapshot};
use clients::progress::Progress;
use options::Mode;
pub use options::Options;
use orphans::Orphans;
use planner::text;
use prefixes::{Prefixes, show};
use serde_json::json;
use survey::Survey;

use super::access::Etcd;
use crate::output::report::{Outcome, Report};

/// What every step of a run needs.
struct Migration<'a> {
    etcd: AnyMember,
    credentials: Credentials,
    prefixes: Prefixes,
    mode: Mode,
    options: &'a Options,
    report: &'a Report,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let mode = options.mode()?;
    let prefixes = Prefixes::new(&options.old_registry_prefix, &options.new_registry_prefix)?;
    let Etcd { endpoints, credentials } = options.etcd().await?;
    let etcd = AnyMember::connect(&endpoints, credentials.clone()).await?;
    Migration { etcd, credentials, prefixes, mode, options, report }.run().await
}

impl Migration<'_> {
    async fn run(&self) -> Result<Outcome> {
        let Self { etcd, report, .. } = self;
        // Before the snapshot begins, so that it holds all that the survey sees.
        let revision = etcd.current_revision().await?;
        let progress = Progress::hidden_bytes(snapshot::SAVING.into());
        let (prepared, early) = backup::beside(self.prepare(revision), self.early_snapshot(&progress)).await;
        let (survey, orphans, backup_file) = match prepared? {
            Continue(work) => work,
            Break(outcome) => return Ok(outcome),
        };
        progress.reveal();
        super::save_snapshot(async { backup::keep(etcd, early.await, backup_file).await }, report).await?;
        drop(progress);

        match self.mode {
            Mode::DeleteOnly => report.timed("verify", self.verify_source(&survey)).await?,
            Mode::Copy | Mode::Move => self.copy_and_verify(&survey, &orphans).await?,
        }
        crash_point::after("verify");

        if self.mode == Mode::Copy {
            report.say(format_args!(
                "Once {} is live, delete the old keys with --delete-only.",
                self.prefixes.new
            ));
        } else {
            self.record_deletion().await?;
            report.timed("delete", delete::run(etcd, &self.prefixes, &survey)).await?;
            self.remove_records().await?;
            report.say(format_args!("Deleted {}.", self.sources(&survey)));
        }
        Ok(Outcome::Done)
    }

    /// Surveys and checks. Ends a dry run, and a run with nothing to copy or delete.
    async fn prepare(&self, revision: i64) -> Result<ControlFlow<Outcome, (Survey, Orphans, &Path)>> {
        let Self { etcd, prefixes, mode, options, report, .. } = self;
        let Prefixes { old, new } = prefixes;
        let survey = report.timed("survey", Survey::take(etcd, revision, prefixes, *mode)).await?;
        let to_copy = if *mode == Mode::DeleteOnly { 0 } else { survey.keys_to_write() };
        let to_delete = if *mode == Mode::Copy { 0 } else { survey.keys };
        report.set("revision", survey.revision);
        report.set("keys", json!({"found": survey.keys, "alreadyCopied": survey.already_copied, "toCopy": to_copy, "toDelete": to_delete}));
        report.set("conflicts", &survey.conflicts);
        report.set("siblings", &survey.siblings);
        report.set("targetsWithoutSource", json!([]));
        if survey.keys == 0 {
            if !options.dry_run {
                self.remove_records().await?;
            }
            report.say(format_args!("There is no key under {old}."));
            return Ok(Break(Outcome::NothingToDo));
        }

        let orphans = self.find_orphans(&survey).await?;
        report.set("targetsWithoutSource", Vec::from_iter(orphans.keys.iter().map(|key| show(key))));
        report.timed("checks", self.check(&survey, &orphans)).await?;
        let (sources, targets_to_delete) = (self.sources(&survey), self.orphans_to_delete(&orphans).len());
        if to_copy + to_delete + targets_to_delete == 0 {
            // The run that made the copy may have been killed before it recorded it.
            if !options.dry_run
                && self.recorded_copy().await?.is_none_or(|copy| copy.up_to < survey.last_write)
            {
                self.record_copy(survey.revision).await?;
            }
            report.say(format_args!("{new} already holds a copy of the {sources}."));
            return Ok(Break(Outcome::NothingToDo));
        }
        if let Some(backup_file) = options.backup_file() {
            return Ok(Continue((survey, orphans, backup_file)));
        }
        report.say(format_args!("Of {sources}, it would copy {to_copy} to {new} and delete {to_delete}."));
        if targets_to_delete > 0 {
            let targets = text::count(targets_to_delete, "key");
            report.say(format_args!("It would also delete {targets} with no source under {new}."));
        }
        Ok(Break(Outcome::Done))
    }

    async fn copy_and_verify(&self, survey: &Survey, orphans: &Orphans) -> Result<()> {
        let Self { etcd, prefixes: Prefixes { new, .. }, report, .. } = self;
        let (to_copy, orphans) = (survey.keys_to_write(), self.orphans_to_delete(orphans));
        if to_copy + orphans.len() > 0 {
            // An earlier copy is no longer whole, and this one may be cut short.
            self.remove_receipt().await?;
        }
        if !orphans.is_empty() {
            report.timed("delete-targets", orphans::delete(etcd, orphans, survey.revision)).await?;
            report.say(format_args!(
                "Deleted {} under {new} that had no source.",
                text::count(orphans.len(), "key")
            ));
        }
        let mut own_revision = Some(survey.revision);
        if to_copy > 0 {
            own_revision =
                report.timed("copy", copy::run(etcd, &self.prefixes, survey, self.options.force)).await?;
        }
        report.timed("verify", self.verify_copy(survey, own_revision)).await?;
        self.record_copy(survey.revision).await?;
        report.say(format_args!(
            "Copied {to_copy} of {} to {new}, and verified all of them.",
            self.sources(survey)
        ));
        Ok(())
    }

    fn skips(&self, reason: PrefixReason) -> bool {
        self.options.skip_check.contains(&reason)
    }

    /// Such as "20 keys under /registry".
    fn sources(&self, survey: &Survey) -> String {
        format!("{} under {}", text::count(survey.keys, "key"), self.prefixes.old)
    }
}
