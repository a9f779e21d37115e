//! `recover --lost` and `recover --from-snapshot`: the checks, and the loop over the planner's steps.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clients::etcd::database::Database;
use clients::etcd::{Connection, Credentials, Member, snapshot};
use clients::progress::Wait;
use clients::{crash_point, files};
use planner::recover::checks::{self, Request};
use planner::recover::note::Founding;
use planner::recover::{
    Founded, Journal, Next, Observation, OwnData, RecoverReason, Stage, Step, Survey, advice, forecast, next,
};
use planner::refusal::Refusal;
use planner::{stored_format, text};

use super::control_plane::{self, ControlPlane};
use super::data::Directories;
use super::programs::{self, Programs};
use super::rebuild::{self, Rebuild};
use super::{Options, survey};
use crate::handoff::cluster::store;
use crate::node::STATE_DIRECTORY;
use crate::node::etcd::{KUBELET_REACTION, LocalMember};
use crate::output::report::{Outcome, Report};
use crate::repair::member::this_node;
use crate::repair::until_signalled;

const JOURNAL: &str = "/var/lib/etcd-handoff/recover.json";
/// This host's member has the record at hand, if it serves at all.
const RECORD_TIMEOUT: Duration = Duration::from_millis(500);

/// That of a recovery which has begun to move the old data.
pub fn journal() -> Result<Option<Journal>> {
    files::read_if_present(JOURNAL.as_ref())?.map(|json| stored_format::decode(&json, JOURNAL)).transpose()
}

/// Removes what an unfinished recovery has left, but not the old data.
pub fn tidy(member: &LocalMember) -> Result<()> {
    [Directories(member).work(), programs::kept(), JOURNAL.into()]
        .iter()
        .try_for_each(|it| files::remove_if_present(it))
}

struct Recovery<'a> {
    member: &'a LocalMember,
    control_plane: ControlPlane,
    credentials: Credentials,
    journal: Journal,
    /// Only until the data is rebuilt.
    programs: Option<Programs>,
    options: &'a Options,
    report: &'a Report,
}

