//! `recover --lost` and `recover --from-snapshot`: what comes before the loop, and what is said after it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clients::etcd::database::Database;
use clients::etcd::{Member, snapshot};
use clients::files;
use planner::recover::checks::{self, Request};
use planner::recover::{Journal, Loss, RecoverReason, Stage, Survey, advice, forecast};
use planner::refusal::Refusal;
use planner::text;

use super::control_plane::{self, ControlPlane};
use super::data::Directories;
use super::execute::Recovery;
use super::programs::{self, Programs};
use super::survey::{self, Known};
use super::{Options, journal, rebuild};
use crate::handoff::cluster::store;
use crate::node::STATE_DIRECTORY;
use crate::node::etcd::LocalMember;
use crate::output::report::{Outcome, Report};
use crate::repair::member::this_node;
use crate::repair::until_signalled;

/// This host's member has the record at hand, if it serves at all.
const RECORD_TIMEOUT: Duration = Duration::from_millis(500);
/// An API server repeats its last answer while it waits for etcd, so it seems ready this long after the quorum is lost.
const STAYS_READY: Duration = Duration::from_secs(3);

pub async fn run(member: &LocalMember, options: &Options, report: &Report) -> Result<Outcome> {
    let snapshot = options.from_snapshot.as_deref().map(std::path::absolute).transpose()?;
    // A run that failed in its last waits has left a working cluster, which others may have joined since.
    let is_outlived = |journal: &Journal| {
        journal.stage == Stage::Installed
            && Database::read(&member.database()).is_ok_and(|it| it.members.len() > 1)
    };
    let mut recovery = Recovery {
        member,
        control_plane: ControlPlane::find()?,
        credentials: member.credentials(&options.credentials)?,
        journal: journal::load()?.filter(|it| !is_outlived(it)).unwrap_or(Journal::new(
            &Survey::default(),
            snapshot.clone(),
            files::timestamp(),
        )),
        programs: None,
        options,
        report,
    };
    match recovery.journal.stage {
        Stage::Begun => recovery.prepare().await?,
        _ => recovery.resume(snapshot).await?,
    }
    if options.dry_run {
        return recovery.show_plan().await;
    }
    report.membership_may_change();
    let outcome = until_signalled(recovery.complete()).await;
    outcome.inspect_err(|_| {
        report
            .advise("The recovery is unfinished, and the old data is unchanged. Run the same command again.");
        if recovery.journal.stage <= Stage::Rebuilt {
            report.advise("Or `etcd-handoff recover --undo` starts this member again as it was.");
        }
    })
}

