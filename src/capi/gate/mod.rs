//! `open-gate`: lets KubeadmControlPlane into the cluster once the handoff is complete.

mod legacy_nodes;
mod machine;
mod management;
pub(super) mod placeholder;
mod retry;

use std::time::{Duration, Instant};

use anyhow::Result;
use reqwest::StatusCode;
use serde_json::json;

use self::machine::Machine;
use self::management::{Management, Objects};
pub use self::retry::Retry;
use super::{ClusterName, Reason};
use crate::handoff::model::result::HandoffResult;
use crate::kube::{Access, ApiError, Client, KubeconfigFlags, Resource};
use crate::refusal::{Refusal, Refused};
use crate::report::{Outcome, Report};
use crate::{crash_point, text};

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

struct Run<'a> {
    management: Management,
    options: &'a Options,
    report: &'a Report,
    changed: bool,
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let access = Access::find(&options.kubeconfig)?;
    let management = Management::connect(access, &options.name, options.namespace.as_deref()).await?;
    report.set("dryRun", options.dry_run);
    if let Some(retry) = &options.retry {
        retry::replace_first_machine(&management, retry, options.dry_run, report).await?;
        if !options.wait {
            return Ok(Outcome::Done);
        }
    }

    let mut run = Run { management, options, report, changed: options.retry.is_some() };
    let started = Instant::now();
    let mut last_said: Option<(String, Instant)> = None;
    loop {
        let error = match run.advance().await {
            Ok(()) => return Ok(if run.changed { Outcome::Done } else { Outcome::NothingToDo }),
            Err(error) => error,
        };
        if options.dry_run && is_refusal(&error, Reason::HandoffIncomplete) {
            report.say("The cluster answers at its endpoint. The handoff is not complete, so the gate would stay closed.");
            return Ok(Outcome::Holding);
        }
        if !options.wait || !may_pass(&error) {
            return Err(error);
        }
        let obstacle = match error.downcast_ref::<Refused>() {
            Some(Refused(refusals)) => text::joined(refusals.iter().map(|refusal| &refusal.observed), "; "),
            None => text::causes(error.as_ref()),
        };
        if started.elapsed() >= options.timeout {
            report.advise(format!(
                "gave up after {}; run this again to go on",
                text::duration(options.timeout)
            ));
            return Err(error);
        }
        if last_said.as_ref().is_none_or(|(said, at)| *said != obstacle || at.elapsed() >= REPEAT_EVERY) {
            tracing::info!("waiting: {obstacle}");
            last_said = Some((obstacle, Instant::now()));
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}

fn is_refusal(error: &anyhow::Error, reason: Reason) -> bool {
    error.downcast_ref::<Refused>().is_some_and(|Refused(all)| all.iter().any(|refusal| refusal.is(reason)))
}

/// Whether waiting can help.
fn may_pass(error: &anyhow::Error) -> bool {
    let lasting = [Reason::ForeignSecret, Reason::OtherMachine];
    let forbidden = ApiError::status_of(error) == Some(StatusCode::FORBIDDEN);
    !forbidden && !lasting.into_iter().any(|reason| is_refusal(error, reason))
}

impl Run<'_> {
    /// Does all that can be done now. Everything is observed afresh, so a rerun picks up anywhere.
    async fn advance(&mut self) -> Result<()> {
        let objects = self.management.observe().await?;
        self.report.set("gate", if objects.gate.is_some() { "closed" } else { "open" });
        self.report.set("machines", objects.machines.iter().map(Machine::name).collect::<Vec<_>>());
        if objects.gate.is_some() {
            self.open(&objects).await?;
        } else if !self.options.wait {
            self.report.say("The gate is open.");
        }

        if let Some(shortfall) = objects.shortfall() {
            if self.options.wait || self.options.delete_legacy_nodes {
                let fix = "add --wait, and see `clusterctl describe cluster` if it does not grow";
                return Err(Refusal::new(Reason::NotFullSize, shortfall, fix).into());
            }
            self.report.say(format!(
                "So far {shortfall}. Run this again with --wait to follow it and release the first."
            ));
            return Ok(());
        }
        for machine in objects.machines.iter().filter(|machine| machine.has_our_hook()) {
            if self.will(&format!("release the Machine {}", machine.name())) {
                self.management.set_protection(machine, false).await?;
                crash_point::after("release-machine");
            }
        }
        if self.options.delete_legacy_nodes {
            let workload = self.management.workload(&objects).await?;
            let result = published_result(&workload).await?;
            for node in legacy_nodes::remaining(&workload, &result).await? {
                if self.will(&format!("drain and delete the Node {}", crate::kube::name_of(&node))) {
                    legacy_nodes::drain_and_delete(&workload, &node, self.options.timeout).await?;
                }
            }
        }
        self.report.say(format!(
            "The control plane is at full size: {}.",
            text::list(objects.machines.iter().map(Machine::name))
        ));
        Ok(())
    }

    async fn open(&mut self, objects: &Objects) -> Result<()> {
        let Some(gate) = &objects.gate else { return Ok(()) };
        let machine = first_machine(objects)?;
        if self.options.wait
            && !machine.is_protected()
            && self.will(&format!("protect the Machine {}", machine.name()))
        {
            self.management.set_protection(machine, true).await?;
        }
        if !self.options.wait && !machine.is_protected() {
            self.report.warn(format!(
                "the Machine {} is not protected from deletion; --wait sees to that",
                machine.name()
            ));
        }

        let workload = self.management.workload(objects).await?;
        let result = published_result(&workload).await?;
        let node = workload.get(&Resource::new("v1", "nodes").named(&result.node_name)).await?;
        let node = node.unwrap_or_else(|| json!({"metadata": {"name": result.node_name}}));
        if !machine.is_behind(&node, result.node_address) {
            return Err(other_machine(&result, machine).into());
        }
        if machine::provider_id(&node).is_none() {
            self.report.warn(format!(
                "the Node {} has no providerID yet, and the control plane cannot grow without one; if the provider \
                 does not set it now, run a cloud controller manager or set the kubelet's --provider-id",
                result.node_name
            ));
        }
        self.report.set("result", &result);
        if self.will(&format!(
            "open the gate: the handoff to {} completed at {}",
            result.node_name, result.completed_at
        )) {
            self.management.delete_gate(gate).await?;
            self.report.set("gate", "open");
            crash_point::after("delete-gate");
            self.management.wake(&objects.control_plane).await?;
        }
        Ok(())
    }

    /// Announces a change, and says whether to make it.
    fn will(&mut self, change: &str) -> bool {
        self.changed = true;
        if self.options.dry_run {
            self.report.say(format!("Would {change}."));
        } else {
            tracing::info!("going to {change}");
        }
        !self.options.dry_run
    }
}

