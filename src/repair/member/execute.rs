//! The loop, and the steps that go to etcd.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::journal::{Journal, Verdict};
use super::plan;
use super::plan::checks::ReplaceReason;
use super::plan::{Next, Observation, Situation, Step, checks};
use super::site::Site;
use crate::etcd::membership::CommitHistory;
use crate::etcd::{Cluster, proof};
use crate::progress::Wait;
use crate::report::Report;
use crate::{crash_point, text, transient};

/// A step that succeeds more often than this is being undone by someone.
const MAX_REPEATS: u32 = 8;
/// Short enough that `CommitHistory` can still use the previous observation.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Replacement<'a> {
    pub site: Site,
    pub cluster: Cluster,
    pub journal: Journal,
    pub commits: CommitHistory,
    pub report: &'a Report,
    pub skip_checks: &'a [ReplaceReason],
    /// In this run. The journal may be days old, or from a release that did not compare them.
    pub survivors_are_compared: bool,
}

impl Replacement<'_> {
    /// The site comes first: once it shows a new pod, no answer can be the old one's.
    pub async fn observe(&mut self) -> Result<Observation> {
        let site = self.site.observe(&self.journal, &mut self.cluster).await?;
        let view = self.cluster.view().await?;
        let alarms =
            if view.has_quorum { self.cluster.member(view.source)?.alarms().await? } else { Vec::new() };
        Ok(Observation::new(view, alarms, site, &mut self.commits, Instant::now()))
    }

    /// Gives the last observation.
    pub async fn drive(&mut self, timeout: Duration) -> Result<Observation> {
        let fresh_wait = || Wait::up_to(timeout).polling_at_least_every(LONGEST_PAUSE);
        let (mut wait, mut repeats) = (fresh_wait(), HashMap::new());
        loop {
            let seen = match self.observe().await {
                Ok(seen) => seen,
                Err(error) => {
                    wait.pause(passing(error)?).await?;
                    continue;
                }
            };
            let step = match plan::next(&self.journal, &seen) {
                Next::Done => return Ok(seen),
                Next::Wait(what) => {
                    wait.pause(what).await?;
                    continue;
                }
                Next::Do(step) => step,
            };
            let (what, started) = (step.describe(&self.journal), Instant::now());
            let times: &mut u32 = repeats.entry(step.name()).or_default();
            ensure!(
                *times < MAX_REPEATS,
                "had to {what} {MAX_REPEATS} times; stop whatever keeps undoing it"
            );
            match self.execute(step, &seen).await {
                Ok(()) => {
                    tracing::info!("done: {what}");
                    self.report.step_took(step.name(), started.elapsed());
                    crash_point::after(step.name());
                    (*times, wait) = (*times + 1, fresh_wait());
                }
                Err(error) => wait.pause(passing(error.context(format!("cannot {what}")))?).await?,
            }
        }
    }

    pub async fn compare_survivors(&mut self, seen: &Observation) -> Result<()> {
        let survivors = Situation { journal: &self.journal, seen }.survivors();
        let survivors: Vec<_> =
            survivors.map(|view| self.cluster.member(view.member.id)).collect::<Result<_>>()?;
        if survivors.len() > 1 {
            let hashes = self.report.timed("compare", proof::compare(&survivors)).await?;
            let refusals = Vec::from_iter(checks::survivors_differ(&hashes));
            self.report.refuse_unless_waived(refusals, self.skip_checks)?;
        }
        self.survivors_are_compared = true;
        Ok(())
    }

    async fn execute(&mut self, step: Step, seen: &Observation) -> Result<()> {
        if step.gives_up_old_data() && !self.survivors_are_compared {
            self.compare_survivors(seen).await?;
        }
        let voter = self.cluster.member(seen.view.source)?;
        if matches!(step, Step::RemoveMember(_) | Step::AddLearner | Step::Promote(_) | Step::StatefulSet(_))
        {
            self.report.membership_may_change();
        }
        match step {
            Step::MoveLeader { from, to } => self.cluster.member(from)?.move_leader(to).await?,
            Step::RemoveMember(id) => voter.remove(id).await?,
            Step::DisarmAlarm(alarm) => voter.disarm(alarm).await?,
            Step::AddLearner => drop(voter.add_learner(&self.journal.seat.peer_urls).await?),
            Step::Promote(id) => voter.promote(id).await?,
            Step::Verify => self.verify(seen).await?,
            Step::StaticPod(_) | Step::StatefulSet(_) => {
                self.site.execute(step, &mut self.journal, seen, self.report).await?
            }
        }
        Ok(())
    }

    async fn verify(&mut self, seen: &Observation) -> Result<()> {
        let healthy = seen.view.voters().filter(|view| view.is_healthy());
        let voters: Vec<_> =
            healthy.map(|view| self.cluster.member(view.member.id)).collect::<Result<_>>()?;
        let hashes = proof::compare(&voters).await?;
        let mismatch = (!hashes.are_equal()).then(|| hashes.to_string());
        self.journal.verdict = Some(Verdict { revision: hashes.revision, mismatch });
        self.site.save(&self.journal).await
    }
}

/// What to wait for, if the error may pass; else the error.
fn passing(error: anyhow::Error) -> Result<String> {
    if !transient::may_pass(&error) {
        return Err(error);
    }
    let causes = text::causes(error.as_ref());
    Ok(format!("another try ({})", causes.lines().next().unwrap_or_default()))
}
