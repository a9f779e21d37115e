//! The loop, and the steps that go to etcd.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clients::etcd::membership::CommitHistory;
use clients::etcd::{Cluster, Hashes, View, proof};
use clients::progress::Wait;
use clients::{crash_point, transient};
use planner::member::journal::Comparison;
use planner::member::{Journal, Next, Observation, ReplaceReason, Step, next};
use planner::text;

use super::host::Host;
use crate::output::report::Report;

/// A step that succeeds more often than this is being undone by someone.
const MAX_REPEATS: u32 = 8;
/// Short enough that `CommitHistory` can still use the previous observation.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Runner<'a, H> {
    pub host: H,
    pub cluster: Cluster,
    pub journal: Journal,
    pub waived: Vec<ReplaceReason>,
    pub report: &'a Report,
    /// Whether this run has compared the survivors. The journal may be days old, or from a release that did not.
    pub survivors_are_compared: bool,
    commits: CommitHistory,
}

impl<'a, H: Host> Runner<'a, H> {
    pub fn new(
        host: H,
        cluster: Cluster,
        journal: Journal,
        waived: Vec<ReplaceReason>,
        report: &'a Report,
    ) -> Self {
        let commits = CommitHistory::default();
        Self { host, cluster, journal, waived, report, survivors_are_compared: false, commits }
    }

    /// Observes the host before etcd: once the host shows a new pod, no answer from etcd can be the old pod's.
    pub async fn observe(&mut self) -> Result<Observation> {
        let host = self.host.observe(&self.journal, &mut self.cluster).await?;
        let view = self.cluster.view().await?;
        let alarms =
            if view.has_quorum { self.cluster.member(view.source)?.alarms().await? } else { Vec::new() };
        Ok(Observation::new(view, alarms, host, &mut self.commits, Instant::now()))
    }

    /// Runs the loop until the replacement is done, and returns the last observation.
    pub async fn drive(&mut self, timeout: Duration) -> Result<Observation> {
        let fresh_wait = || Wait::up_to(timeout).polling_at_least_every(LONGEST_PAUSE);
        let (mut wait, mut repeats) = (fresh_wait(), HashMap::new());
        loop {
            let seen = match self.observe().await {
                Ok(seen) => seen,
                Err(error) => {
                    wait.pause(if_transient(error)?).await?;
                    continue;
                }
            };
            let step = match next(&self.journal, &seen) {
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
                Err(error) => wait.pause(if_transient(error.context(format!("cannot {what}")))?).await?,
            }
        }
    }

    async fn execute(&mut self, step: Step, seen: &Observation) -> Result<()> {
        if step.gives_up_old_data() && !self.survivors_are_compared {
            self.compare_survivors(seen).await?;
        }
        let voter = self.cluster.member(seen.view.source)?;
        if step.may_change_membership() {
            self.report.membership_may_change();
        }
        match step {
            Step::MoveLeader { from, to } => self.cluster.member(from)?.move_leader(to).await?,
            Step::RemoveMember(id) => voter.remove(id).await?,
            Step::DisarmAlarm(alarm) => voter.disarm(alarm).await?,
            Step::AddLearner => drop(voter.add_learner(&self.journal.identity.peer_urls).await?),
            Step::Promote(id) => voter.promote(id).await?,
            Step::Verify => {
                self.journal.comparison = Some(Comparison::of(&self.compare_voters(&seen.view).await?));
                self.host.save(Some(&self.journal)).await?
            }
            Step::StaticPod(_) | Step::StatefulSet(_) => {
                self.host.execute(step, &mut self.journal, seen, self.report).await?
            }
        }
        Ok(())
    }

    pub async fn compare_voters(&self, view: &View) -> Result<Hashes> {
        proof::compare(&self.cluster.healthy_voters(view)?).await
    }
}

/// What to wait for after a transient error. Any other error is returned.
fn if_transient(error: anyhow::Error) -> Result<String> {
    if !transient::may_pass(&error) {
        return Err(error);
    }
    let causes = text::causes(error.as_ref());
    Ok(format!("another try ({})", causes.lines().next().unwrap_or_default()))
}
