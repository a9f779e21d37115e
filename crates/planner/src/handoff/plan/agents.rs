//! The legacy nodes' agents. A leased key says only which runs now, so the roster remembers which have run.

use crate::etcd::MemberId;
use crate::handoff::model::{AgentStatus, ArmedNode, EtcdState, LegacyNode, Record, Roster};
use crate::stored_format::Stored;

#[derive(Clone, Copy)]
pub struct Agents<'a> {
    pub etcd: &'a EtcdState,
    pub record: &'a Record,
}

impl<'a> Agents<'a> {
    /// The agents that are signed in, and whose API servers this handoff will stop.
    pub fn signed_in(self) -> impl Iterator<Item = &'a AgentStatus> {
        self.etcd
            .keys
            .agents
            .iter()
            .filter(move |agent| self.takes_part(agent.member) && !agent.is_outdated())
    }

    /// Whether the handoff will remove this member. It leaves one that joined later, and one that is gone already.
    fn takes_part(self, member: Option<MemberId>) -> bool {
        member.is_none_or(|id| self.record.legacy.has_member(id) && self.etcd.view.member(id).is_some())
    }

    fn listed(self) -> &'a [ArmedNode] {
        let roster = self.etcd.keys.roster.as_ref().filter(|roster| roster.attempt == self.record.attempt);
        roster.map_or(&[], |roster| &roster.nodes)
    }

    /// The roster with the agents that it lacks, if it lacks any.
    pub fn longer_roster(self) -> Option<Roster> {
        let listed = self.listed();
        // A node whose member was replaced is listed anew.
        let is_listed = |it: &AgentStatus| {
            listed.iter().any(|node| node.api_server == it.api_server && self.takes_part(node.member))
        };
        let unlisted = self.signed_in().filter(|it| !is_listed(it));
        let unlisted = unlisted.map(|it| ArmedNode {
            node: it.node.clone(),
            api_server: it.api_server,
            member: it.member,
        });
        let nodes: Vec<_> = listed.iter().cloned().chain(unlisted).collect();
        (nodes != listed).then_some(Roster { format: Roster::FORMAT, attempt: self.record.attempt, nodes })
    }

    /// The nodes on the roster that are not signed in, whatever the cause.
    pub fn vanished(self) -> Vec<&'a str> {
        let is_present =
            |node: &ArmedNode| self.etcd.keys.agents.iter().any(|it| it.api_server == node.api_server);
        let awaited = self.listed().iter().filter(|node| self.takes_part(node.member));
        awaited.filter(|node| !is_present(node)).map(|node| node.node.as_str()).collect()
    }

    /// The legacy control planes whose API servers nothing will stop.
    pub fn unarmed(self) -> Vec<&'a str> {
        let is_back = |it: &ArmedNode| {
            self.record
                .legacy
                .members
                .iter()
                .any(|member| member.name == it.node && self.takes_part(Some(member.id)))
        };
        let have_left = self.listed().iter().filter(|it| !self.takes_part(it.member) && !is_back(it));
        let have_left = have_left.map(|it| (&it.node, it.api_server));
        let armed: Vec<_> = self.signed_in().map(|it| (&it.node, it.api_server)).chain(have_left).collect();
        let is_armed = |node: &LegacyNode| {
            armed
                .iter()
                .any(|(name, api_server)| node.addresses.contains(&api_server.ip()) || **name == node.name)
        };
        self.record
            .legacy
            .nodes
            .iter()
            .filter(|node| !is_armed(node))
            .map(|node| node.name.as_str())
            .collect()
    }
}
