//! Where this control plane stands in a handoff. An address can pass to a successor, so its member's ID decides.

use crate::etcd::{Member, MemberId, View};
use crate::handoff::model::{
    ControlPlane, EtcdState, LegacyNode, NodeEnding, NodeNext, NodeObservation, NodeProbe, NodeRunState,
    NodeStep, Phase, PublishedResult, Record,
};
use crate::rule::{self, answer};

rule::rules_for!(NodeNext);

pub struct NodeContext<'a> {
    pub observation: &'a NodeObservation,
    pub node: &'a ControlPlane,
    pub run: &'a NodeRunState,
}

pub enum Role<'a> {
    /// No handoff takes its etcd.
    Uninvolved(&'a EtcdState),
    /// A handoff is about to take its etcd.
    Legacy(&'a EtcdState, &'a Record),
    /// A handoff has removed its etcd.
    Removed,
    /// etcd does not answer, for this cause.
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

impl<'a> NodeContext<'a> {
    pub fn role(&self) -> Rule<Role<'a>> {
        let etcd = match &self.observation.etcd {
            Ok(etcd) => etcd,
            // After a reboot this node may know only members that are gone.
            Err(_) if self.is_named_in_the_result()? => return Ok(Role::Removed),
            Err(no_quorum) => return Ok(Role::Unknown(&no_quorum.cause)),
        };
        // This node has left before, in a handoff whose record may be gone.
        if self.node.etcd_set_aside && !self.has_etcd_in(&etcd.view) {
            return Ok(Role::Removed);
        }
        let Some(record) = &etcd.keys.record else { return Ok(Role::Uninvolved(etcd)) };
        let (view, legacy, is_over) = (&etcd.view, &record.legacy, record.phase == Phase::Complete);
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
            (true, true) => Role::Removed,
            (true, false) if !is_over => Role::Legacy(etcd, record),
            _ => Role::Uninvolved(etcd),
        })
    }

    fn is_named_in_the_result(&self) -> Rule<bool> {
        let published =
            self.observation.published.as_ref().ok_or(NodeNext::Ask(NodeProbe::PublishedResult))?;
        Ok(published.as_ref().filter(|it| super::details::counts(it, self.run)).is_some_and(
            |PublishedResult { result, .. }| match self.is_stacked() {
                // etcd bars a removed ID for good.
                true => result.removed_members.iter().any(|member| Some(member.id) == self.node.member),
                false => self.is_among(&result.legacy_nodes),
            },
        ))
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

    pub fn is_signed_in(&self, etcd: &EtcdState) -> bool {
        etcd.keys.agents.iter().any(|agent| agent.api_server == self.node.api_server)
    }

    /// Only a run that has seen the API server stop knows: an API server answers for a moment after its manifest has moved.
    pub fn has_stopped(&self) -> bool {
        self.run.stopped && !self.node.api_server_in_service
    }

    pub fn new_api_server(&self) -> Rule<&'a Result<(), String>> {
        self.observation.new_api_server.as_ref().ok_or(NodeNext::Ask(NodeProbe::NewApiServerReady))
    }

    /// Without its data, a retired etcd would found an empty cluster that the API servers accept.
    pub fn has_its_data(&self, otherwise: fn(String) -> NodeNext) -> Rule {
        let Some(directory) = &self.node.emptied else { return Ok(()) };
        answer(otherwise(format!(
            "{} holds no etcd data, so this node stays retired\n  fix: run `etcd-handoff recover --rejoin`; or, if etcd is lost, `recover --from-snapshot FILE`",
            directory.display()
        )))
    }

    /// Only for [`Role::Removed`].
    pub fn retire_for_good(&self) -> Decision {
        require(self.has_stopped(), NodeStep::StopServing)?;
        require(self.run.left, NodeStep::Leave)?;
        answer(NodeEnding::RetiredForGood)
    }
}
