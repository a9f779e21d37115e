//! One run of `open-gate`: observe, plan and execute, again and again while it waits.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::attendant::Attendant;
use super::chronicle::Chronicle;
use super::drain::departure::DrainCheck;
use super::execute::{Executor, Followed};
use super::legacy_etcd::LegacyEtcd;
use super::management::{Management, ManagementCluster};
use super::observe::Observer;
use super::options::Options;
use super::plan::{Goal, Opening, Retrying};
use super::sight::{Objects, Sight};
use super::step::End;
use super::{give_up, release};
use crate::capi::Reason;
use crate::etcd::Endpoint;
use crate::refusal::Refused;
use crate::report::{Outcome, Report, UsageError};
use crate::{text, transient};

const POLL_EVERY: Duration = Duration::from_secs(2);
/// A stranded pod can take days to move, and in a large cluster each look reads many pods.
const JUDGE_PODS_AT_LEAST_EVERY: Duration = Duration::from_secs(60);
/// A hold can last for hours, so an unchanged obstacle is seldom repeated.
const REPEAT_EVERY: Duration = Duration::from_secs(300);

struct Run<'a> {
    management: &'a Management,
    etcd_endpoints: &'a [Endpoint],
    observer: Observer<'a>,
    chronicle: &'a Chronicle<'a>,
    attendant: &'a Attendant<'a>,
    options: &'a Options,
    report: &'a Report,
    changed: bool,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let way_to_etcd = options.retry.as_ref().or(options.give_up.as_ref());
    let etcd_endpoints = &match way_to_etcd.filter(|way| !way.etcd_endpoints.is_empty()) {
        Some(way) => {
            Endpoint::parse_arguments(&way.etcd_endpoints).map_err(|error| UsageError(error.to_string()))?
        }
        None => Vec::new(),
    };
    let retrying = Retrying { without_etcd: way_to_etcd.is_some_and(|way| way.without_etcd) };
    let management = ManagementCluster::connect(&options.kubeconfig).await?;
    let management =
        &management.of(&options.name, options.namespace.as_deref()).in_job(options.job.as_deref());
    let work = pursue(management, etcd_endpoints, retrying, options, report);
    let Some(job) = management.job() else { return work.await };
    let outcome = async {
        job.begin().await?;
        work.await
    }
    .await;
    match &outcome {
        Ok(_) => job.end().await?,
        Err(error) if error.is::<Refused>() => {
            job.end().await.unwrap_or_else(|error| report.warn(format!("{error:#}")))
        }
        // The Job starts another pod.
        Err(_) => {}
    }
    outcome
}

async fn pursue(
    management: &Management,
    etcd_endpoints: &[Endpoint],
    retrying: Retrying,
    options: &Options,
    report: &Report,
) -> Result<Outcome> {
    report.set("dryRun", options.dry_run);
    let (mut observer, chronicle) =
        (Observer::new(management, etcd_endpoints), &Chronicle::new(management, report));
    observer.trusts_unsigned_result = options.trusts_unsigned_result;
    let attendant = &Attendant::new(management, chronicle);
    let mut run =
        Run { management, etcd_endpoints, observer, chronicle, attendant, options, report, changed: false };
    if options.give_up.is_some() {
        return run.give_up(retrying).await;
    }
    release::warn_if_untested(&management.client().0, report).await;
    if options.retry.is_some() {
        let end = run.advance(Goal::Retry(retrying)).await?;
        let outcome = run.conclude(end)?;
        if !options.wait {
            return Ok(outcome);
        }
    }
    let opening = Opening { wait: options.wait, drain: options.drain };
    if !options.wait {
        return run.open(opening).await;
    }
    let outcome = tokio::select! {
        outcome = run.open(opening) => outcome?,
        never = attendant.attend() => match never {},
    };
    attendant.wind_up().await;
    Ok(outcome)
}

