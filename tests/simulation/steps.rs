//! What each step does to the world.

use etcd_handoff::etcd::hash::Hashes;
use etcd_handoff::handoff::observation::{Evidence, Intent, Shared};
use etcd_handoff::handoff::plan::Step;
use etcd_handoff::handoff::record::{self, Legacy, Phase, Record};

use crate::etcd::{Answer, CLUSTER, require};
use crate::machine::{PEER_URL, new_node};
use crate::world::World;

/// `seen` is what the actor observed, which may be out of date by now.
pub fn execute(step: &Step, seen: &Shared, evidence: &mut Evidence, world: &mut World) -> Answer {
    let version = seen.record.as_ref().map(|(_, version)| *version);
    let mut intend = |intent| world.machine.state.iter_mut().for_each(|state| state.intent = intent);
    match step {
        Step::Hold => intend(Intent::Hold),
        Step::BeginAbort(_) => {
            intend(Intent::Abort);
            world.machine.blocked = true;
        }
        Step::Tidy(intent) => {
            intend(*intent);
            world.machine.guardian_installed = false;
        }
        Step::SaveSnapshot => {
            world.etcd.answers()?;
            (world.machine.has_fresh_snapshot, evidence.fresh_snapshot) = (true, true);
        }
        Step::WriteRecord => world.swap(version, Some(draft(seen, world)))?,
        Step::Enter(phase) => {
            world.swap(version, seen.record.clone().map(|(record, _)| Record { phase: *phase, ..record }))?;
        }
        Step::DeleteRecord => world.swap(version, None)?,
        Step::StartGuardian => world.machine.guardian_installed = true,
        Step::EditConfig => world.machine.config_edited = true,
        Step::UnblockKubeadm => world.machine.blocked = false,
        Step::AddLearner => world.etcd.add_learner(PEER_URL)?,
        Step::Promote(member) => world.etcd.promote(member.id)?,
        Step::MoveLeader { from, to } => world.etcd.move_leader(*from, to.id)?,
        Step::RemoveMember(member) => world.etcd.remove(member.id, world.strict)?,
        Step::CompareData => evidence.hashes = Some(compare(seen, world)?),
        Step::CleanKubeadmConfig => world.kubeadm_config_clean = true,
        Step::PublishResult => world.result_published = true,
        Step::DisarmAlarm(alarm) => world.etcd.alarms.retain(|raised| raised != alarm),
        Step::StopApiServer => (world.machine.api_manifest, world.machine.api_set_aside) = (false, true),
        Step::RestartApiServer => (world.machine.api_manifest, world.machine.api_set_aside) = (true, false),
        Step::StopEtcd => (world.machine.etcd_manifest, world.machine.data_of) = (false, None),
        Step::RestoreObjects => {
            require(world.legacy_api_serves(), "connection refused")?;
            (world.objects_changed, world.node_registered, world.kubeadm_config_clean) = (false, false, true);
        }
    }
    Ok(())
}

fn draft(seen: &Shared, world: &World) -> Record {
    Record {
        format: record::FORMAT,
        attempt: world.machine.state.expect("prekubeadm has saved its state").attempt,
        phase: Phase::Joining,
        cluster_id: CLUSTER,
        started_at: String::new(),
        new_node: new_node(),
        legacy: Legacy {
            members: seen.view.voters().map(|voter| voter.member.clone()).collect(),
            ..Legacy::default()
        },
        saved: Default::default(),
        verified_revision: None,
        snapshots: vec![],
        abort_reason: None,
    }
}

fn compare(seen: &Shared, world: &mut World) -> Result<Hashes, &'static str> {
    let hash =
        |id| world.etcd.server(id).filter(|server| server.up).map(|server| (id, u32::from(server.diverged)));
    let by_member = seen.view.voters().map(|voter| hash(voter.member.id)).collect::<Option<_>>();
    let hashes = Hashes { revision: 0, by_member: by_member.ok_or("connection refused")? };
    let own =
        world.own().map(|own| own.member.id).filter(|own| hashes.by_member.iter().any(|(id, _)| id == own));
    world.proven = own.filter(|_| hashes.are_equal()).or(world.proven);
    Ok(hashes)
}
