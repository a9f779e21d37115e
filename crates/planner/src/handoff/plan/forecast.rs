//! What would be observed after a step, so that `--dry-run` can ask the planner for the next.

use super::agents::Agents;
use crate::etcd::{Hashes, Member, MemberId, MemberView};
use crate::handoff::model::{
    Change, Driver, Intent, Local, Observation, Phase, Probe, Record, RunId, RunState, Step, StoredKeys,
    Trial, Wait, Warning,
};
use crate::stored_format::Stored;

/// `draft` is the record that [`Step::WriteRecord`] would write.
pub fn assume_done(
    step: &Step,
    draft: Option<&Record>,
    observation: &mut Observation,
    run: &mut RunState,
    id: RunId,
) {
    let Observation { now, etcd: Ok(etcd), local, answers } = observation else { return };
    let mut satisfy = |probes: &[Probe]| answers.extend(probes.iter().map(|probe| (*probe, Ok(()))));
    let (keys, members) = (&mut etcd.keys, &mut etcd.view.members);
    run.did(step, *now);
    // By the next step, a member that trails under writes has caught up.
    etcd.catch_up_index = etcd.catch_up_index.map(|_| 0);
    match step {
        Step::WriteRecord => keys.record = draft.cloned(),
        Step::Amend(change, _) => {
            etcd.alarms.clear();
            keys.record.iter_mut().for_each(|record| change.apply(record));
            if let Change::BeginSwitch(_) = change {
                run.considered.insert(Warning::Snapshots);
                satisfy(&[Probe::EndpointLeadsToAny]);
                agents_follow(keys);
            }
            if matches!(change, Change::Abort(_) | Change::LeavePlace(..) | Change::Undo(_)) {
                if keys.agents.iter().any(|agent| agent.retired_for.is_some()) {
                    satisfy(&[
                        Probe::LegacyApiServerIsReady,
                        Probe::EndpointLeadsElsewhere,
                        Probe::EndpointLeadsToLegacy,
                    ]);
                }
                satisfy(&[Probe::ArmedNodesServe]);
                agents_follow(keys);
                // What the other machines would do themselves is shown as done from here.
                keys.guardians.clear();
                run.expired.insert(Wait::SilentMachine, String::new());
            }
        }
        Step::Enter(phase) => {
            keys.record.iter_mut().for_each(|record| record.phase = *phase);
            agents_follow(keys);
            // No armed node has saved its snapshot yet, which is no cause for a warning.
            run.considered.insert(Warning::Snapshots);
            // A virtual IP follows the armed nodes.
            if *phase == Phase::Retiring && !keys.agents.is_empty() {
                satisfy(&[Probe::EndpointLeadsToAny]);
            }
        }
        Step::WriteRoster(roster) => keys.roster = Some(roster.clone()),
        Step::TakeAsLegacy(taken) => {
            keys.record.iter_mut().for_each(|it| it.legacy.members.extend_from_slice(taken))
        }
        Step::BecomeDriver => {
            keys.driver = Some((Driver { format: Driver::FORMAT, run: id, node: String::new() }, 0))
        }
        Step::Resign => keys.driver = None,
        Step::DeleteRecord => keys.record = None,
        Step::SaveSnapshot | Step::CompareData | Step::SaveAndCompare => {
            if *step != Step::CompareData {
                local.iter_mut().for_each(|local| local.snapshot_written = Some(*now));
            }
            if *step != Step::SaveSnapshot {
                let by_member = members.iter().map(|view| (view.member.id, 0)).collect();
                run.hashes = Some((*now, Hashes { revision: 0, by_member }));
            }
        }
        Step::TryApiServers(_) => run.trial = Some((*now, Trial::default())),
        Step::CreateProbes => {
            run.signs.created_probes(keys.version, Default::default());
            run.signs.assume_renewed();
        }
        Step::AddLearner => members.extend(local.iter().map(learner_of)),
        Step::Promote(_) => members.iter_mut().for_each(|view| view.member.is_learner = false),
        Step::MoveLeader { to, .. } => members
            .iter_mut()
            .flat_map(|view| &mut view.status)
            .for_each(|status| status.leader = Some(to.id)),
        Step::RemoveMember(member) => members.retain(|view| view.member.id != member.id),
        Step::DisarmAlarm(disarmed) => etcd.alarms.retain(|alarm| alarm != disarmed),
        Step::CleanKubeadmConfig => satisfy(&[Probe::KubeadmConfigClean]),
        Step::PublishResult => satisfy(&[Probe::ResultPublished]),
        Step::ClearAway(name) => {
            let places = keys.record.iter().flat_map(|record| &record.group.places);
            places.filter(|it| it.node.name == *name).for_each(|it| satisfy(&[Probe::NodeIsGone(it.claim)]));
            satisfy(&[Probe::OwnNodeIsGone]);
        }
        Step::RestoreObjects => satisfy(&[Probe::ObjectsAsFound]),
        on_this_machine => local.iter_mut().for_each(|local| assume_done_here(on_this_machine, local)),
    }
}