impl Run<'_> {
    async fn open(&mut self, opening: Opening) -> Result<Outcome> {
        let Options { wait, timeout, .. } = *self.options;
        let started = Instant::now();
        let mut last_said: Option<(String, Instant)> = None;
        loop {
            let round = async {
                self.retry_if_asked().await?;
                self.advance(Goal::Open(opening)).await
            };
            let (began, mut pause) = (Instant::now(), POLL_EVERY);
            let end = round.await;
            if matches!(&end, Ok(End::Await(refusal)) if refusal.is(DrainCheck::StrandedPod)) {
                pause = (began.elapsed() * 10).clamp(POLL_EVERY, JUDGE_PODS_AT_LEAST_EVERY);
            }
            let (obstacle, error) = match end {
                Ok(End::Await(refusal)) if wait => (refusal.observed.clone(), refusal.into()),
                Err(error) if wait && !transient::is_final(&error) => (text::causes(error.as_ref()), error),
                end => return self.conclude(end?),
            };
            if started.elapsed() >= timeout {
                self.report
                    .advise(format!("gave up after {}; run this again to go on", text::duration(timeout)));
                return Err(error);
            }
            if last_said.as_ref().is_none_or(|(said, at)| *said != obstacle || at.elapsed() >= REPEAT_EVERY) {
                tracing::info!("waiting: {obstacle}");
                last_said = Some((obstacle, Instant::now()));
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Here, and not beside the rounds, so that no twin is made meanwhile.
    async fn retry_if_asked(&mut self) -> Result<()> {
        if !self.options.wait {
            return Ok(());
        }
        let Some(asked) = self.attendant.retry_that_is_due().await? else { return Ok(()) };
        self.observer.forget_etcd();
        let outcome = match self.advance(Goal::Retry(Retrying::default())).await? {
            End::Await(refusal) | End::Refuse(refusal) => Err(refusal.to_string()),
            _ => Ok("the Machines that etcd does not need are gone".into()),
        };
        self.attendant.answer(&asked, outcome).await
    }

    async fn give_up(&mut self, retrying: Retrying) -> Result<Outcome> {
        let Self { management, etcd_endpoints, options, report, .. } = *self;
        match self.advance(Goal::GiveUp(retrying)).await? {
            // An earlier run has come further.
            End::Await(refusal) if refusal.is(Reason::ClusterMissing) => {
                give_up::require_only_leftovers(management, refusal).await?
            }
            end => _ = self.conclude(end)?,
        }
        give_up::clear_away(management, etcd_endpoints, options, retrying, report).await?;
        Ok(Outcome::Done)
    }

    /// Does all that can be done now.
    async fn advance(&mut self, goal: Goal) -> Result<End> {
        let Self { management, etcd_endpoints, chronicle, options, report, .. } = *self;
        loop {
            let mut sight = match management.observe().await? {
                Ok(objects) => Sight::of(objects),
                Err(missing) => return Ok(End::Await(missing)),
            };
            let mut plan = self.observer.plan(&mut sight, goal).await?;
            plan.advice_mut().for_each(|advice| management.fill_in_name(advice));
            let objects = &sight.objects;
            report.set("gate", plan.gate_state(objects));
            report.set("machines", objects.machine_names());
            if let Some(progress) = &sight.progress {
                report.set("progress", &progress.bulletin);
            }
            plan.warnings.iter().for_each(|warning| report.warn(warning));
            if options.wait && matches!(goal, Goal::Open(_)) {
                self.attendant.saw(&sight);
            }

            self.changed |= !plan.steps.is_empty();
            let etcd = LegacyEtcd::new(management, etcd_endpoints, objects);
            let Options { timeout, dry_run, .. } = *options;
            let executor = Executor { management, etcd, chronicle, objects, timeout, dry_run, report };
            if executor.follow(&plan.steps).await? == Followed::ToTheEnd {
                if options.wait && matches!(goal, Goal::Open(_)) {
                    chronicle.tell_of_standing(&objects.cluster, &plan).await;
                }
                self.describe(objects, &plan.end);
                return Ok(plan.end);
            }
        }
    }

    fn describe(&self, objects: &Objects, end: &End) {
        let Self { options, report, .. } = self;
        if matches!(end, End::Growing(_) | End::FullSize) && objects.gate().is_none() && !options.wait {
            report.say("The gate is open.");
        }
        match end {
            End::Growing(shortfall) => report
                .say(format!("So far {shortfall}. Run this again with --wait to follow it and release its Machines.")),
            End::FullSize => {
                report.say(format!("The control plane is at full size: {}.", text::list(objects.machine_names())))
            }
            End::Retried(machines) => self.describe_retry(objects, machines),
            End::RetryResumed(machine) => report.say(format!(
                "An earlier --retry deleted the Machine {machine}, so this run deletes none. If the new Machine has \
                 failed too, run --retry once more."
            )),
            End::Look(_) | End::Refuse(_) | End::Await(_) | End::GivenUp => {}
        }
    }

    fn describe_retry(&self, objects: &Objects, deleted: &[String]) {
        let Self { options, report, .. } = self;
        report.set("deletedMachine", deleted.first());
        report.set("deletedMachines", deleted);
        let next = match deleted.len() < objects.machines.len() {
            true => "The other Machines stay, and `open-gate --wait` goes on from there.",
            false => "The gate stays closed, and a new Machine will try again.",
        };
        if !options.dry_run {
            let plural = if deleted.len() == 1 { "" } else { "s" };
            report.say(format!("Deleted the Machine{plural} {}. {next}", text::list(deleted)));
        }
    }

    fn conclude(&self, end: End) -> Result<Outcome> {
        match end {
            End::Await(refusal) if self.options.dry_run && refusal.is(Reason::HandoffIncomplete) => {
                self.report.say(
                    "The cluster answers at its endpoint. The handoff is not complete, so the gate would stay closed.",
                );
                Ok(Outcome::Holding)
            }
            End::Await(refusal) | End::Refuse(refusal) => Err(refusal.into()),
            _ => Ok(if self.changed { Outcome::Done } else { Outcome::NothingToDo }),
        }
    }
}
