//! What the rules of one machine look at, and the questions that they share.

use crate::etcd::membership::Membership;
use crate::etcd::{MemberView, Status, View};
use crate::handoff::model::observation::{Evidence, Local, Observation, Policy, Probe, Shared};
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::{NewNode, Record, RecordVersion};
use crate::handoff::model::remedy;
use crate::handoff::model::step::{Goal, Plan};
use crate::handoff::model::wait::Wait;
use crate::rule;

rule::rules_for!(Plan);

pub struct Situation<'a> {
    pub goal: Goal,
    pub observation: &'a Observation,
    pub evidence: &'a Evidence,
    pub policy: &'a Policy,
    pub shared: &'a Shared,
    pub view: &'a View,
    pub local: Option<&'a Local>,
}

pub struct Handoff<'a> {
    pub record: &'a Record,
    pub version: RecordVersion,
}

impl Situation<'_> {
    pub fn probe(&self, probe: Probe) -> Rule<Result<(), String>> {
        self.observation.probes.get(&probe).cloned().ok_or(Plan::Look(probe))
    }

    /// Waits; once the deadline has passed, planning goes on.
    pub fn wait(&self, wait: Wait, detail: &str) -> Rule {
        if self.evidence.expired.contains_key(&wait) { Ok(()) } else { Err(Plan::Wait(wait, detail.into())) }
    }

    /// Waits; once the deadline has passed, refuses for lack of a safe quorum.
    pub fn wait_for_members<T>(&self, problem: &str) -> Rule<T> {
        self.wait(Wait::Members, problem)?;
        let ailments = crate::text::list(self.view.members.iter().filter_map(MemberView::ailment));
        let remove = remedy::remove_ailing(&self.view.members);
        let fix =
            format!("bring the members back, or remove one that is lost with {remove}; then run this again");
        Err(Plan::Refuse(Check::Quorum.refuse(format!("{problem}; unhealthy members: {ailments}"), fix)))
    }

    pub fn leader(&self) -> Rule<&Status> {
        self.membership().leader().map_or_else(|| self.wait_for_members("the leader does not answer"), Ok)
    }

    pub fn waives(&self, check: Check) -> bool {
        self.policy.waived.contains(&check)
    }

    /// The new node's member. A legacy member is never that, whatever its address.
    pub fn own_member(&self, record: &Record) -> Option<&MemberView> {
        self.member_at(&record.new_node).filter(|view| !record.legacy.has_member(view.member.id))
    }

    pub fn member_at(&self, node: &NewNode) -> Option<&MemberView> {
        self.view.members.iter().find(|view| node.owns(&view.member))
    }

    pub fn legacy_members<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a MemberView> + Clone {
        self.view.members.iter().filter(|view| record.legacy.has_member(view.member.id))
    }

    pub fn membership(&self) -> Membership<'_> {
        self.shared.membership()
    }
}