fn assume_done_here(step: &Step, local: &mut Local) {
    match step {
        Step::StartGuardian => local.guardian_running = true,
        // A dry run has not blocked kubeadm, as a real one would have.
        Step::EditConfig => (local.config_edited, local.kubeadm_blocked) = (true, true),
        Step::UnblockKubeadm => local.kubeadm_blocked = false,
        Step::Hold => local.intent = Intent::Hold,
        Step::BeginAbort(_) => local.intent = Intent::Abort,
        Step::StopApiServer | Step::RestartApiServer => {
            (local.api_server_in_service, local.api_server_set_aside) =
                (*step == Step::RestartApiServer, false)
        }
        Step::StopEtcd => (local.etcd_in_place, local.etcd) = (false, None),
        Step::StopOwnStandbys(_) => local.standbys.to_stop.clear(),
        Step::StartOwnStandbys(_) => local.standbys.stopped.clear(),
        Step::Tidy(intent) => local.intent = *intent,
        _ => {}
    }
}

fn agents_follow(keys: &mut StoredKeys) {
    for agent in &mut keys.agents {
        (agent.retired_for, agent.returned_for, agent.stopped_at) = (keys.version, keys.version, Some(0));
    }
}

fn learner_of(local: &Local) -> MemberView {
    let peer_urls = local.node.peer_urls.clone();
    let member =
        Member { id: MemberId(0), name: String::new(), peer_urls, client_urls: vec![], is_learner: true };
    MemberView { member, status: Err("it has never started".into()) }
}

/// The members and API servers that a dry run says would go.
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Departures {
    pub members: Vec<String>,
    /// By the names of their nodes.
    pub api_servers: Vec<String>,
    /// Nothing would stop these API servers.
    pub api_servers_without_etcd: Vec<String>,
}

/// `observation` is the one before the first of `steps`.
pub fn departures(steps: &[Step], observation: &Observation) -> Departures {
    let mut departures = Departures::default();
    let Some((etcd, record)) = observation.with_quorum().zip(observation.record()) else { return departures };
    let agents = Agents { etcd, record };
    for step in steps {
        if let Step::Amend(Change::BeginSwitch(_), _) = step {
            departures.api_servers = agents.signed_in().map(|agent| agent.node.clone()).collect();
        }
        let Step::RemoveMember(member) = step else { continue };
        departures.members.push(member.to_string());
        if record.legacy.has_member(member.id) {
            departures.api_servers = agents.signed_in().map(|agent| agent.node.clone()).collect();
            departures.api_servers_without_etcd = agents.unarmed().into_iter().map(Into::into).collect();
        } else if !member.is_learner {
            departures.api_servers.extend(record.group.place_of(member).map(|place| place.node.name.clone()));
        }
    }
    departures
}