pub async fn run(member: &LocalMember, options: &Options, report: &Report) -> Result<Outcome> {
    let snapshot = options.from_snapshot.as_deref().map(std::path::absolute).transpose()?;
    let mut recovery = Recovery {
        member,
        control_plane: ControlPlane::find()?,
        credentials: member.credentials(&options.credentials)?,
        journal: journal()?.unwrap_or(Journal::new(&Survey::default(), snapshot.clone(), files::timestamp())),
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
        let listed = in_snapshot.as_ref().map(|it| it.members.clone()).unwrap_or_default();
        let (members, data) = survey::known_here(member, &self.credentials, listed, self.report).await?;
        let survey = self.survey(members, Some(member), data).await;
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
                "finish it first, with its command",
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
        self.judge(&self.survey(members, None, journal.old).await, None)
    }

    async fn survey(
        &self,
        members: Vec<Member>,
        local: Option<&LocalMember>,
        data: Option<OwnData>,
    ) -> Survey {
        let ready_api_servers = async {
            let record = async { store::last_known_record_at(&self.connection().await?).await };
            let record = tokio::time::timeout(RECORD_TIMEOUT, record).await.ok().and_then(|it| it.ok()?);
            self.control_plane.ready_api_servers(&members, record.as_ref()).await
        };
        let (survey, ready_api_servers) = tokio::join!(
            survey::of_members(members.clone(), local, data, &self.credentials),
            ready_api_servers
        );
        Survey { ready_api_servers, ..survey }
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
        self.report.set("mayLoseWrites", *loss != planner::recover::Loss::None);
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
        tidy(member).map(|()| Outcome::Done)
    }

    async fn drive(&mut self) -> Result<()> {
        let timeout = self.options.timeout;
        let fresh_wait = || Wait::up_to(timeout).polling_at_least_every(Duration::from_millis(100));
        let mut wait = fresh_wait();
        loop {
            let step = match next(&self.journal, &self.observe().await?) {
                Next::Done => return Ok(()),
                Next::Fail(cause) => bail!(cause),
                Next::Wait(what) => {
                    wait.pause(what).await?;
                    continue;
                }
                Next::Do(step) => step,
            };
            let (what, started) = (step.describe(&self.journal), Instant::now());
            self.execute(step).await.with_context(|| format!("cannot {what}"))?;
            tracing::info!("done: {what}");
            self.report.step_took(step.into(), started.elapsed());
            crash_point::after(step.into());
            wait = fresh_wait();
        }
    }

    async fn observe(&self) -> Result<Observation> {
        let founded = match self.journal.stage == Stage::Installed && self.member.in_service()? {
            true => self.founded().await.map_err(|error| error.root_cause().to_string()),
            false => Err("it is stopped".into()),
        };
        Ok(Observation {
            in_service: self.member.in_service()?,
            is_running: self.member.is_running(),
            api_server_is_off: self.control_plane.is_off()?,
            founded,
        })
    }

    /// A new one each time, since a connection that has failed waits before it dials again.
    async fn connection(&self) -> Result<Connection> {
        let endpoint = self.member.client_urls.first().context("etcd has no client URL")?;
        Ok(Connection::new(endpoint, &self.credentials).await?)
    }

    async fn founded(&self) -> Result<Founded> {
        let etcd = self.connection().await?;
        let (cluster, members) = (etcd.status().await?.cluster, etcd.members().await?);
        let mut stale_alarms = etcd.alarms().await?;
        stale_alarms.retain(|alarm| members.iter().all(|member| member.id != alarm.member));
        // The alarm CORRUPT blocks reads.
        let note = if stale_alarms.is_empty() { store::note_of(&etcd).await? } else { None };
        Ok(Founded {
            members,
            is_the_old_cluster: self.journal.old.is_some_and(|old| old.cluster == cluster),
            stale_alarms,
            is_noted: note.is_some_and(|note| note.cluster == cluster),
        })
    }

    async fn execute(&mut self, step: Step) -> Result<()> {
        let Self { member, report, options, .. } = *self;
        match step {
            Step::Stop => {
                self.control_plane.stop()?;
                member.stop().await?;
                // Someone has started etcd again, so what was rebuilt may be out of date.
                if self.journal.stage == Stage::Rebuilt {
                    self.journal.stage = Stage::Begun;
                }
            }
            Step::Rebuild => {
                let programs = self.programs.as_ref().context("the programs were not looked for")?;
                let rebuild = Rebuild { member, programs, timeout: options.timeout, report };
                let (revision, ()) = tokio::join!(
                    rebuild.run(self.journal.snapshot.as_deref()),
                    tokio::time::sleep(KUBELET_REACTION)
                );
                self.journal.last_revision = Some(revision?);
                self.journal.stage = Stage::Rebuilt;
            }
            Step::SetDataAside => {
                self.reach(Stage::Swapping)?;
                Directories(member).set_aside(&self.journal)?;
                crash_point::after("move-old-data");
                self.reach(Stage::SetAside)?;
            }
            Step::InstallData => {
                Directories(member).install()?;
                crash_point::after("move-new-data");
                self.reach(Stage::Installed)?;
            }
            Step::StartEtcd => member.start().await?,
            Step::DisarmAlarm(alarm) => self.connection().await?.disarm(alarm).await?,
            Step::NoteRecovery => self.note().await?,
            Step::StartApiServer => self.control_plane.start().await?,
        }
        Ok(())
    }

    fn reach(&mut self, stage: Stage) -> Result<()> {
        self.journal.stage = stage;
        files::write_atomically(JOURNAL.as_ref(), serde_json::to_vec_pretty(&self.journal)?, 0o600)
    }

    async fn note(&self) -> Result<()> {
        let etcd = self.connection().await?;
        let (cluster, members, stored) =
            (etcd.status().await?.cluster, etcd.members().await?, store::read(&etcd).await?);
        let member = members.first().context("etcd lists no member")?;
        let earlier = store::note_of(&etcd).await?;
        let (note, record) =
            Founding { journal: &self.journal, cluster, member, earlier, record: stored.record }.conclude();
        control_plane::follow(cluster)?;
        store::note_recovery(&etcd, &note, record.as_ref()).await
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
