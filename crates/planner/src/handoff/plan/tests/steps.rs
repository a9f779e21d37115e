//! What each action of the handoff's loop does to the world.

use super::world::etcd::{Answer, CLUSTER, require};
use super::world::machine::Flaw;
use super::world::{LEASE, World, time};
use crate::etcd::Hashes;
use crate::etcd::Snapshot;
use crate::handoff::model::annex::Found;
use crate::handoff::model::change::Change;
use crate::handoff::model::facts::{Facts, Orders, Progress};
use crate::handoff::model::group::{self, Driver, FullRecord, Group};
use crate::handoff::model::next::Action;
use crate::handoff::model::observation::{Intent, Shared};
use crate::handoff::model::record::{FORMAT, Legacy, Phase, Record, RecordVersion};
use crate::handoff::model::result::{LegacyNode, SnapshotCopy};
use crate::handoff::model::step::Step;
use crate::handoff::model::trial::Trial;
use crate::handoff::plan::cluster::details::{self, OwnPart};

pub fn snapshot_at(tick: u64) -> Snapshot {
    Snapshot { path: format!("snapshot-{tick}.db").into(), bytes: 0, sha256: String::new(), revision: 0 }
}

fn version_of(seen: &Shared) -> Option<RecordVersion> {
    seen.record.as_ref().map(|(_, version)| *version)
}

pub struct Effects<'a> {
    pub world: &'a mut World,
    /// What the actor observed, which may be out of date by now.
    pub facts: &'a Facts,
    pub seen: &'a Shared,
    pub progress: &'a mut Progress,
    pub orders: &'a Orders,
}

