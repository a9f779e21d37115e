//! Takes the steps of a plan.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::adopted::Adopted;
use super::chronicle::{Chronicle, Happening};
use super::drain::evict::Drain;
use super::legacy_etcd::LegacyEtcd;
use super::machine::Machine;
use super::management::Management;
use super::sight::Objects;
use super::step::Step;
use super::twin::workshop::Workshop;
use super::{observe, placeholder};
use crate::capi::SecretPurpose;
use crate::capi::seat::errand;
use crate::handoff::cluster::config_map;
use crate::kube::uid_of;
use crate::progress::Wait;
use crate::report::Report;
use crate::{crash_point, text, transient};

pub struct Executor<'a> {
    pub management: &'a Management,
    pub etcd: LegacyEtcd<'a>,
    pub chronicle: &'a Chronicle<'a>,
    pub objects: &'a Objects,
    pub timeout: Duration,
    pub dry_run: bool,
    pub report: &'a Report,
}

/// How far a plan was followed.
#[derive(Debug, PartialEq, Eq)]
pub enum Followed {
    ToTheEnd,
    /// What it was based on has changed.
    Overtaken,
}

impl Executor<'_> {
    pub async fn follow(&self, steps: &[Step]) -> Result<Followed> {
        let mut closed_for = None;
        for step in steps {
            if let Step::DeleteGate { result, .. } = step {
                self.report.set("result", result);
            }
            if self.dry_run {
                self.report.say(format!("Would {step}."));
                continue;
            }
            tracing::info!("going to {step}");
            if let Step::CloseAdmission { machine, .. } = step {
                closed_for = Some(machine);
            }
            let taken = self.take(step).await;
            if let (Err(_), Some(machine)) = (&taken, closed_for) {
                self.report.advise(format!(
                    "admission may be closed, so that no handoff can begin; run this again to reopen it once \
                     the Machine {machine} is gone"
                ));
            }
            if taken? == Followed::Overtaken {
                return Ok(Followed::Overtaken);
            }
            self.chronicle.tell_of_step(&self.objects.cluster, step).await;
        }
        Ok(Followed::ToTheEnd)
    }

    async fn take(&self, step: &Step) -> Result<Followed> {
        let management = self.management;
        match step {
            Step::Protect(machine) => management.set_protection(machine, true).await?,
            Step::Release(machine) => {
                management.set_protection(machine, false).await?;
                crash_point::after("release-machine");
            }
            Step::Create { part, object } => Workshop(management).create(part, object).await?,
            Step::DiscardTwin { config, infrastructure } => {
                Workshop(management).discard(config, infrastructure).await?
            }
            Step::DeleteGate { gate, .. } => {
                management.delete_gate(gate).await?;
                self.report.set("gate", "open");
                crash_point::after("delete-gate");
            }
            Step::WakeControlPlane => management.wake(&self.objects.control_plane).await?,
            Step::DeleteNode(departure) | Step::ReplaceWorker(departure) => {
                let cluster = &self.objects.cluster;
                let adopted = &Adopted::of(management, cluster).await?;
                let nodes = async || {
                    let workers = observe::workers(management, self.objects).await?;
                    Ok((matches!(step, Step::DeleteNode(_)) || workers.has_room()).then_some(workers))
                };
                let tell = async |words: &str| self.chronicle.tell(cluster, Happening::Waiting, words).await;
                if !(Drain { adopted, departure, timeout: self.timeout }).run(nodes, tell).await? {
                    return Ok(Followed::Overtaken);
                }
            }
            Step::MarkAsGivenUp(gate) => {
                let mark = json!({placeholder::GIVEN_UP: text::joined(self.etcd.endpoints(), ",")});
                let patch = json!({"metadata": {"uid": uid_of(gate), "annotations": mark}});
                management.client().patch(&management.secret(SecretPurpose::Kubeconfig), &patch).await?;
                crash_point::after("mark-gate");
            }
            Step::DeleteCluster => {
                management.client().delete(&management.cluster(), uid_of(&self.objects.cluster)).await?;
                crash_point::after("delete-cluster");
            }
            Step::ForgetFailure => {
                if let Err(error) = self.forget_failure().await {
                    let name = config_map::FAILURE.name;
                    self.report.warn(format!(
                        "the legacy cluster may keep the ConfigMap kube-system/{name}: {error:#}"
                    ));
                }
            }
            Step::CloseAdmission { machine, seen } => {
                crash_point::after("judge-machine");
                if !self.etcd.close_admission(machine, *seen).await? {
                    return Ok(Followed::Overtaken);
                }
                crash_point::after("close-admission");
            }
            Step::DeleteMachine(machine) => {
                management.delete(machine).await?;
                self.report.set("deletedMachine", machine.name());
                crash_point::after("delete-machine");
            }
            Step::SkipCleanup(machine) => {
                management.skip_cleanup(machine).await?;
                crash_point::after("skip-cleanup");
            }
            Step::AwaitDeletion(machine) => {
                self.await_deletion(machine).await?;
                crash_point::after("machine-gone");
            }
            Step::OpenAdmission { machine } => self.etcd.open_admission(machine).await?,
        }
        Ok(Followed::ToTheEnd)
    }

    async fn forget_failure(&self) -> Result<()> {
        let adopted = Adopted::of(self.management, &self.objects.cluster).await?;
        adopted.ask(async |api| api.delete(&config_map::FAILURE.address(), None).await).await?;
        errand::sweep(&adopted).await
    }

    async fn await_deletion(&self, machine: &Machine) -> Result<()> {
        let mut wait = Wait::up_to(self.timeout);
        loop {
            match self.is_gone(machine).await {
                Ok(true) => return Ok(()),
                Err(error) if !transient::may_pass(&error) => return Err(error),
                Ok(false) | Err(_) => {
                    wait.pause(format_args!("the Machine {} to be gone", machine.name())).await?
                }
            }
        }
    }

    async fn is_gone(&self, machine: &Machine) -> Result<bool> {
        let found = self.management.find_machine(machine.name()).await?;
        let Some(found) = found.filter(|found| uid_of(&found.0) == uid_of(&machine.0)) else {
            return Ok(true);
        };
        // A `--wait` that saw the Machine before its deletion can have protected it since.
        if found.has_our_hook() {
            self.management.set_protection(&found, false).await?;
        }
        // So can KubeadmControlPlane, from its cache.
        if found.awaits_cleanup() && self.objects.machines.len() > 1 {
            self.management.skip_cleanup(&found).await?;
        }
        Ok(false)
    }
}
