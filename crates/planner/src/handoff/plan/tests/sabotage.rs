//! The planners with one rule taken out, to show that the simulation would notice.

use std::time::SystemTime;

use crate::etcd::MemberId;
use crate::handoff::model::{
    Change, Check, Command, EtcdState, Next, NodeCommand, NodeNext, NodeObservation, NodeRunState,
    Observation, Phase, Probe, Record, RunOptions, RunState, Size, Standby, Step, StoredKeys, Wait,
};
use crate::handoff::plan::{legacy_node, plan};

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
    RemoveWithoutSwitching,
    TrustEarlierRenewals,
    TrustAControllerThatWorks,
    TrustAControllerThatLeads,
    IgnoreApisAndMachines,
    TrustTheTrialFromBefore,
    ReturnWithoutTheAddress,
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
    pub fn plan(self, observation: &Observation, progress: &RunState, options: &RunOptions) -> Next {
        if self == Self::None {
            return plan(observation, progress, options);
        }
        let (mut observation, mut progress, mut options) =
            (observation.clone(), progress.clone(), options.clone());
        match self {
            Self::IgnoreUnknownMembers => _ = options.waived.0.insert(Check::UnknownMember),
            Self::AbortAllFromAnywhere if options.command == Command::AskToAbort => options.claim = None,
            Self::ForgetARefusedAbort => progress.outage = Default::default(),
            Self::RemoveWithoutSwitching => _ = options.waived.0.insert(Check::Retirement),
            Self::TrustEarlierRenewals => progress.signs.leases.retain(|subject, _| {
                Standby::CONTROLLERS.iter().any(|controller| controller.lease() == *subject)
            }),
            Self::TrustAControllerThatWorks => {
                let worked = progress.signs.probes.iter_mut().flat_map(|probes| probes.worked.values_mut());
                worked.for_each(|(at, _)| *at = SystemTime::UNIX_EPOCH)
            }
            Self::TrustAControllerThatLeads => {
                let done = (SystemTime::UNIX_EPOCH, None);
                progress
                    .signs
                    .probes
                    .iter_mut()
                    .for_each(|it| _ = it.worked.insert(Standby::KubeScheduler, done.clone()))
            }
            Self::IgnoreApisAndMachines => progress.signs.faults.clear(),
            Self::TrustTheTrialFromBefore if observation.record().is_some_and(|it| it.switch.is_some()) => {
                progress.trial.iter_mut().for_each(|(_, trial)| trial.failures.clear())
            }
            Self::ReturnWithoutTheAddress => {
                observation
                    .etcd
                    .iter_mut()
                    .flat_map(|it| &mut it.keys.record)
                    .flat_map(|it| &mut it.switch)
                    .for_each(|it| it.shares_the_address = false);
                observation.answers.insert(Probe::EndpointLeadsToLegacy, Ok(()));
            }
            _ => {}
        }
        if let Ok(shared) = &mut observation.etcd {
            let leader = shared.view.leader().cloned();
            let removing = shared.keys.record.as_mut().filter(|record| record.phase == Phase::Removing);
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
                (Self::TrustAnOldSnapshot, Some(_)) => progress.snapshots.push(observation.now),
                (Self::IgnoreAlarmsWhileRemoving, Some(_)) => shared.alarms.clear(),
                (Self::AbortWhileRemoving, Some(record)) if options.command == Command::Abort => {
                    record.phase = Phase::Retiring
                }
                (Self::ForgetVanishedNodes, _) => {
                    let is_present = |address| shared.keys.agents.iter().any(|it| it.api_server == address);
                    shared
                        .keys
                        .roster
                        .iter_mut()
                        .for_each(|roster| roster.nodes.retain(|it| is_present(it.api_server)));
                }
                (Self::SkipTheTrial, _) => {
                    progress.trial = Some((observation.now, Default::default()));
                    progress.tried = shared
                        .keys
                        .record
                        .iter()
                        .flat_map(|it| &it.group.places)
                        .map(|it| it.claim)
                        .collect();
                }
                _ => {}
            }
        }
        self.mislead_several(&mut observation, &mut progress);
        match (self, plan(&observation, &progress, &options), observation.with_quorum()) {
            (Self::SkipTheRestore, Next::Do(Step::RestoreObjects), Some(shared))
                if shared.keys.record.is_some() =>
            {
                Step::DeleteRecord.into()
            }
            (Self::RemoveTheLeader, Next::Do(Step::MoveLeader { from, .. }), Some(shared)) => {
                Step::RemoveMember(shared.view.member(from).expect("the leader is a member").member.clone())
                    .into()
            }
            (Self::OpenWithoutProofs, Next::Do(Step::BecomeDriver), _)
                if observation.record().is_some_and(|it| it.group.open < it.group.wanted.count()) =>
            {
                Step::Amend(Change::OpenPlaces, Vec::new()).into()
            }
            (Self::TryOnlyTheDriver, Next::Do(Step::TryApiServers(mut places)), _) => {
                places.retain(|it| options.claim.is_some_and(|own| own.id == it.claim));
                Step::TryApiServers(places).into()
            }
            (Self::AskTheBalancerForAnyMachine, Next::Ask(Probe::EndpointLeadsToEvery), _) => {
                Next::Ask(Probe::EndpointLeadsToAny)
            }
            (_, next, _) => next,
        }
    }

    fn mislead_several(self, observation: &mut Observation, progress: &mut RunState) {
        let Ok(EtcdState {
            keys: StoredKeys { record: Some(Record { group, legacy, phase, .. }), agents, .. },
            ..
        }) = &mut observation.etcd
        else {
            return;
        };
        match self {
            Self::RemoveBeforeAllHaveJoined if group.in_transit().is_none() => {
                (group.wanted, group.open) = (Size(group.places.len() as u8), 0)
            }
            Self::LeaveBeforeTheLegacyNodesServe if *phase == Phase::Aborting => {
                agents.clear();
                observation
                    .answers
                    .extend([Probe::ArmedNodesServe, Probe::AnyApiServerIsReady].map(|it| (it, Ok(()))));
                observation.answers.extend(
                    [Probe::LegacyApiServerIsReady, Probe::EndpointLeadsElsewhere].map(|it| (it, Ok(()))),
                );
            }
            Self::TryOnlyTheDriver => progress.tried = group.places.iter().map(|place| place.claim).collect(),
            Self::AskTheBalancerForAnyMachine => {
                let any = observation.answers.get(&Probe::EndpointLeadsToAny).cloned();
                observation.answers.extend(any.map(|answer| (Probe::EndpointLeadsToEvery, answer)));
            }
            Self::ExcuseUnarmedNodes => legacy.nodes.clear(),
            Self::TakeEveryOpenPlace => group.is_opened |= group.open == group.wanted.count(),
            Self::LingerAtATie => _ = progress.expired.remove(&Wait::Tie),
            _ => {}
        }
    }

    pub fn plan_node(
        self,
        command: NodeCommand,
        observation: &NodeObservation,
        progress: &NodeRunState,
        wants_snapshot: bool,
    ) -> NodeNext {
        if self == Self::None {
            return legacy_node::plan(command, observation, progress, wants_snapshot);
        }
        let (mut observation, mut progress) = (observation.clone(), progress.clone());
        match (self, &mut observation.etcd) {
            (Self::StopWithoutLooking, _) => observation.new_api_server = Some(Ok(())),
            (Self::RetireOutOfTurn, _) => (progress.has_turn, observation.turn) = (true, Some(Ok(()))),
            (Self::UndoWithoutCallingOff, _) => progress.called_off = true,
            (Self::KnowNodesByAddress, Ok(shared)) => {
                let legacy = shared.keys.record.iter().flat_map(|record| &record.legacy.members);
                let namesake = |id: &MemberId| shared.view.member(*id).is_none();
                let predecessor = legacy
                    .filter(|it| it.peer_urls == observation.node.peer_urls)
                    .map(|it| it.id)
                    .find(namesake);
                if predecessor.is_some() {
                    (observation.node.member, observation.node.peer_urls) =
                        (predecessor, vec![String::new()]);
                }
            }
            _ => {}
        }
        legacy_node::plan(command, &observation, &progress, wants_snapshot)
    }
}