fn first_machine(objects: &Objects) -> Result<&Machine, Refusal> {
    let staying: Vec<_> = objects.machines.iter().filter(|machine| !machine.is_deleting()).collect();
    match (staying.as_slice(), objects.machines.first()) {
        (&[only], _) => Ok(only),
        ([], None) => Err(Refusal::new(
            Reason::MachineMissing,
            "the control plane has no Machine yet",
            "add --wait, and see `clusterctl describe cluster` if none appears",
        )),
        ([], Some(leaving)) => Err(Refusal::new(
            Reason::MachineDeleting,
            format!("the Machine {} is being deleted", leaving.name()),
            "if its handoff began, run `etcd-handoff status` on a legacy control plane before anything else",
        )),
        _ => Err(Refusal::new(
            Reason::SeveralMachines,
            format!(
                "behind the gate there should be one Machine, not {}",
                text::list(staying.iter().map(|it| it.name()))
            ),
            "the gate was closed on a running cluster: delete its kubeconfig Secret by hand",
        )),
    }
}

async fn published_result(workload: &Client) -> Result<HandoffResult> {
    let endpoint = workload.access().server.origin().ascii_serialization();
    let config_map = workload.get(&HandoffResult::address()).await.map_err(|error| {
        let fix = "run this where the control-plane endpoint can be reached, and check that it has a backend";
        Refusal::new(
            Reason::EndpointUnreachable,
            format!("cannot read the result: {}", text::causes(error.as_ref())),
            fix,
        )
    })?;
    HandoffResult::from_config_map(&config_map.ok_or_else(|| {
        Refusal::new(
            Reason::HandoffIncomplete,
            format!("{endpoint} answers, but no handoff has completed there"),
            "add --wait; `etcd-handoff status` on the first machine shows where it stands, and `finish` ends a hold",
        )
    })?)
}

fn other_machine(result: &HandoffResult, machine: &Machine) -> Refusal {
    let observed = format!(
        "the handoff went to {} ({}), but the Machine is {} (addresses: {}; providerID: {})",
        result.node_name,
        result.node_address,
        machine.name(),
        text::list(machine.addresses()),
        machine::provider_id(&machine.0).unwrap_or("none"),
    );
    let fix = "KubeadmControlPlane would remove the member that holds the data; check the Cluster's name and \
               endpoint, and if these are one machine after all, delete the kubeconfig Secret by hand";
    Refusal::new(Reason::OtherMachine, observed, fix)
}
