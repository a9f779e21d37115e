//! What each action of the handoff's loop does to the world.

use super::world::etcd::{Answer, CLUSTER, require};
use super::world::machine::Flaw;
use super::world::{World, time};
use crate::etcd::hash::Hashes;
use crate::etcd::snapshot::Snapshot;
use crate::handoff::model::annex::Found;
use crate::handoff::model::facts::Progress;
use crate::handoff::model::next::Action;
use crate::handoff::model::observation::{Intent, Shared};
use crate::handoff::model::reason::ClusterCheck;
use crate::handoff::model::record::{FORMAT, Legacy, Phase, Record};
use crate::handoff::model::result::{LegacyNode, SnapshotCopy};
use crate::handoff::model::step::Step;
use crate::handoff::plan::cluster::details::{self, OwnPart};

pub fn snapshot_at(tick: u64) -> Snapshot {
    Snapshot { path: format!("snapshot-{tick}.db").into(), bytes: 0, sha256: String::new(), revision: 0 }
}

pub struct Effects<'a> {
    pub world: &'a mut World,
    /// What the actor observed, which may be out of date by now.
    pub seen: &'a Shared,
    pub progress: &'a mut Progress,
    pub also_waived: &'a std::collections::BTreeSet<ClusterCheck>,
}

impl Effects<'_> {
    pub fn of(&mut self, action: &Action) -> Answer {
        let version = self.seen.record.as_ref().map(|(_, version)| *version);
        match action {
            Action::Machine(step) => self.of_step(step)?,
            Action::WriteRoster(roster) => {
                self.world.etcd.takes_writes().and(self.world.require_version(version))?;
                self.world.annex.roster = Some(roster.clone());
            }
            Action::TryApiServer => {
                require(self.world.new_api_answers(), "connection refused")?;
                self.progress.trial = Some((time(self.world.etcd.now), self.world.trial()));
            }
            Action::DisarmAndAbort(alarm) => {
                self.of_step(&Step::DisarmAlarm(*alarm))?;
                self.of_step(&Step::Enter(Phase::Aborting))?
            }
        }
        self.progress.did(action, time(self.world.etcd.now));
        Ok(())
    }

    fn record_in(&self, phase: Phase) -> Record {
        let machine = &self.world.machine;
        let snapshot = machine
            .snapshot_written
            .map(|tick| SnapshotCopy { node: machine.node().name, snapshot: snapshot_at(tick) });
        let (record, _) = self.seen.record.as_ref().expect("only a handoff has phases");
        details::record_in(phase, record, self.seen, self.progress, OwnPart { snapshot, abort_reason: None })
    }

    fn of_step(&mut self, step: &Step) -> Answer {
        let (seen, version) = (self.seen, self.seen.record.as_ref().map(|(_, version)| *version));
        let next_record = match step {
            Step::Enter(phase) => Some(self.record_in(*phase)),
            Step::PublishResult => Some(self.record_in(Phase::Complete)),
            _ => None,
        };
        let world = &mut *self.world;
        let mut intend = |intent| world.machine.state.iter_mut().for_each(|state| state.intent = intent);
        match step {
            Step::Hold => intend(Intent::Hold),
            Step::BeginAbort(_) => {
                intend(Intent::Abort);
                world.machine.blocked = true;
            }
            Step::Tidy(intent) => {
                intend(*intent);
                (world.machine.guardian_installed, world.machine.guardian_signed_in_until) = (false, 0);
            }
            Step::SaveSnapshot => {
                world.etcd.answers()?;
                world.machine.snapshot_written = Some(world.etcd.now);
            }
            Step::WriteRecord => {
                let is_admitted = world.annex.closed_admission.is_none()
                    || self.also_waived.contains(&ClusterCheck::AdmissionClosed);
                require(is_admitted, "admission has closed")?;
                let record = draft(seen, world);
                let earlier_record = seen
                    .record
                    .clone()
                    .map(|(record, _)| crate::handoff::model::group::FullRecord { record, group: None });
                let found = Found {
                    format: FORMAT,
                    attempt: record.attempt,
                    access_rules: Default::default(),
                    earlier_record,
                };
                world.swap(version, Some(record))?;
                world.annex.found = Some(found);
                world.nodes.iter_mut().for_each(|node| node.promised = false);
            }
            Step::Enter(phase) => {
                world.swap(version, next_record)?;
                for node in world.nodes.iter_mut().filter(|_| *phase == Phase::Retiring) {
                    node.promised |=
                        seen.retirers.iter().any(|retirer| retirer.api_server == node.api_server());
                }
            }
            Step::DeleteRecord => {
                let (record, _) = seen.record.as_ref().expect("it was seen");
                world.swap(
                    version,
                    details::record_after_abort(record, world.annex.found.as_ref())
                        .map(|it| it.record.clone()),
                )?
            }
            Step::StartGuardian => world.machine.guardian_installed = true,
            Step::EditConfig => world.machine.config_edited = true,
            Step::UnblockKubeadm => world.machine.blocked = false,
            Step::AddLearner => world.etcd.add_learner(&world.machine.node().peer_urls[0])?,
            Step::Promote(member) => world.etcd.promote(member.id)?,
            Step::MoveLeader { from, to } => {
                require(!world.machine.has(Flaw::LeadershipStays), "timed out")?;
                world.etcd.move_leader(*from, to.id)?
            }
            Step::RemoveMember(member) => world.etcd.remove(member.id, !world.lenient)?,
            Step::CompareData => self.progress.hashes = Some((time(world.etcd.now), compare(seen, world)?)),
            Step::CleanKubeadmConfig => world.kubeadm_config_dirty = false,
            Step::PublishResult => {
                world.etcd.takes_writes().and(require(world.new_api_answers(), "connection refused"))?;
                world.result = next_record
                    .zip(world.own())
                    .map(|(record, own)| details::result_of(&record, own.member.id, String::new()));
            }
            Step::DisarmAlarm(alarm) => world.etcd.alarms.retain(|raised| raised != alarm),
            Step::StopApiServer => (world.machine.api_manifest, world.machine.api_set_aside) = (false, true),
            Step::RestartApiServer => {
                (world.machine.api_manifest, world.machine.api_set_aside) = (true, false)
            }
            Step::StopEtcd => (world.machine.etcd_manifest, world.machine.data_of) = (false, None),
            Step::RestoreObjects => {
                require(world.legacy_api_answers(), "connection refused").and(world.etcd.takes_writes())?;
                (world.objects_changed, world.node_registered, world.kubeadm_config_dirty) =
                    (false, false, false);
            }
        }
        Ok(())
    }
}

