//! What an observation would show after a step, so that `--dry-run` can ask the planner for the next.

use crate::etcd::Hashes;
use crate::etcd::{Member, MemberId, MemberView};
use crate::handoff::model::observation::{Evidence, Intent, Observation, Probe};
use crate::handoff::model::record::{Record, RecordVersion};
use crate::handoff::model::step::Step;

/// `draft` is the record that [`Step::WriteRecord`] would write.
pub fn assume_done(
    step: &Step,
    draft: Option<&Record>,
    observation: &mut Observation,
    evidence: &mut Evidence,
) {
    let Ok(shared) = &mut observation.etcd else { return };
    // By the next step, a member that trails under writes has caught up.
    shared.catch_up_index = shared.catch_up_index.map(|_| 0);
    let members = &mut shared.view.members;
    let mut satisfy = |probe| drop(observation.probes.insert(probe, Ok(())));
    match (step, &mut observation.local) {
        (Step::SaveSnapshot, _) => evidence.fresh_snapshot = true,
        (Step::WriteRecord, _) => shared.record = draft.cloned().map(|record| (record, RecordVersion(0))),
        (Step::StartGuardian, Some(local)) => local.guardian_running = true,
        // A dry run has not blocked kubeadm, as a real one would have.
        (Step::EditConfig, Some(local)) => (local.config_edited, local.kubeadm_blocked) = (true, true),
        (Step::AddLearner, Some(local)) => {
            let peer_urls = local.node.peer_urls.clone();
            let member = Member {
                id: MemberId(0),
                name: String::new(),
                peer_urls,
                client_urls: vec![],
                is_learner: true,
            };
            members.push(MemberView { member, status: Err("it has never started".into()) });
        }
        (Step::UnblockKubeadm, Some(local)) => local.kubeadm_blocked = false,
        (Step::Promote(_), _) => members.iter_mut().for_each(|view| view.member.is_learner = false),
        (Step::Hold, Some(local)) => local.intent = Intent::Hold,
        (Step::CleanKubeadmConfig, _) => satisfy(Probe::KubeadmConfigClean),
        (Step::CompareData, _) => {
            let by_member = members.iter().map(|view| (view.member.id, 0)).collect();
            evidence.hashes = Some(Hashes { revision: 0, by_member });
        }
        (Step::Enter(phase), _) => {
            shared.record.iter_mut().for_each(|(record, _)| record.phase = *phase);
            shared.retirers.clear();
            shared.guardian_signed_in = false;
        }
        (Step::MoveLeader { to, .. }, _) => {
            members
                .iter_mut()
                .flat_map(|view| &mut view.status)
                .for_each(|status| status.leader = Some(to.id));
        }
        (Step::RemoveMember(member), _) => members.retain(|view| view.member.id != member.id),
        (Step::PublishResult, _) => satisfy(Probe::ResultPublished),
        (Step::BeginAbort(_), Some(local)) => local.intent = Intent::Abort,
        (Step::DisarmAlarm(disarmed), _) => shared.alarms.retain(|alarm| alarm != disarmed),
        (Step::StopApiServer, Some(local)) => {
            local.api_server_in_service = false;
            satisfy(Probe::LocalApiClosed);
        }
        (Step::RestartApiServer, Some(local)) => local.api_server_set_aside = false,
        (Step::StopEtcd, Some(local)) => (local.etcd_in_place, local.etcd) = (false, None),
        (Step::RestoreObjects, _) => satisfy(Probe::ObjectsAsFound),
        (Step::DeleteRecord, _) => shared.record = None,
        (Step::Tidy(intent), Some(local)) => local.intent = *intent,
        (_, None) => {}
    }
}
