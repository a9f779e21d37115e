//! Whether etcd can do without a Machine. `--retry` and `--give-up` share these rules.
//!
//! A rule with a `cause` parameter applies when etcd does not answer, and `cause` is the error.

use super::{Planner, Rule, require};
use crate::etcd::Member;
use crate::gate::cluster_api::peer_addresses;
use crate::gate::{AtEndpoint, Keys, Machine, Node, Step, refusals};
use crate::handoff::model::Phase;

impl<'a> Planner<'a> {
    pub(super) fn is_outside_etcd(&self, machine: &Machine, keys: &Keys) -> Rule {
        // The record is written before the learner is added, so it is checked before the member list.
        if let Some(record) = &keys.record {
            require(record.phase == Phase::Complete, refusals::handoff_in_progress(record, machine.name()))?;
            let is_its_own = self.member_of(machine)?.is_some_and(|member| record.first_machine.owns(member));
            let is_earlier = machine.was_created_after(record.started_at) && !is_its_own;
            require(is_earlier, refusals::handoff_complete(&record.first_machine.name))?;
        }
        self.is_no_member(machine)
    }

    pub(super) fn is_no_member(&self, machine: &Machine) -> Rule {
        self.member_of(machine)?
            .map_or(Ok(()), |member| Err(refusals::still_a_member(member, machine).into()))
    }

    fn member_of(&self, machine: &Machine) -> Rule<Option<&'a Member>> {
        let runs =
            |it: &&Member| peer_addresses(&it.peer_urls).into_iter().any(|at| machine.is_at(&it.name, at));
        Ok(self.etcd()?.members.iter().find(runs))
    }

    /// If etcd does not answer, all Machines may be deleted only if the endpoint shows no handoff to any of them.
    pub(super) fn cannot_have_completed(&self, cause: &str) -> Rule {
        require(
            !matches!(self.endpoint()?, AtEndpoint::Unreachable { .. }),
            refusals::nothing_answers(cause),
        )?;
        self.has_no_unsigned_result(cause)?;
        let doubt = "the last handoff went to machines with these names or addresses";
        require(!self.may_have_completed(), refusals::handoff_may_be_complete(cause, doubt))
    }

    fn has_no_unsigned_result(&self, cause: &str) -> Rule {
        let doubt = "the ConfigMap kube-system/etcd-handoff has an unsigned result, which may be an earlier release's";
        let is_unconfirmed = matches!(self.endpoint()?, AtEndpoint::Unconfirmed);
        require(!is_unconfirmed, refusals::handoff_may_be_complete(cause, doubt))
    }

    pub(super) fn may_delete_without_etcd(&self, machine: &Machine, cause: &str) -> Rule {
        self.has_no_unsigned_result(cause)?;
        let doubtful = |doubt: &str| refusals::handoff_may_be_complete(cause, doubt);
        match self.endpoint()? {
            // Only timestamps suggest that this result is not the Machine's, which is too weak a reason to delete it.
            AtEndpoint::Published(published) if published.recipient_that_is(machine).is_some() => {
                let name = machine.name();
                Err(doubtful(&format!(
                    "the last handoff went to a machine with the name or address of {name}"
                ))
                .into())
            }
            AtEndpoint::Unreachable { .. } => {
                require(self.goal.without_etcd, doubtful("the control-plane endpoint does not answer either"))
            }
            _ => {
                self.has_no_node(machine, cause)?;
                require(self.goal.without_etcd, refusals::etcd_unreachable(cause))
            }
        }
    }

    /// A handoff to one machine has no progress ConfigMap. Its only trace in the API is the Node, until an abort.
    fn has_no_node(&self, machine: &Machine, cause: &str) -> Rule {
        let is_its = |node: &&Node| {
            let addresses = node.status.addresses.iter().flatten().map(|it| it.address.parse().ok());
            let looks_alike = addresses.chain([None]).any(|address| machine.is_at(node.name(), address));
            machine.shares_provider_id(node) || (looks_alike && !machine.was_created_after(node.created()))
        };
        let found = self.nodes()?.all.iter().find(is_its);
        found.map_or(Ok(()), |node| Err(refusals::has_a_node(machine, node, cause).into()))
    }

    /// Closes admission, because a machine that is still booting could join etcd until it is destroyed.
    pub(super) fn close_admission(&mut self, machine: &str, keys: &Keys) {
        let seen = keys.record.as_ref().map(|record| record.version);
        self.steps.push(Step::CloseAdmission { machine: machine.into(), seen });
    }

    pub(super) fn warn_of_open_admission(&mut self, cause: &str) {
        self.warnings.push(format!(
            "skipped the check of etcd's members, and left admission open, or closed if an abort has closed it; \
             `etcd-handoff abort --reopen` on a legacy control plane lets the next Machine in: {cause}"
        ));
    }
}