pub fn draft(seen: &Shared, world: &World) -> Record {
    let nodes = world.nodes.iter().map(|node| LegacyNode {
        name: node.name.clone(),
        uid: String::new(),
        addresses: vec![node.api_server().ip()],
    });
    Record {
        format: FORMAT,
        attempt: world.machine.state.expect("prekubeadm has saved its state").attempt,
        phase: Phase::Joining,
        cluster_id: CLUSTER,
        started_at: String::new(),
        new_node: world.machine.node(),
        legacy: Legacy {
            members: seen.view.voters().map(|voter| voter.member.clone()).collect(),
            nodes: nodes.collect(),
            api_servers: world
                .nodes
                .iter()
                .filter(|node| !node.set_aside)
                .map(|node| node.api_server())
                .collect(),
            endpoint: Some(if world.endpoint_changes { "old:6443" } else { "api:6443" }.into()),
            has_workers: world.has_workers,
            etcd_prefix: String::new(),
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
    let healthy = seen.view.voters().filter(|voter| voter.is_healthy());
    let by_member = healthy.map(|voter| hash(voter.member.id)).collect::<Option<_>>();
    let hashes =
        Hashes { revision: world.etcd.committed as i64, by_member: by_member.ok_or("connection refused")? };
    world.comparisons.push((hashes.clone(), world.etcd.now));
    Ok(hashes)
}
