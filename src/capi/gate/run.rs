//! One run of `open-gate`: observe, plan and execute, again and again while it waits.

use std::time::{Duration, Instant};

use anyhow::Result;
use clients::etcd::Endpoint;
use clients::transient;
use planner::gate::plan::{Action, Goal};
use planner::gate::{End, Machine, Objects, Observation, Reason};
use planner::refusal::Refused;
use planner::text;
use tokio::sync::watch;

use super::annotation::AnnotationHandler;
use super::changes::{Changes, IDLE, Watcher};
use super::events::{EventReason, EventRecorder};
use super::management::Management;
use super::observe::Observer;
use super::options::{Options, Waiver};
use super::{health_checks, phases, release};
use crate::output::report::{Outcome, Report, UsageError};

const BETWEEN_PASSES: Duration = Duration::from_millis(500);
/// A hold can last for hours, so an unchanged obstacle is seldom logged again.
const REPEAT_EVERY: Duration = Duration::from_secs(300);

pub struct Run<'a> {
    pub management: &'a Management,
    pub options: &'a Options,
    pub report: &'a Report,
    pub events: &'a EventRecorder<'a>,
    pub observer: Observer<'a>,
    /// Sends observations to `phases`, until the handoff has a result.
    observations: watch::Sender<Observation>,
    has_changed_anything: bool,
    /// Whether `migrate` may have left health checks paused. The Job has no right to resume them.
    may_have_paused_checks: bool,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let goal = options.goal()?;
    let etcd_endpoints = match options.etcd_endpoints.as_slice() {
        [] => Vec::new(),
        given => Endpoint::parse_arguments(given).map_err(|error| UsageError(error.to_string()))?,
    };
    let mut management =
        Management::of(&options.kubeconfig, &options.name, options.namespace.as_deref()).await?;
    management.job = options.job.clone();
    run_with(&management, (options, goal), etcd_endpoints, report).await
}

/// `open-gate --wait`, for another command.
pub async fn wait(management: &Management, timeout: Duration, report: &Report) -> Result<Outcome> {
    let options = Options::plain(management.name.clone(), true, timeout);
    run_with(management, (&options, options.goal()?), Vec::new(), report).await
}

/// `open-gate --retry`, for another command.
pub async fn retry(management: &Management, timeout: Duration, report: &Report) -> Result<Outcome> {
    let options = Options::plain(management.name.clone(), false, timeout);
    run_with(management, (&options, options.goal()?), Vec::new(), report).await
}

async fn run_with(
    management: &Management,
    (options, goal): (&Options, Goal),
    etcd_endpoints: Vec<Endpoint>,
    report: &Report,
) -> Result<Outcome> {
    let mut observer = Observer::new(management);
    observer.etcd_endpoints = etcd_endpoints;
    observer.trusts_unsigned_result = options.skip_check.contains(&Waiver::UnsignedResult);
    let (events, observations) = (&EventRecorder::new(management, report), watch::Sender::default());
    let mut run = Run {
        management,
        options,
        report,
        events,
        observer,
        observations,
        has_changed_anything: false,
        may_have_paused_checks: options.job.is_none() && !options.dry_run,
    };

    let Some(job) = &options.job else { return run.run_goal(goal).await };
    let outcome = match management.begin_job(job).await {
        Ok(()) => run.run_goal(goal).await,
        Err(error) => Err(error),
    };
    match &outcome {
        Ok(_) => management.end_job(job).await?,
        Err(error) if error.is::<Refused>() => {
            management.end_job(job).await.unwrap_or_else(|error| report.warn(format!("{error:#}")))
        }
        // The Job starts another pod, which needs the rights. Few would think of reading this one's log.
        Err(error) => {
            if let Ok(Some(cluster)) = management.cluster().await {
                let message =
                    format!("The pod of the Job {job} has failed: {}", text::causes(error.as_ref()));
                events.record(&cluster, EventReason::NeedsAttention, &message).await
            }
        }
    }
    outcome
}

impl<'a> Run<'a> {
    async fn run_goal(&mut self, goal: Goal) -> Result<Outcome> {
        self.report.set("dryRun", self.options.dry_run);
        if goal.action == Action::GiveUp {
            return self.give_up(goal).await;
        }
        release::warn_if_untested(&self.management.client, self.report).await;
        if goal.action == Action::Retry || !goal.wait {
            let end = self.advance(goal).await?;
            let outcome = self.conclude(end)?;
            if !goal.wait {
                return Ok(outcome);
            }
        }
        let (annotation, observations) = (self.annotation(), self.observations.subscribe());
        let watcher = Watcher::new(self.management);
        let outcome = tokio::select! {
            never = watcher.run() => match never {},
            never = annotation.serve(watcher.changes()) => match never {},
            never = phases::record(self.management, self.events, observations) => match never {},
            outcome = self.wait(Goal { action: Action::Open, ..goal }, watcher.changes()) => outcome?,
        };
        annotation.finish_pending().await;
        Ok(outcome)
    }

