//! `open-gate`: lets KubeadmControlPlane into the cluster once the handoff is complete. In a handoff to
//! several machines it first creates all but one of them, as twins.
//!
//! `plan` decides, over the plain data of `sight` and `step`. `observe` and `execute` do the I/O.
//! Everything is observed afresh in each round, so a rerun picks up anywhere.

mod execute;
mod legacy_etcd;
mod legacy_nodes;
mod machine;
mod management;
mod observe;
mod patience;
pub(super) mod placeholder;
mod plan;
mod refusals;
mod sight;
mod step;
mod twin;
mod twin_refusals;

use std::time::{Duration, Instant};

use anyhow::Result;

use self::execute::{Executor, Followed};
use self::legacy_etcd::LegacyEtcd;
use self::management::Management;
use self::observe::Observer;
use self::plan::{Goal, Opening, Retrying};
use self::refusals::GateReason;
use self::sight::{Objects, Sight};
use self::step::End;
use super::{ClusterName, Reason};
use crate::etcd::Endpoint;
use crate::kube::{Access, KubeconfigFlags};
use crate::report::{Outcome, Report, UsageError};
use crate::{text, transient};

const POLL_EVERY: Duration = Duration::from_secs(2);
/// A hold can last for hours, so an unchanged obstacle is seldom repeated.
const REPEAT_EVERY: Duration = Duration::from_secs(300);

#[derive(Debug, Clone)]
pub struct Options {
    pub name: ClusterName,
    pub namespace: Option<String>,
    pub kubeconfig: KubeconfigFlags,
    pub wait: bool,
    pub timeout: Duration,
    pub retry: Option<Retry>,
    pub delete_legacy_nodes: bool,
    pub dry_run: bool,
}

#[derive(Debug, Clone)]
pub struct Retry {
    /// If empty, those in the prekubeadm hook.
    pub etcd_endpoints: Vec<String>,
    /// The operator vouches for an etcd that cannot be reached from here.
    pub without_etcd: bool,
}

struct Run<'a> {
    management: &'a Management,
    etcd_endpoints: &'a [Endpoint],
    observer: Observer<'a>,
    options: &'a Options,
    report: &'a Report,
    changed: bool,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let etcd_endpoints = &match options.retry.as_ref().filter(|retry| !retry.etcd_endpoints.is_empty()) {
        Some(retry) => {
            Endpoint::parse_arguments(&retry.etcd_endpoints).map_err(|error| UsageError(error.to_string()))?
        }
        None => Vec::new(),
    };
    let access = Access::find(&options.kubeconfig)?;
    let management = &Management::connect(access, &options.name, options.namespace.as_deref()).await?;
    report.set("dryRun", options.dry_run);
    let observer = Observer::new(management, etcd_endpoints);
    let mut run = Run { management, etcd_endpoints, observer, options, report, changed: false };
    if let Some(retry) = &options.retry {
        let end = run.advance(Goal::Retry(Retrying { without_etcd: retry.without_etcd })).await?;
        let outcome = run.conclude(end)?;
        if !options.wait {
            return Ok(outcome);
        }
    }
    run.open().await
}

impl Run<'_> {
    async fn open(&mut self) -> Result<Outcome> {
        let Options { wait, delete_legacy_nodes, timeout, .. } = *self.options;
        let started = Instant::now();
        let mut last_said: Option<(String, Instant)> = None;
        loop {
            let (obstacle, error) = match self
                .advance(Goal::Open(Opening { wait, delete_legacy_nodes }))
                .await
            {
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
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    /// Does all that can be done now.
    async fn advance(&mut self, goal: Goal) -> Result<End> {
        let Self { management, etcd_endpoints, options, report, .. } = *self;
        loop {
            let mut sight = match management.observe().await? {
                Ok(objects) => Sight::of(objects),
                Err(missing) => return Ok(End::Await(missing)),
            };
            let plan = self.observer.plan(&mut sight, goal).await?;
            let objects = &sight.objects;
            report.set("gate", gate_state(objects, &plan.end));
            report.set("machines", objects.machine_names());
            if let Some(progress) = &sight.progress {
                report.set("progress", &progress.bulletin);
            }
            plan.warnings.into_iter().for_each(|warning| report.warn(warning));

            self.changed |= !plan.steps.is_empty();
            let etcd = LegacyEtcd::new(management, etcd_endpoints, objects);
            let executor = Executor {
                management,
                etcd,
                objects,
                timeout: options.timeout,
                dry_run: options.dry_run,
                report,
            };
            if executor.follow(&plan.steps).await? == Followed::ToTheEnd {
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
            End::Look(_) | End::Refuse(_) | End::Await(_) => {}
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

fn gate_state(objects: &Objects, end: &End) -> &'static str {
    match end {
        End::Refuse(refusal) | End::Await(refusal) if refusal.is(GateReason::GateMissing) => "missing",
        _ if objects.gate().is_some() => "closed",
        _ => "open",
    }
}
