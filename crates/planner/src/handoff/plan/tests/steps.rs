//! What each action of the handoff's loop does to the world.

use super::world::etcd::{Answer, CLUSTER, require};
use super::world::machine::Flaw;
use super::world::traffic::Ailment;
use super::world::{LEASE, World, time};
use crate::etcd::{Hashes, Snapshot};
use crate::handoff::model::{
    Baseline, Change, Driver, EtcdState, FailedMachine, Group, Intent, Legacy, LegacyNode, Observation,
    Phase, Place, Record, RunOptions, RunState, SnapshotCopy, Standby, Step, Trial,
};
use crate::handoff::plan::details;
use crate::stored_format::Stored;

pub fn snapshot_at(tick: u64) -> Snapshot {
    Snapshot { path: format!("snapshot-{tick}.db").into(), bytes: 0, sha256: String::new(), revision: 0 }
}

pub struct Effects<'a> {
    pub world: &'a mut World,
    /// What the actor observed, which may be out of date by now.
    pub observation: &'a Observation,
    pub seen: &'a EtcdState,
    pub progress: &'a mut RunState,
    pub options: &'a RunOptions,
}

impl Effects<'_> {
    pub fn of(&mut self, action: &Step) -> Answer {
        let world = &mut *self.world;
        let now = time(world.etcd.now);
        match action {
            Step::WriteRoster(roster) => {
                world.etcd.takes_writes().and(world.require_version(self.seen.keys.version))?;
                world.keys.roster = Some(roster.clone());
            }
            Step::TakeAsLegacy(members) => {
                let mut record = self.observation.record().expect("it was seen").clone();
                record.legacy.adopt(members, &legacy_side(self.seen, world));
                self.swap(Some(record))?;
                self.world.declare_legacy(members);
            }
            Step::Amend(change, alarms) => {
                alarms.iter().try_for_each(|alarm| self.of_step(&Step::DisarmAlarm(*alarm)))?;
                self.amend(change)?
            }
            Step::BecomeDriver => {
                world.etcd.takes_writes().and(require(
                    world.keys.driver.is_none() || world.keys.driver == self.seen.keys.driver,
                    "another drives",
                ))?;
                let is_alone = self.observation.local.is_some() && !world.size.is_several();
                let node = if is_alone { world.machine.node().name } else { "a driver".into() };
                let driver = Driver { format: Driver::FORMAT, run: self.options.id, node };
                world.etcd.committed += 1;
                (world.keys.driver, world.driver_until) =
                    (Some((driver, world.etcd.committed as i64)), world.etcd.now + LEASE);
            }
            Step::Resign => _ = world.keys.driver.take_if(|(driver, _)| driver.run == self.options.id),
            Step::TryApiServers(places) => {
                let mut trials = Vec::new();
                for Place { node, .. } in places {
                    let machine =
                        world.machines().find(|it| it.address() == node.address).expect("it has a place");
                    require(world.api_answers(machine), "connection refused")?;
                    trials.push((node.name.as_str(), world.trial(machine)));
                }
                self.progress.trial = Some((now, Trial::of_all(trials)));
            }
            Step::CreateProbes => {
                require(world.legacy_api_answers() || world.new_api_answers(), "connection refused")?;
                world.etcd.takes_writes()?;
                let is_rejected = world.traffic.has(Ailment::ProbesRejected);
                world.traffic.probes = (!is_rejected).then(Default::default);
                let rejected =
                    Standby::CONTROLLERS.into_iter().filter(|_| is_rejected).map(|it| (it, "denied".into()));
                self.progress.signs.created_probes(self.seen.keys.version, rejected.collect());
            }
            Step::DeleteProbes => world.traffic.probes = None,
            Step::StopOwnStandbys(standbys) => world.machine.stopped.extend(standbys),
            Step::StartOwnStandbys(standbys) => world.machine.stopped.retain(|it| !standbys.contains(it)),
            Step::ClearAway(name) => {
                require(world.legacy_api_answers() || world.new_api_answers(), "connection refused")?;
                world
                    .machines_mut()
                    .filter(|it| it.node().name == *name)
                    .for_each(|it| it.node_registered = false);
            }
            step => self.of_step(step)?,
        }
        self.progress.did(action, now);
        Ok(())
    }

    /// Only if neither the record nor the driver has changed.
    fn swap(&mut self, record: Option<Record>) -> Answer {
        require(self.world.keys.driver == self.seen.keys.driver, "the driver has changed")?;
        self.world.swap(self.seen.keys.version, record)
    }

    fn require_admission(&self) -> Answer {
        require(self.world.keys.closed_admission == self.seen.keys.closed_admission, "admission has closed")
    }

    fn amend(&mut self, change: &Change) -> Answer {
        let mut record = details::proven(self.observation.record().expect("it was seen"), self.progress);
        let was_removing = record.phase == Phase::Removing;
        change.apply(&mut record);
        if let Change::ClaimPlace(_) = change {
            self.require_admission()?;
        }
        self.swap(Some(record))?;
        match change {
            Change::OpenPlaces => self.world.has_opened = true,
            Change::BeginSwitch(_) => self.note_promises(),
            // No abort brings back a legacy member that was removed.
            Change::Abort(_) if was_removing => {
                self.world.legacy.retain(|id| self.world.etcd.server(*id).is_some())
            }
            Change::ClaimPlace(place) => self.world.keys.failures.retain(|it| it.name != place.node.name),
            Change::FreePlace(place) => FailedMachine::in_place(place, String::new())
                .into_iter()
                .for_each(|it| self.world.note_failure(it)),
            _ => {}
        }
        Ok(())
    }

    fn note_promises(&mut self) {
        for node in &mut self.world.nodes {
            // A node that was reset since the observation is another one, at the same address.
            node.promised |= self.seen.keys.agents.iter().any(|agent| {
                agent.api_server == node.api_server() && agent.member.is_none_or(|id| Some(id) == node.member)
            });
        }
    }

    fn write_the_first_record(&mut self) -> Answer {
        self.require_admission()?;
        let record = draft(self.seen, self.world);
        let known = record.legacy.members.clone();
        let found = Baseline {
            takes_over_keepalived: false,
            kubeadm_runs: Vec::new(),
            format: Baseline::FORMAT,
            attempt: record.attempt,
            access_rules: Default::default(),
            earlier_record: self.observation.record().cloned(),
        };
        self.swap(Some(record))?;
        self.world.has_opened = false;
        self.world.keys.closed_admission.take_if(|(closed, _)| closed.aborted_attempt.is_some());
        self.world.declare_legacy(&known);
        (self.world.keys.found, self.world.keys.failures) = (Some(found), Vec::new());
        self.world.nodes.iter_mut().for_each(|node| node.promised = false);
        Ok(())
    }

    fn record_in(&self, phase: Phase) -> Record {
        let machine = &self.world.machine;
        let snapshot = machine
            .snapshot_written
            .map(|tick| SnapshotCopy { node: machine.node().name, snapshot: snapshot_at(tick) });
        let record = self.observation.record().expect("only a handoff has phases");
        details::record_in(phase, record, &self.seen.keys, self.progress, snapshot)
    }

    fn of_step(&mut self, step: &Step) -> Answer {
        let seen = self.seen;
        let result = match step {
            Step::PublishResult => {
                details::result_of(&self.record_in(Phase::Complete), &seen.view, String::new())
            }
            _ => None,
        };
        let world = &mut *self.world;
        let mut intend = |intent| world.machine.state.iter_mut().for_each(|state| state.intent = intent);
        match step {
            Step::Hold => intend(Intent::Hold),
            Step::BeginAbort(reason) => {
                intend(Intent::Abort);
                (world.machine.blocked, world.machine.abort_reason) = (true, Some(reason.clone()));
            }
            Step::Tidy(intent) => {
                intend(*intent);
                (world.machine.guardian_installed, world.machine.guardian_signed_in_until) = (false, 0);
            }
            Step::SaveSnapshot => {
                world.etcd.answers()?;
                world.machine.snapshot_written = Some(world.etcd.now);
            }
            Step::WriteRecord => self.write_the_first_record()?,
            Step::Enter(phase) => {
                self.swap(Some(self.record_in(*phase)))?;
                if *phase == Phase::Retiring {
                    self.note_promises();
                }
            }
            Step::DeleteRecord => {
                let record = seen.keys.record.as_ref().expect("it was seen");
                self.swap(details::record_after_abort(&seen.keys).cloned())?;
                if let Some(closed) = details::admission_after_abort(record) {
                    self.world.keys.closed_admission = Some((closed, self.world.etcd.committed as i64));
                }
            }
            Step::StartGuardian => world.machine.guardian_installed = true,
            Step::EditConfig => world.machine.config_edited = true,
            Step::UnblockKubeadm => world.machine.blocked = false,
            Step::AddLearner => world.etcd.add_learner(world.machine.host)?,
            Step::Promote(member) => world.etcd.promote(member.id)?,
            Step::MoveLeader { from, to } => {
                require(!world.machine.has(Flaw::LeadershipStays), "timed out")?;
                world.etcd.move_leader(*from, to.id)?
            }
            Step::RemoveMember(member) => world.etcd.remove(member.id, !world.lenient)?,
            Step::CompareData => self.progress.hashes = Some((time(world.etcd.now), compare(seen, world)?)),
            Step::SaveAndCompare => {
                world.etcd.answers()?;
                self.progress.hashes = Some((time(world.etcd.now), compare(seen, world)?));
                world.machine.snapshot_written = Some(world.etcd.now);
            }
            Step::CleanKubeadmConfig => world.kubeadm_config_dirty = false,
            Step::PublishResult => {
                world.etcd.takes_writes().and(require(world.new_api_answers(), "connection refused"))?;
                world.result = result;
            }
            Step::DisarmAlarm(alarm) => world.etcd.alarms.retain(|raised| raised != alarm),
            Step::StopApiServer => (world.machine.api_manifest, world.machine.api_set_aside) = (false, true),
            Step::RestartApiServer => {
                (world.machine.api_manifest, world.machine.api_set_aside) = (true, false)
            }
            Step::StopEtcd => {
                (world.machine.etcd_manifest, world.machine.data_of, world.machine.stopped) =
                    Default::default()
            }
            Step::RestoreObjects => {
                require(world.legacy_api_answers(), "connection refused").and(world.etcd.takes_writes())?;
                (world.objects_changed, world.kubeadm_config_dirty) = (false, false);
                // The record names one machine, and without it a machine has its own copy.
                let named = self
                    .observation
                    .record()
                    .filter(|it| {
                        self.observation.local.as_ref().is_none_or(|local| local.attempt == it.attempt)
                    })
                    .map_or(world.machine.address(), |it| it.new_node.address);
                world
                    .machines_mut()
                    .filter(|it| it.address() == named)
                    .for_each(|it| it.node_registered = false);
            }
            other => unreachable!("{other:?} has its effect above"),
        }
        Ok(())
    }
}