    fn annotation(&self) -> AnnotationHandler<'a> {
        AnnotationHandler { management: self.management, events: self.events }
    }

    async fn wait(&mut self, goal: Goal, mut changes: Changes) -> Result<Outcome> {
        let (timeout, started) = (self.options.timeout, Instant::now());
        let mut last_logged: Option<(String, Instant)> = None;
        loop {
            let (began, mut pause) = (Instant::now(), BETWEEN_PASSES);
            let (obstacle, error) = match self.advance(goal).await {
                Ok(End::Await(refusal)) => {
                    // That can last for days, and each pass may read many pods.
                    if refusal.is(Reason::StrandedPod) {
                        pause = (began.elapsed() * 10).clamp(BETWEEN_PASSES, IDLE);
                    }
                    (refusal.observed.clone(), refusal.into())
                }
                Err(error) if !transient::is_final(&error) => {
                    self.management.admin_clients.forget();
                    (text::causes(error.as_ref()), error)
                }
                end => return self.conclude(end?),
            };
            if started.elapsed() >= timeout {
                self.report
                    .advise(format!("gave up after {}; run this again to go on", text::duration(timeout)));
                return Err(error);
            }
            let is_told =
                self.options.is_beside_a_command && Refused::is_only(&error, Reason::HandoffIncomplete);
            if !is_told
                && last_logged
                    .as_ref()
                    .is_none_or(|(logged, at)| *logged != obstacle || at.elapsed() >= REPEAT_EVERY)
            {
                tracing::info!("waiting: {obstacle}");
                last_logged = Some((obstacle, Instant::now()));
            }
            changes.next(pause, timeout.saturating_sub(started.elapsed())).await;
        }
    }

    /// Executes every step that is possible now.
    pub async fn advance(&mut self, goal: Goal) -> Result<End> {
        loop {
            let objects = match self.management.observe().await? {
                Ok(objects) => objects,
                Err(missing) => return Ok(End::Await(missing)),
            };
            // A retry from the annotation runs in this loop, so that no twin is created concurrently.
            if is_in_wait_loop(goal)
                && let Some(value) = self.annotation().pending_retry(&objects).await?
            {
                self.observer.last_in_etcd = None;
                let outcome = match self
                    .pass(objects.clone(), Goal { action: Action::Retry, ..Goal::default() })
                    .await?
                {
                    None => continue,
                    Some(End::Await(refusal) | End::Refuse(refusal)) => Err(refusal.to_string()),
                    Some(_) => Ok("the Machines that etcd does not need are gone".into()),
                };
                self.annotation().answer(&objects, &value, outcome).await?;
            } else if let Some(end) = self.pass(objects, goal).await? {
                return Ok(end);
            }
        }
    }

    /// Plans once, and executes the plan. `None` if the state changed meanwhile, so that a new plan is needed.
    async fn pass(&mut self, objects: Objects, goal: Goal) -> Result<Option<End>> {
        let Self { management, report, .. } = *self;
        let mut seen = Observation { objects, ..Observation::default() };
        let mut plan = self.observer.plan(&mut seen, goal).await?;
        plan.warnings.iter_mut().for_each(|warning| *warning = management.fill_in_cluster(warning));
        if let End::Refuse(refusal) | End::Await(refusal) = &mut plan.end {
            refusal.fix = management.fill_in_cluster(&refusal.fix);
        }
        let objects = &seen.objects;
        report.set("gate", plan.gate_state(objects));
        report.set("machines", objects.machine_names());
        seen.progress.iter().for_each(|progress| report.set("progress", progress));
        plan.warnings.iter().for_each(|warning| report.warn(warning));
        if is_in_wait_loop(goal) && objects.gate().is_some() && seen.own_result().is_none() {
            self.observations.send_replace(seen.clone());
        }

        self.has_changed_anything |= !plan.steps.is_empty();
        if !self.execute(&plan.steps, objects).await? {
            return Ok(None);
        }
        if is_in_wait_loop(goal) {
            self.events.end_of(&objects.cluster, &plan).await;
        }
        let are_protected =
            !objects.machines.is_empty() && objects.machines.iter().all(Machine::has_our_hook);
        if self.may_have_paused_checks && (are_protected || objects.gate().is_none()) {
            let resumed = health_checks::resume(management).await;
            self.may_have_paused_checks = resumed.is_err_and(|error| transient::may_pass(&error));
        }
        self.describe(objects, &plan.end);
        Ok(Some(plan.end))
    }

    fn describe(&self, objects: &Objects, end: &End) {
        let Self { options, report, .. } = self;
        if matches!(end, End::Growing(_) | End::FullSize) && objects.gate().is_none() && !options.wait {
            report.say("The gate is open.");
        }
        report.say(match end {
            End::Growing(shortfall) => {
                format!("So far {shortfall}. Run this again with --wait to follow it and release its Machines.")
            }
            End::FullSize => format!("The control plane is at full size: {}.", text::list(objects.machine_names())),
            End::Retried(deleted) => {
                report.set("deletedMachine", deleted.first());
                report.set("deletedMachines", deleted);
                let next = match deleted.len() < objects.machines.len() {
                    _ if options.dry_run => return,
                    true => "The other Machines stay, and `open-gate --wait` goes on from there.",
                    false => "The gate stays closed, and a new Machine will try again.",
                };
                let plural = if deleted.len() == 1 { "" } else { "s" };
                format!("Deleted the Machine{plural} {}. {next}", text::list(deleted))
            }
            End::RetryResumed(machine) => format!(
                "An earlier --retry deleted the Machine {machine}, so this run deletes none. If the new Machine has \
                 failed too, run --retry once more."
            ),
            End::Look(_) | End::Refuse(_) | End::Await(_) | End::GivenUp => return,
        })
    }

    pub fn conclude(&self, end: End) -> Result<Outcome> {
        match end {
            End::Await(refusal) if self.options.dry_run && refusal.is(Reason::HandoffIncomplete) => {
                self.report.say(
                    "The cluster answers at its endpoint. The handoff is not complete, so the gate would stay closed.",
                );
                Ok(Outcome::Holding)
            }
            End::Await(refusal) | End::Refuse(refusal) => Err(refusal.into()),
            _ => Ok(if self.has_changed_anything { Outcome::Done } else { Outcome::NothingToDo }),
        }
    }
}

/// With `--retry --wait`, the wait begins only after the retry.
fn is_in_wait_loop(goal: Goal) -> bool {
    goal.wait && goal.action == Action::Open
}