impl Effects<'_> {
    pub fn of(&mut self, action: &Action) -> Answer {
        let world = &mut *self.world;
        let now = time(world.etcd.now);
        match action {
            Action::Machine(step) => self.of_step(step)?,
            Action::WriteRoster(roster) => {
                world.etcd.takes_writes().and(world.require_version(version_of(self.seen)))?;
                world.annex.roster = Some(roster.clone());
            }
            Action::TakeAsLegacy(members) => {
                let mut record = self.facts.record().expect("it was seen").clone();
                record.legacy.adopt(members, &legacy_side(self.seen, world));
                self.swap(Some(FullRecord { record, group: self.facts.annex.group.clone() }))?;
                self.world.declare_legacy(members);
            }
            Action::TryApiServer => {
                require(world.api_answers(&world.machine), "connection refused")?;
                self.progress.trial = Some((now, world.trial(&world.machine)));
            }
            Action::DisarmAndAbort(alarm) => {
                self.of_step(&Step::DisarmAlarm(*alarm))?;
                self.of_step(&Step::Enter(Phase::Aborting))?
            }
            Action::Amend(change, alarms) => {
                alarms.iter().try_for_each(|alarm| self.of_step(&Step::DisarmAlarm(*alarm)))?;
                self.amend(change)?
            }
            Action::TakeLead => {
                world.etcd.takes_writes().and(require(world.annex.driver.is_none(), "another drives"))?;
                let driver = Driver { format: group::FORMAT, run: self.orders.run, node: "a driver".into() };
                world.etcd.committed += 1;
                (world.annex.driver, world.driver_until) =
                    (Some((driver, world.etcd.committed as i64)), world.etcd.now + LEASE);
            }
            Action::Resign => _ = world.annex.driver.take_if(|(driver, _)| driver.run == self.orders.run),
            Action::TryApiServers(places) => {
                let mut all = Trial::default();
                for machine in places
                    .iter()
                    .filter_map(|place| world.machines().find(|it| it.address() == place.node.address))
                {
                    require(world.api_answers(machine), "connection refused")?;
                    all.absorb(&machine.node().name, world.trial(machine));
                }
                self.progress.trial = Some((now, all));
            }
            Action::ClearAway(name) => {
                require(world.legacy_api_answers() || world.new_api_answers(), "connection refused")?;
                world
                    .machines_mut()
                    .filter(|it| it.node().name == *name)
                    .for_each(|it| it.node_registered = false);
            }
        }
        self.progress.did(action, now);
        Ok(())
    }

    /// Only if neither the record nor the driver has changed.
    fn swap(&mut self, record: Option<FullRecord>) -> Answer {
        let is_guarded = self.facts.annex.group.is_some();
        require(!is_guarded || self.world.annex.driver == self.facts.annex.driver, "the driver has changed")?;
        self.world.swap(version_of(self.seen), record)
    }

    fn require_admission(&self) -> Answer {
        require(
            self.world.annex.closed_admission == self.facts.annex.closed_admission,
            "admission has closed",
        )
    }

    fn amend(&mut self, change: &Change) -> Answer {
        let (mut record, mut group) =
            self.facts.record().cloned().zip(self.facts.annex.group.clone()).expect("they were seen");
        change.apply(&mut record, &mut group);
        if let Change::ClaimPlace(_) = change {
            self.require_admission()?;
        }
        self.swap(Some(FullRecord { record, group: Some(group) }))?;
        match change {
            Change::OpenPlaces => self.world.has_opened = true,
            Change::ClaimPlace(place) => self.world.annex.failures.retain(|it| it.name != place.node.name),
            Change::FreePlace(place) => {
                place.as_failed(String::new()).into_iter().for_each(|it| self.world.note_failure(it))
            }
            _ => {}
        }
        Ok(())
    }

    fn write_the_first_record(&mut self) -> Answer {
        self.require_admission()?;
        let record = draft(self.seen, self.world);
        let known = record.legacy.members.clone();
        let earlier_record = self
            .facts
            .record()
            .map(|it| FullRecord { record: it.clone(), group: self.facts.annex.group.clone() });
        let found = Found {
            takes_over_keepalived: false,
            kubeadm_runs: Vec::new(),
            format: FORMAT,
            attempt: record.attempt,
            access_rules: Default::default(),
            earlier_record,
        };
        let group = self.orders.seat.map(|seat| Group::begin(seat, &record));
        self.swap(Some(FullRecord { record, group }))?;
        self.world.has_opened = false;
        self.world.annex.closed_admission.take_if(|(closed, _)| closed.aborted_attempt.is_some());
        self.world.declare_legacy(&known);
        (self.world.annex.found, self.world.annex.failures) = (Some(found), Vec::new());
        self.world.nodes.iter_mut().for_each(|node| node.promised = false);
        Ok(())
    }

    fn record_in(&self, phase: Phase) -> Record {
        let machine = &self.world.machine;
        let snapshot = machine
            .snapshot_written
            .map(|tick| SnapshotCopy { node: machine.node().name, snapshot: snapshot_at(tick) });
        let (record, _) = self.seen.record.as_ref().expect("only a handoff has phases");
        let abort_reason = self.facts.abort_reason.clone();
        details::record_in(phase, record, self.seen, self.progress, OwnPart { snapshot, abort_reason })
    }

    fn of_step(&mut self, step: &Step) -> Answer {
        let (seen, group) = (self.seen, self.facts.annex.group.clone());
        let result = match step {
            Step::PublishResult => details::result_of(
                &self.record_in(Phase::Complete),
                group.as_ref(),
                &seen.view,
                String::new(),
            ),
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
                self.swap(Some(FullRecord { record: self.record_in(*phase), group }))?;
                for node in self.world.nodes.iter_mut().filter(|_| *phase == Phase::Retiring) {
                    node.promised |=
                        seen.retirers.iter().any(|retirer| retirer.api_server == node.api_server());
                }
            }
            Step::DeleteRecord => {
                let (record, _) = seen.record.as_ref().expect("it was seen");
                self.swap(details::record_after_abort(record, self.world.annex.found.as_ref()).cloned())?;
                if let Some(closed) = details::admission_after_abort(record) {
                    self.world.annex.closed_admission = Some((closed, self.world.etcd.committed as i64));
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
            Step::StopEtcd => (world.machine.etcd_manifest, world.machine.data_of) = (false, None),
            Step::RestoreObjects => {
                require(world.legacy_api_answers(), "connection refused").and(world.etcd.takes_writes())?;
                (world.objects_changed, world.kubeadm_config_dirty) = (false, false);
                // The record names one machine, and without it a machine has its own copy.
                let named = self
                    .facts
                    .own_record(self.progress)
                    .map_or(world.machine.address(), |it| it.new_node.address);
                world
                    .machines_mut()
                    .filter(|it| it.address() == named)
                    .for_each(|it| it.node_registered = false);
            }
        }
        Ok(())
    }
}

pub fn draft(seen: &Shared, world: &World) -> Record {
    Record {
        format: if world.size.is_several() { group::FORMAT } else { FORMAT },
        attempt: world.machine.state.expect("prekubeadm has saved its state").attempt,
        phase: Phase::Joining,
        cluster_id: CLUSTER,
        started_at: String::new(),
        new_node: world.machine.node(),
        legacy: legacy_side(seen, world),
        saved: Default::default(),
        verified_revision: None,
        snapshots: vec![],
        abort_reason: None,
    }
}

fn legacy_side(seen: &Shared, world: &World) -> Legacy {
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