pub fn draft(seen: &EtcdState, world: &World) -> Record {
    let (state, legacy) =
        (world.machine.state.expect("prekubeadm has saved its state"), legacy_side(seen, world));
    Record {
        format: Record::FORMAT,
        attempt: state.attempt,
        group: Group::begin(state.claim, &world.machine.node(), legacy.members.len()),
        phase: Phase::Joining,
        cluster_id: CLUSTER,
        started_at: String::new(),
        new_node: world.machine.node(),
        legacy,
        saved: Default::default(),
        verified_revision: None,
        snapshots: vec![],
        abort_reason: None,
        switch: None,
        stopped: Default::default(),
    }
}

fn legacy_side(seen: &EtcdState, world: &World) -> Legacy {
    let nodes = world.nodes.iter().map(|node| LegacyNode {
        name: node.name.clone(),
        uid: String::new(),
        addresses: vec![node.api_server().ip()],
    });
    Legacy {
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
    }
}

fn compare(seen: &EtcdState, world: &mut World) -> Result<Hashes, &'static str> {
    let hash =
        |id| world.etcd.server(id).filter(|server| server.up).map(|server| (id, u32::from(server.diverged)));
    let healthy = seen.view.voters().filter(|voter| voter.is_healthy());
    let by_member = healthy.map(|voter| hash(voter.member.id)).collect::<Option<_>>();
    let hashes =
        Hashes { revision: world.etcd.committed as i64, by_member: by_member.ok_or("connection refused")? };
    world.comparisons.push((hashes.clone(), world.etcd.now));
    Ok(hashes)
}
