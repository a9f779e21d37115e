//! Where this control plane stands in a handoff. An address can pass to a successor, so its member's ID decides.

use crate::etcd::{Member, MemberId, View};
use crate::handoff::model::legacy_node::{
    ControlPlane, NodeAction, NodeEnding, NodeFacts, NodeNext, NodeProgress, NodeQuestion,
};
use crate::handoff::model::observation::Shared;
use crate::handoff::model::record::{Phase, Record};
use crate::handoff::model::result::LegacyNode;
use crate::rule::{self, answer};

rule::rules_for!(NodeNext);

pub struct Situation<'a> {
    pub facts: &'a NodeFacts,
    pub node: &'a ControlPlane,
    pub progress: &'a NodeProgress,
}

pub enum Standing<'a> {
    /// No handoff takes its etcd.
    Bystander(&'a Shared),
    /// One is about to.
    Legacy(&'a Shared, &'a Record),
    /// One has.
    Removed,
    /// With the cause.
    Unknown(&'a str),
}

/// The ID under which this node's member is known, or else that of the member at its address.
pub fn own_member(node: &ControlPlane, view: Option<&View>) -> Option<MemberId> {
    let at_its_address =
        || view?.members.iter().find(|view| is_at(node, &view.member)).map(|view| view.member.id);
    node.member.or_else(at_its_address)
}

fn is_at(node: &ControlPlane, member: &Member) -> bool {
    member.peer_urls.iter().any(|url| node.peer_urls.contains(url))
}

impl<'a> Situation<'a> {
    pub fn standing(&self) -> Rule<Standing<'a>> {
        let shared = match &self.facts.etcd {
            Ok(shared) => shared,
            // After a reboot this node may know only members that are gone.
            Err(_) if self.is_named_in_the_result()? => return Ok(Standing::Removed),
            Err(no_quorum) => return Ok(Standing::Unknown(&no_quorum.cause)),
        };
        // It has left before, in a handoff whose record may be gone.
        if self.node.etcd_set_aside && !self.has_etcd_in(&shared.view) {
            return Ok(Standing::Removed);
        }
        let Some((record, _)) = &shared.record else { return Ok(Standing::Bystander(shared)) };
        let (view, legacy, is_over) = (&shared.view, &record.legacy, record.phase == Phase::Complete);
        let (takes_part, has_lost_etcd) = if self.is_stacked() {
            let was_at_its_address = || legacy.members.iter().any(|member| is_at(self.node, member));
            let takes_part =
                own_member(self.node, Some(view)).map_or_else(was_at_its_address, |id| legacy.has_member(id));
            (takes_part, !self.has_etcd_in(view))
        } else {
            let is_named = legacy.api_servers.contains(&self.node.api_server) || self.is_among(&legacy.nodes);
            let are_gone = legacy.members.iter().all(|member| view.member(member.id).is_none());
            (is_named || !is_over, are_gone && (self.node.touched || !self.has_etcd_in(view)))
        };
        Ok(match (takes_part, has_lost_etcd) {
            (true, true) => Standing::Removed,
            (true, false) if !is_over => Standing::Legacy(shared, record),
            _ => Standing::Bystander(shared),
        })
    }

    fn is_named_in_the_result(&self) -> Rule<bool> {
        let published = self.facts.published.as_ref().ok_or(NodeNext::Look(NodeQuestion::PublishedResult))?;
        Ok(published.as_ref().is_some_and(|result| match self.is_stacked() {
            // etcd bars a removed ID for good.
            true => result.removed_members.iter().any(|member| Some(member.id) == self.node.member),
            false => self.is_among(&result.legacy_nodes),
        }))
    }

    pub fn is_stacked(&self) -> bool {
        !self.node.peer_urls.is_empty()
    }

    fn is_among(&self, nodes: &[LegacyNode]) -> bool {
        nodes.iter().any(|node| node.addresses.contains(&self.node.api_server.ip()))
    }

    /// Whether its own member is in `view`, or with external etcd, one that its API server uses.
    pub fn has_etcd_in(&self, view: &View) -> bool {
        view.members.iter().map(|view| &view.member).any(|member| match self.is_stacked() {
            true => Some(member.id) == self.node.member || is_at(self.node, member),
            false => member.client_urls.iter().any(|url| self.node.etcd_servers.contains(url)),
        })
    }

    pub fn is_signed_in(&self, shared: &Shared) -> bool {
        shared.retirers.iter().any(|retirer| retirer.api_server == self.node.api_server)
    }

    /// Only a run that has seen it stop knows: an API server answers for a moment after its manifest has moved.
    pub fn has_stopped(&self) -> bool {
        self.progress.stopped && !self.node.api_server_in_service
    }

    pub fn new_api_server(&self) -> Rule<&'a Result<(), String>> {
        self.facts.new_api_server.as_ref().ok_or(NodeNext::Look(NodeQuestion::NewApiServerReady))
    }

    /// Without it, a retired etcd would found an empty cluster that the API servers accept.
    pub fn has_its_data(&self, otherwise: fn(String) -> NodeNext) -> Rule {
        let Some(directory) = &self.node.emptied else { return Ok(()) };
        answer(otherwise(format!(
            "{} holds no etcd data, so this node stays retired\n  fix: restore a snapshot there, as the manual's recovery page shows",
            directory.display()
        )))
    }

    /// Only for [`Standing::Removed`].
    pub fn retire_for_good(&self) -> Decision {
        require(self.has_stopped(), NodeAction::StopServing)?;
        require(self.progress.left, NodeAction::Leave)?;
        answer(NodeEnding::RetiredForGood)
    }
}
