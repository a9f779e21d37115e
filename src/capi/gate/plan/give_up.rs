//! `open-gate --give-up`, as far as the Cluster exists: it may go once etcd needs none of its Machines.

use super::deletion::Retrying;
use super::draft::{Decision, Draft, Rule, require};
use crate::capi::gate::sight::{Keys, moment};
use crate::capi::gate::step::{End, Step};
use crate::capi::gate::{refusals, twin_refusals};
use crate::handoff::model::record::Phase;
use crate::kube::name_of;
use crate::rule::answer;

/// Those by which Argo CD and Flux know their objects.
const GITOPS_MARKS: [&str; 5] = [
    "app.kubernetes.io/instance",
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "kustomize.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/name",
];

impl Draft<'_> {
    pub fn give_up(&mut self, goal: Retrying) -> Decision {
        let objects = &self.sight.objects;
        let gate = self.gate()?.ok_or_else(refusals::too_late_to_give_up)?;
        self.endpoint()?;
        if let Some(published) = self.sight.own_result() {
            return answer(refusals::handoff_complete(&published.node_names()));
        }
        objects.machines.iter().try_for_each(|machine| self.has_no_result(machine))?;
        match &self.etcd()?.keys {
            Ok(keys) => {
                self.has_no_handoff(keys)?;
                objects.machines.iter().try_for_each(|machine| self.is_outside_etcd(machine))?;
                // Whichever Machine this names, a run that sees the mark leaves admission closed.
                let machine = objects.machines.first().map_or(name_of(&objects.cluster), |it| it.name());
                self.steps.push(Step::CloseAdmission { machine: machine.into(), seen: keys.version() });
            }
            Err(cause) => self.may_give_up_without_etcd(cause, goal)?,
        }

        let metadata = &objects.cluster["metadata"];
        if GITOPS_MARKS
            .iter()
            .any(|key| metadata["labels"][key].is_string() || metadata["annotations"][key].is_string())
        {
            self.warnings.push(
                "Argo CD or Flux seems to manage this Cluster, and creates it again unless it is suspended"
                    .into(),
            );
        }
        self.steps.extend([Step::MarkAsGivenUp(gate.clone()), Step::DeleteCluster]);
        let machines = || objects.machines.iter().cloned();
        self.steps.extend(machines().filter(|machine| machine.has_our_hook()).map(Step::Release));
        self.steps.extend(machines().map(Step::AwaitDeletion).chain([Step::ForgetFailure]));
        Err(End::GivenUp)
    }

    /// The record is read even if there is no Machine, since someone may have deleted a member's by hand.
    fn has_no_handoff(&self, keys: &Keys) -> Rule {
        let Some((record, _)) = &keys.record else { return Ok(()) };
        require(record.phase == Phase::Complete, refusals::handoff_in_progress(record, "each Machine"))?;
        let is_earlier = self.sight.objects.came_after(moment(&record.started_at));
        require(is_earlier, refusals::handoff_complete(&record.new_node.name))
    }

    /// The operator's word counts only where the cluster answers, and shows no sign of a handoff.
    fn may_give_up_without_etcd(&mut self, cause: &str, goal: Retrying) -> Rule {
        self.endpoint_answers(cause)?;
        if let Some(bulletin) = self.bulletin() {
            return answer(twin_refusals::not_aborted(bulletin));
        }
        self.cannot_have_completed(cause)?;
        for machine in &self.sight.objects.machines {
            self.is_no_member(machine)?;
            self.may_do_without_etcd(machine, cause, goal)?;
        }
        require(goal.without_etcd, refusals::etcd_unreachable(cause))?;
        self.warn_of_open_admission(cause);
        Ok(())
    }
}
