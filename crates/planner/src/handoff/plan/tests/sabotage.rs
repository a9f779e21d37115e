//! The planners with one rule taken out, to show that the simulation would notice.

use crate::etcd::MemberId;
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::{Command, Facts, Orders, Progress};
use crate::handoff::model::legacy_node::{NodeCommand, NodeFacts, NodeNext, NodeProgress};
use crate::handoff::model::next::{Action, Delay, Next, Question};
use crate::handoff::model::observation::Probe;
use crate::handoff::model::reason::Check;
use crate::handoff::model::record::Phase;
use crate::handoff::model::size::Size;
use crate::handoff::model::step::Step;
use crate::handoff::plan::{group, legacy_node};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sabotage {
    None,
    PromoteWithoutCatchingUp,
    IgnoreDeadMembers,
    RemoveTheLeader,
    TrustUnequalHashes,
    TrustAnOldSnapshot,
    IgnoreAlarmsWhileRemoving,
    SkipTheRestore,
    AbortWhileRemoving,
    ForgetVanishedNodes,
    SkipTheTrial,
    StopWithoutLooking,
    UndoWithoutCallingOff,
    KnowNodesByAddress,
    RetireOutOfTurn,
    // Of several machines
    RemoveBeforeAllHaveJoined,
    LeaveBeforeTheLegacyNodesServe,
    OpenWithoutProofs,
    TryOnlyTheDriver,
    AskTheBalancerForAnyMachine,
    ExcuseUnarmedNodes,
    LingerAtATie,
    IgnoreUnknownMembers,
    AbortAllFromAnywhere,
    ForgetARefusedAbort,
    TakeEveryOpenPlace,
}

/// A rule is taken out by showing the planner a world in which it always holds.
impl Sabotage {
    pub fn plan(self, facts: &Facts, progress: &Progress, orders: &Orders) -> Next {
        if self == Self::None {
            return group::plan(facts, progress, orders);
        }
        let (mut facts, mut progress, mut orders) = (facts.clone(), progress.clone(), orders.clone());
        match self {
            Self::IgnoreUnknownMembers => _ = orders.policy.waived.insert(Check::UnknownMember),
            Self::AbortAllFromAnywhere if orders.command == Command::AskToAbort => orders.seat = None,
            Self::ForgetARefusedAbort => progress.outage = Default::default(),
            _ => {}
        }
        if let Ok(shared) = &mut facts.observation.etcd {
            let leader = shared.view.leader().cloned();
            let removing = shared.record.as_mut().filter(|(record, _)| record.phase == Phase::Removing);
            match (self, removing) {
                (Self::PromoteWithoutCatchingUp, _) => shared.catch_up_index = Some(0),
                (Self::IgnoreDeadMembers, _) => {
                    let dead = shared
                        .view
                        .members
                        .iter_mut()
                        .filter(|it| it.status.is_err() && it.member.has_started());
                    dead.for_each(|dead| dead.status = leader.clone().ok_or_else(String::new));
                }
                (Self::TrustUnequalHashes, _) => progress
                    .hashes
                    .iter_mut()
                    .flat_map(|(_, it)| &mut it.by_member)
                    .for_each(|(_, hash)| *hash = 0),
                (Self::TrustAnOldSnapshot, Some(_)) => progress.snapshots.push(facts.now),
                (Self::IgnoreAlarmsWhileRemoving, Some(_)) => shared.alarms.clear(),
                (Self::AbortWhileRemoving, Some((record, _))) if orders.command == Command::Abort => {
                    record.phase = Phase::Retiring
                }
                (Self::ForgetVanishedNodes, _) => {
                    let is_present = |address| shared.retirers.iter().any(|it| it.api_server == address);
                    facts
                        .annex
                        .roster
                        .iter_mut()
                        .for_each(|roster| roster.nodes.retain(|it| is_present(it.api_server)));
                }
                (Self::SkipTheTrial, _) => progress.trial = Some((facts.now, Default::default())),
                _ => {}
            }
        }
        self.mislead_several(&mut facts, &mut progress);
        match (self, group::plan(&facts, &progress, &orders), facts.shared()) {
            (Self::SkipTheRestore, Next::Do(Action::Machine(Step::RestoreObjects)), Some(shared))
                if shared.record.is_some() =>
            {
                Step::DeleteRecord.into()
            }
            (
                Self::RemoveTheLeader,
                Next::Do(Action::Machine(Step::MoveLeader { from, .. })),
                Some(shared),
            ) => Step::RemoveMember(shared.view.member(from).expect("the leader is a member").member.clone())
                .into(),
            (Self::OpenWithoutProofs, Next::Do(Action::TakeLead), _)
                if facts.annex.group.as_ref().is_some_and(|it| it.open < it.wanted.count()) =>
            {
                Action::Amend(Change::OpenPlaces, Vec::new()).into()
            }
            (Self::TryOnlyTheDriver, Next::Do(Action::TryApiServers(_)), _) => Action::TryApiServer.into(),
            (Self::AskTheBalancerForAnyMachine, Next::Look(Question::EndpointLeadsToEvery), _) => {
                Next::Look(Question::EndpointLeadsToAny)
            }
            (_, next, _) => next,
        }
    }