impl Recovery<'_> {
    /// Finds all that could stop the recovery, before the recovery stops anything.
    async fn prepare(&mut self) -> Result<()> {
        let (member, snapshot) = (self.member, self.journal.snapshot.clone());
        let in_snapshot = snapshot.as_deref().map(read_snapshot).transpose()?;
        let mut known = survey::known_here(member, &self.credentials, self.report).await?;
        let is_list_dated = known.members.is_empty() && in_snapshot.is_some();
        if is_list_dated {
            known.members = survey::listed_in(in_snapshot.clone().unwrap_or_default(), member);
        }
        let survey = Survey { is_list_dated, ..self.survey(known, Some(member)).await };
        survey::show(&survey, self.report);
        self.journal = Journal::new(&survey, snapshot.clone(), files::timestamp());
        let own = Database::read(&member.database()).ok();
        if let Some((own, saved)) =
            own.zip(in_snapshot.as_ref()).filter(|(own, saved)| own.revision > saved.revision)
        {
            self.report.warn(format!(
                "this member's own data goes to revision {}, and the snapshot only to {}",
                own.revision, saved.revision
            ));
        }
        self.journal.last_revision = in_snapshot.map(|it| it.revision);
        if self.options.dry_run && !survey.has_quorum() && (survey.data.is_some() || snapshot.is_some()) {
            self.say_what_is_lost();
        }
        self.judge(&survey, Directories(member).lack_of_room(snapshot.as_deref())?)?;

        if member.service.flag("force-new-cluster").is_some_and(text::is_on) {
            let fix = "take that setting away; it would drop the other members at every start";
            return Err(member.service.unsupported("passes --force-new-cluster to etcd", fix).into());
        }
        files::create_private_dir(STATE_DIRECTORY.as_ref())?;
        let scratch = self.options.dry_run.then(|| tempfile::tempdir_in(STATE_DIRECTORY)).transpose()?;
        let keep_in = scratch.as_ref().map_or_else(programs::kept, |it| it.path().into());
        let programs = self.programs.insert(Programs::find(member, &keep_in).await?);
        if snapshot.is_none() && rebuild::needs_a_replay(member)? {
            programs.etcd()?;
        }
        Ok(())
    }

    async fn resume(&mut self, snapshot: Option<PathBuf>) -> Result<()> {
        let journal = &self.journal;
        if snapshot != journal.snapshot {
            let source =
                journal.snapshot.as_ref().map_or("this member's data".into(), |it| it.display().to_string());
            let observed = format!("a recovery from {source} is unfinished");
            return Err(Refusal::new(
                RecoverReason::OtherRecovery,
                observed,
                format!(
                    "finish it first, with its command; if its data is lost too, delete {}",
                    journal::PATH
                ),
            )
            .into());
        }
        tracing::info!("resuming the recovery of {}", journal.started_at);
        if self.member.in_service()? && journal.stage == Stage::Installed {
            return Ok(());
        }
        let own = journal
            .old
            .filter(|old| !old.is_removed)
            .map(|old| Member { id: old.member, ..Member::default() });
        let members = journal.lost.iter().cloned().chain(own).collect();
        self.judge(&self.survey(Known { members, data: journal.old }, None).await, None)
    }

    async fn survey(&self, known: Known, local: Option<&LocalMember>) -> Survey {
        let members = known.members.clone();
        let ready_api_servers = async || {
            let record = async { store::last_known_record_at(&self.connection().await?).await };
            let record = tokio::time::timeout(RECORD_TIMEOUT, record).await.ok().and_then(|it| it.ok()?);
            self.control_plane.ready_api_servers(&members, record.as_ref()).await
        };
        let (mut survey, ready) =
            tokio::join!(survey::of_members(known, local, &self.credentials), ready_api_servers());
        if !ready.is_empty() && !survey.has_quorum() {
            tokio::time::sleep(STAYS_READY).await;
            survey.ready_api_servers = ready_api_servers().await;
        }
        survey
    }

    fn judge(&self, survey: &Survey, of_this_host: Option<Refusal>) -> Result<()> {
        let Options { lost, confirm_powered_off, skip_check, .. } = self.options;
        let request = Request {
            lost,
            from_snapshot: self.journal.snapshot.is_some(),
            is_confirmed: *confirm_powered_off,
        };
        if !survey.has_quorum() {
            for word in checks::unknown_names(survey, request) {
                self.report.warn(format!("{word:?} is none of the other members that this host knows"));
            }
        }
        let mut refusals = checks::before_founding(survey, request);
        refusals.extend(of_this_host);
        Ok(self.report.refuse_unless_waived(refusals, skip_check)?)
    }

    fn say_what_is_lost(&self) {
        let Journal { last_revision, old, loss, .. } = &self.journal;
        let end = last_revision.map(|it| format!("revision {it}")).or(old.map(|old| old.last.to_string()));
        let line = advice::on_loss(loss, &end.unwrap_or_default());
        self.report.say(&line);
        self.report.set("loss", line);
        self.report.set("mayLoseWrites", *loss != Loss::None);
    }

    async fn show_plan(&self) -> Result<Outcome> {
        let steps = forecast(self.journal.clone(), self.observe().await?, self.control_plane.exists());
        self.report.say(format_args!("To recover etcd on {}, it would:", self.member.identity.name));
        for (step, number) in steps.iter().zip(1..) {
            self.report.say(format_args!("{number:>3}. {}", step.describe(&self.journal)));
        }
        self.report.set("plan", steps.into_iter().map(<&str>::from).collect::<Vec<_>>());
        Ok(Outcome::Done)
    }

    async fn complete(&mut self) -> Result<Outcome> {
        self.drive().await?;
        let etcd = self.connection().await?;
        let (status, stored, note) =
            (etcd.status().await?, store::read(&etcd).await?, store::note_of(&etcd).await?);
        let Self { member, journal, report, options, .. } = &*self;
        self.control_plane
            .conclude(stored.record.as_ref(), (&options.credentials, options.timeout), report)
            .await?;

        report.say(format_args!(
            "Recovered: {} is the only member of the etcd cluster {}. Every client lists again.",
            member.identity.name, status.cluster
        ));
        self.say_what_is_lost();
        let aside: Vec<_> = Directories(member).aside(journal).into_iter().filter(|it| it.exists()).collect();
        if !aside.is_empty() {
            report
                .say(format_args!("The old data is in {}.", text::list(aside.iter().map(|it| it.display()))));
        }
        for line in advice::on_the_others(journal, &note.map(|it| it.discarded).unwrap_or_default()) {
            control_plane::advise(line, report);
        }
        report.set("clusterId", status.cluster);
        report.set("newId", status.member);
        report.set("lastRevision", journal.last_revision);
        report.set("dataSetAside", aside);
        this_node::delete_journal()?;
        journal::delete(member).map(|()| Outcome::Done)
    }
}

fn read_snapshot(path: &Path) -> Result<Database> {
    let database = Database::read(path)?;
    // Only in a data directory may the hash be missing. Elsewhere the file may have been cut short.
    if !path.ends_with("member/snap/db") {
        snapshot::verify(path)?;
    }
    ensure!(database.revision > 1, "{} holds no keys", path.display());
    Ok(database)
}
