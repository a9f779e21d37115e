//! The loop that founds the new cluster, and its steps.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clients::crash_point;
use clients::etcd::{Connection, Credentials, ErrorKind};
use clients::progress::Wait;
use etcd_client::CompactionOptions;
use planner::recover::note::Founding;
use planner::recover::{Founded, Journal, Next, Observation, Stage, Step, next};

use super::control_plane::{self, ControlPlane};
use super::data::Directories;
use super::programs::Programs;
use super::rebuild::Rebuild;
use super::{Options, journal};
use crate::handoff::cluster::store;
use crate::node::etcd::{KUBELET_REACTION, LocalMember};
use crate::output::report::Report;

pub struct Recovery<'a> {
    pub member: &'a LocalMember,
    pub control_plane: ControlPlane,
    pub credentials: Credentials,
    pub journal: Journal,
    /// Only until the data is rebuilt.
    pub programs: Option<Programs>,
    pub options: &'a Options,
    pub report: &'a Report,
}

impl Recovery<'_> {
    pub async fn drive(&mut self) -> Result<()> {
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

    pub async fn observe(&self) -> Result<Observation> {
        let in_service = self.member.in_service()?;
        let founded = match self.journal.stage == Stage::Installed && in_service {
            true => self.founded().await.map_err(|error| error.root_cause().to_string()),
            false => Err("it is stopped".into()),
        };
        Ok(Observation {
            in_service,
            is_running: self.member.is_running(),
            api_server_is_off: self.control_plane.is_off()?,
            founded,
        })
    }

    /// A new one each time, since a connection that has failed waits before it dials again.
    pub async fn connection(&self) -> Result<Connection> {
        let endpoint = self.member.client_urls.first().context("etcd has no client URL")?;
        Ok(Connection::new(endpoint, &self.credentials).await?)
    }

    async fn founded(&self) -> Result<Founded> {
        let etcd = self.connection().await?;
        let (cluster, members) = (etcd.status().await?.cluster, etcd.members().await?);
        let mut stale_alarms = etcd.alarms().await?;
        stale_alarms.retain(|alarm| members.iter().all(|member| member.id != alarm.member));
        let note = store::note_of(&etcd).await?;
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
            Step::NoteRecovery => match self.note().await {
                Err(error) if is_over_quota(&error) => self.defragment().await.and(self.note().await)?,
                noted => noted?,
            },
            Step::StartApiServer => self.control_plane.start().await?,
        }
        Ok(())
    }

    fn reach(&mut self, stage: Stage) -> Result<()> {
        self.journal.stage = stage;
        journal::save(&self.journal)
    }

    /// The restore has given up all history, so a database that was at its quota has room now.
    async fn defragment(&self) -> Result<()> {
        tracing::info!("etcd is at its quota; defragmenting it");
        let (etcd, timeout) = (self.connection().await?, self.options.timeout);
        // This waits for the compaction that the restore has begun.
        let (revision, physical) = (etcd.current_revision().await?, CompactionOptions::new().with_physical());
        match etcd.within(timeout, etcd.client().compact(revision, Some(physical))).await {
            Err(error) if error.kind == ErrorKind::Compacted => {}
            compacted => _ = compacted?,
        }
        etcd.within(timeout, etcd.client().defragment()).await?;
        for alarm in etcd.alarms().await? {
            etcd.disarm(alarm).await?;
        }
        Ok(())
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

fn is_over_quota(error: &anyhow::Error) -> bool {
    error.downcast_ref::<clients::etcd::Error>().is_some_and(|error| error.kind == ErrorKind::NoSpace)
}
