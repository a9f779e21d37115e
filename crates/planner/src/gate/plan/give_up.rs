//! The first half of `open-gate --give-up`: deletes the Cluster, provided that etcd needs none of its Machines.

use super::machines::{Relation, relation};
use super::{Decision, Planner, Rule, require};
use crate::gate::{AtEndpoint, End, Keys, Machine, Step, refusals};
use crate::handoff::model::Phase;

/// The labels and annotations by which Argo CD and Flux know their objects.
const GITOPS_MARKS: [&str; 5] = [
    "app.kubernetes.io/instance",
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "kustomize.toolkit.fluxcd.io/name",
    "helm.toolkit.fluxcd.io/name",
];

impl Planner<'_> {
    pub(super) fn give_up(&mut self) -> Decision {
        let (cluster, machines) = (&self.objects.cluster, &self.objects.machines);
        let gate = self.gate()?.ok_or_else(refusals::too_late_to_give_up)?;
        if let AtEndpoint::Published(published) = self.endpoint()? {
            let is_earlier = self.objects.came_after(published.at)
                && machines.iter().all(|machine| relation(published, machine) == Relation::Earlier);
            require(is_earlier, refusals::handoff_complete(&published.node_names()))?;
        }
        match &self.etcd()?.keys {
            Ok(keys) => {
                self.has_no_handoff(keys)?;
                machines.iter().try_for_each(|machine| self.is_outside_etcd(machine, keys))?;
                // Any name will do: other runs leave admission closed while the gate is marked as given up.
                self.close_admission(machines.first().map_or(cluster.name(), Machine::name), keys);
            }
            Err(cause) => self.may_give_up_without_etcd(cause)?,
        }

        if GITOPS_MARKS.iter().any(|key| cluster.label(key).or(cluster.annotation(key)).is_some()) {
            let warning =
                "Argo CD or Flux seems to manage this Cluster, and creates it again unless it is suspended";
            self.warnings.push(warning.into());
        }
        self.steps.extend([Step::MarkAsGivenUp { gate: gate.id() }, Step::DeleteCluster]);
        self.steps.extend(machines.iter().filter(|it| it.has_our_hook()).map(Machine::id).map(Step::Release));
        self.steps.extend(machines.iter().map(Machine::id).map(Step::AwaitDeletion));
        self.steps.push(Step::DeleteFailureNotice);
        Err(End::GivenUp)
    }

    /// Checks the record even if no Machine exists, since someone may have deleted a member's Machine by hand.
    fn has_no_handoff(&self, keys: &Keys) -> Rule {
        let Some(record) = &keys.record else { return Ok(()) };
        require(record.phase == Phase::Complete, refusals::handoff_in_progress(record, "each Machine"))?;
        require(
            self.objects.came_after(record.started_at),
            refusals::handoff_complete(&record.first_machine.name),
        )
    }

    /// `--skip-check membership-unknown` is accepted only if the cluster's API answers and shows no handoff.
    fn may_give_up_without_etcd(&mut self, cause: &str) -> Rule {
        if let Some(progress) = self.seen.under_way() {
            return Err(refusals::not_aborted(progress.phase).into());
        }
        self.cannot_have_completed(cause)?;
        for machine in &self.objects.machines {
            self.is_no_member(machine)?;
            self.may_delete_without_etcd(machine, cause)?;
        }
        require(self.goal.without_etcd, refusals::etcd_unreachable(cause))?;
        self.warn_of_open_admission(cause);
        Ok(())
    }
}
