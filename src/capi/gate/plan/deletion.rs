//! Whether `--retry` or `--give-up` may delete a Machine, and the steps that do it.

use serde_json::Value;

use super::draft::{Draft, Rule, require};
use crate::capi::gate::machine::Machine;
use crate::capi::gate::sight::{AtEndpoint, Keys, Probe, created, is_younger, moment};
use crate::capi::gate::step::Step;
use crate::capi::gate::{refusals, twin_refusals};
use crate::handoff::model::record::{Phase, Record};
use crate::kube::{items, name_of};
use crate::rule::answer;

#[derive(Debug, Clone, Copy, Default)]
pub struct Retrying {
    /// The operator vouches for an etcd that cannot be reached from here.
    pub without_etcd: bool,
}

impl Draft<'_> {
    pub fn is_outside_etcd(&self, machine: &Machine) -> Rule {
        let etcd = self.etcd()?;
        let member = etcd.members.iter().find(|member| machine.runs_member(member));
        // The record exists from before the learner is added, whatever addresses the Machine shows.
        if let Ok(Keys { record: Some((record, _)), .. }) = &etcd.keys {
            require(record.phase == Phase::Complete, refusals::handoff_in_progress(record, machine.name()))?;
            let is_its_own = member.is_some_and(|member| record.new_node.owns(member));
            require(
                predates(record, machine) && !is_its_own,
                refusals::handoff_complete(&record.new_node.name),
            )?;
        }
        self.is_no_member(machine)
    }

    pub fn is_no_member(&self, machine: &Machine) -> Rule {
        let member = self.etcd()?.members.iter().find(|member| machine.runs_member(member));
        member.map_or(Ok(()), |member| answer(refusals::still_a_member(member, machine)))
    }

    /// `cause` says why etcd does not answer.
    pub fn endpoint_answers(&self, cause: &str) -> Rule {
        require(
            !matches!(self.endpoint()?, AtEndpoint::Unreachable(_)),
            twin_refusals::nothing_answers(cause),
        )
    }

    pub fn cannot_have_completed(&self, cause: &str) -> Rule {
        self.has_no_unsigned_result(cause)?;
        let doubt = "the last handoff went to machines with these names or addresses";
        require(!self.may_have_completed(), refusals::handoff_may_be_complete(cause, doubt))
    }

    fn has_no_unsigned_result(&self, cause: &str) -> Rule {
        let doubt = "the ConfigMap kube-system/etcd-handoff has an unsigned result, which may be an earlier release's";
        require(
            !matches!(self.endpoint()?, AtEndpoint::Unconfirmed),
            refusals::handoff_may_be_complete(cause, doubt),
        )
    }

    pub fn warn_of_open_admission(&mut self, cause: &str) {
        self.warnings.push(format!(
            "skipped the check of etcd's members, and left admission open, or closed if an abort has closed it; \
             `etcd-handoff abort --reopen` on a legacy control plane lets the next Machine in: {cause}"
        ));
    }

    pub fn may_do_without_etcd(&self, machine: &Machine, cause: &str, goal: Retrying) -> Rule {
        self.has_no_unsigned_result(cause)?;
        match self.endpoint()? {
            // Only the clocks say that this result is not the Machine's, which is too little to destroy it.
            AtEndpoint::Published(published) if published.heirs.iter().any(|heir| heir.is(machine)) => {
                let doubt = format!(
                    "the last handoff went to a machine with the name or address of {}",
                    machine.name()
                );
                answer(refusals::handoff_may_be_complete(cause, &doubt))
            }
            AtEndpoint::Unreachable(_) => {
                let doubt = "the control-plane endpoint does not answer either";
                require(goal.without_etcd, refusals::handoff_may_be_complete(cause, doubt))
            }
            _ => {
                self.has_no_node(machine, cause)?;
                require(goal.without_etcd, refusals::etcd_unreachable(cause))
            }
        }
    }

    /// A handoff to one machine shows in the API only by its Node, which an abort deletes.
    fn has_no_node(&self, machine: &Machine, cause: &str) -> Rule {
        let is_its = |node: &&Value| {
            let mut addresses =
                items(&node["status"]["addresses"]).iter().map(|it| it["address"].as_str()?.parse().ok());
            let has_its_name =
                machine.is_at(name_of(node), None) || addresses.any(|it| machine.is_at(name_of(node), it));
            machine.shares_provider_id(node) || (has_its_name && !is_younger(&machine.0, created(node)))
        };
        let found = self.sight.workers.as_ref().ok_or(Probe::Workers)?.nodes.iter().find(is_its);
        found.map_or(Ok(()), |node| answer(refusals::has_a_node(machine, node, cause)))
    }

    /// In this order, a `--wait` that still runs elsewhere does not protect the Machine again.
    pub fn delete(&mut self, machine: &Machine) {
        self.steps.push(Step::DeleteMachine(machine.clone()));
        self.steps.extend(machine.has_our_hook().then(|| Step::Release(machine.clone())));
    }
}

fn predates(record: &Record, machine: &Machine) -> bool {
    is_younger(&machine.0, moment(&record.started_at))
}
