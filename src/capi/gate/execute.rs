//! Executes the steps of a plan.

use anyhow::Result;
use clients::progress::Wait;
use clients::{clock, crash_point, transient};
use planner::gate::cluster_api::{CLEANUP_HOOK, PROTECTION};
use planner::gate::{GIVEN_UP_ANNOTATION, Id, NODE_ANNOTATION, OPENED_ANNOTATION, Objects, Step};
use planner::text;
use serde_json::json;

use super::etcd::Etcd;
use super::run::Run;
use super::workload::WorkloadCluster;
use crate::capi::remote::request;
use crate::handoff::cluster::config_map::FAILURE;

impl Run<'_> {
    /// Returns `false`, and skips the remaining steps, if the state that the plan was based on has changed.
    pub async fn execute(&self, steps: &[Step], objects: &Objects) -> Result<bool> {
        let mut closed_for = None;
        for step in steps {
            match step {
                Step::DeleteGate { result, .. } => self.report.set("result", result),
                Step::CloseAdmission { machine, .. } => closed_for = Some(machine),
                _ => {}
            }
            if self.options.dry_run {
                self.report.say(format!("Would {step}."));
                continue;
            }
            tracing::info!("going to {step}");
            let still_holds = self.execute_step(step, objects).await;
            if let (Err(_), Some(machine)) = (&still_holds, closed_for) {
                self.report.advise(format!(
                    "admission may be closed, so that no handoff can begin; run this again to reopen it once \
                     the Machine {machine} is gone"
                ));
            }
            if !still_holds? {
                return Ok(false);
            }
            self.events.step(&objects.cluster, step).await;
        }
        Ok(true)
    }

    async fn execute_step(&self, step: &Step, objects: &Objects) -> Result<bool> {
        let (management, client) = (self.management, &self.management.client);
        let etcd = Etcd::legacy(management, &self.observer.etcd_endpoints, objects);
        match step {
            Step::Protect(machine) => self.set_protection(machine, true).await?,
            Step::Release(machine) => {
                self.set_protection(machine, false).await?;
                crash_point::after("release-machine");
            }
            Step::NoteNode { machine, node } => {
                management.annotate_machine(machine, json!({NODE_ANNOTATION: node})).await?
            }
            Step::Create { part, name, object } => {
                management.create_twin_part(objects, part, name, object.clone()).await?
            }
            Step::DiscardTwin(config) => management.discard_twin(objects, config).await?,
            Step::DeleteGate { gate, .. } => {
                client.delete(&management.secrets().named(&gate.name), &gate.uid).await?;
                self.report.set("gate", "open");
                crash_point::after("delete-gate");
            }
            Step::WakeControlPlane => {
                management
                    .annotate_control_plane(objects, json!({OPENED_ANNOTATION: clock::timestamp()}))
                    .await?
            }
            Step::Drain(drain) => return self.drain(&objects.cluster, drain).await,
            Step::MakeWorker(node) => self.make_worker(&objects.cluster, node).await?,
            Step::CloseAdmission { machine, seen } => {
                crash_point::after("judge-machine");
                if !etcd.close_admission(machine, *seen).await? {
                    return Ok(false);
                }
                crash_point::after("close-admission");
            }
            Step::OpenAdmission { machine } => etcd.open_admission(machine).await?,
            Step::DeleteMachine(machine) => {
                management.delete_own(&management.machines().named(&machine.name), &machine.uid).await?;
                self.report.set("deletedMachine", &machine.name);
                crash_point::after("delete-machine");
            }
            Step::SkipCleanup(machine) => {
                management.annotate_machine(machine, json!({CLEANUP_HOOK: null})).await?;
                crash_point::after("skip-cleanup");
            }
            Step::AwaitDeletion(machine) => {
                let mut wait = Wait::up_to(self.options.timeout);
                let passing = |error| if transient::may_pass(&error) { Ok(false) } else { Err(error) };
                while !self.is_gone(machine, objects).await.or_else(passing)? {
                    wait.pause(format_args!("the Machine {machine} to be gone")).await?;
                }
                crash_point::after("machine-gone");
            }
            Step::MarkAsGivenUp { gate } => {
                let annotations = json!({GIVEN_UP_ANNOTATION: text::joined(&etcd.endpoints, ",")});
                let patch = json!({"metadata": {"uid": gate.uid, "annotations": annotations}});
                client.patch(&management.secrets().named(&gate.name), &patch).await?;
                crash_point::after("mark-gate");
            }
            Step::DeleteCluster => {
                client.delete(&management.cluster_address(), objects.cluster.uid()).await?;
                crash_point::after("delete-cluster");
            }
            Step::DeleteFailureNotice => {
                if let Err(error) = self.delete_failure_notice(objects).await {
                    let name = FAILURE.name;
                    self.report.warn(format!(
                        "the legacy cluster may keep the ConfigMap kube-system/{name}: {error:#}"
                    ));
                }
            }
        }
        Ok(true)
    }

    async fn set_protection(&self, machine: &Id, on: bool) -> Result<()> {
        let annotations = PROTECTION.into_iter().map(|key| (key, on.then_some("etcd-handoff"))).collect();
        self.management.annotate_machine(machine, annotations).await
    }

    async fn delete_failure_notice(&self, objects: &Objects) -> Result<()> {
        let workload = WorkloadCluster::of(self.management, &objects.cluster).await?;
        workload.ask(async |api| api.delete(&FAILURE.address(), None).await).await?;
        request::delete_all(&workload).await
    }

    /// Whether the Machine is gone. If not, removes the hooks that were added again since its deletion.
    async fn is_gone(&self, machine: &Id, objects: &Objects) -> Result<bool> {
        let found = self.management.machine(&machine.name).await?;
        let Some(found) = found.filter(|found| found.uid() == machine.uid) else { return Ok(true) };
        // A `--wait` that saw the Machine before its deletion can have protected it since.
        if found.has_our_hook() {
            self.set_protection(machine, false).await?;
        }
        // KubeadmControlPlane can add its hook again from a stale cache.
        if found.annotation(CLEANUP_HOOK).is_some() && objects.machines.len() > 1 {
            self.management.annotate_machine(machine, json!({CLEANUP_HOOK: null})).await?;
        }
        Ok(false)
    }
}