    fn mislead_several(self, facts: &mut Facts, progress: &mut Progress) {
        let (Some(group), Ok(shared)) = (&mut facts.annex.group, &mut facts.observation.etcd) else { return };
        match self {
            Self::RemoveBeforeAllHaveJoined if group.in_transit().is_none() => {
                (group.wanted, group.open) = (Size(group.places.len() as u8), 0)
            }
            Self::LeaveBeforeTheLegacyNodesServe if group.places.iter().any(|it| it.leaving.is_some()) => {
                shared.retirers.clear();
                facts.answers.extend(
                    [Question::ArmedNodesServe, Question::AnotherApiServerIsReady].map(|it| (it, Ok(()))),
                );
                facts
                    .observation
                    .probes
                    .extend([Probe::LegacyApiReady, Probe::EndpointLeadsElsewhere].map(|it| (it, Ok(()))));
            }
            Self::TryOnlyTheDriver => progress.tried = group.places.iter().map(|place| place.claim).collect(),
            Self::AskTheBalancerForAnyMachine => {
                let any = facts.answers.get(&Question::EndpointLeadsToAny).cloned();
                facts.answers.extend(any.map(|answer| (Question::EndpointLeadsToEvery, answer)));
            }
            Self::ExcuseUnarmedNodes => {
                shared.record.iter_mut().for_each(|(record, _)| record.legacy.nodes.clear())
            }
            Self::TakeEveryOpenPlace => group.is_opened |= group.open == group.wanted.count(),
            Self::LingerAtATie => _ = progress.expired.remove(&Delay::Tie),
            _ => {}
        }
    }

    pub fn plan_node(
        self,
        command: NodeCommand,
        facts: &NodeFacts,
        progress: &NodeProgress,
        wants_snapshot: bool,
    ) -> NodeNext {
        if self == Self::None {
            return legacy_node::plan(command, facts, progress, wants_snapshot);
        }
        let (mut facts, mut progress) = (facts.clone(), progress.clone());
        match (self, &mut facts.etcd) {
            (Self::StopWithoutLooking, _) => facts.new_api_server = Some(Ok(())),
            (Self::RetireOutOfTurn, _) => (progress.has_turn, facts.turn) = (true, Some(Ok(()))),
            (Self::UndoWithoutCallingOff, _) => progress.called_off = true,
            (Self::KnowNodesByAddress, Ok(shared)) => {
                let legacy = shared.record.iter().flat_map(|(record, _)| &record.legacy.members);
                let namesake = |id: &MemberId| shared.view.member(*id).is_none();
                let predecessor =
                    legacy.filter(|it| it.peer_urls == facts.node.peer_urls).map(|it| it.id).find(namesake);
                if predecessor.is_some() {
                    (facts.node.member, facts.node.peer_urls) = (predecessor, vec![String::new()]);
                }
            }
            _ => {}
        }
        legacy_node::plan(command, &facts, &progress, wants_snapshot)
    }
}
