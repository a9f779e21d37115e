//! Everything that is true, and how it changes when nobody acts.

pub mod control_plane;
pub mod etcd;
pub mod machine;
mod observe;
pub mod traffic;

use std::time::{Duration, SystemTime};

use control_plane::LegacyNode;
use etcd::{Answer, Etcd, Server, require};
use machine::{Defect, Flaw, Machine};
use traffic::Traffic;

use crate::etcd::{Alarm, AlarmKind, Hashes, Member, MemberId};
use crate::handoff::model::{
    AttemptId, EndpointKind, Group, HandoffResult, Phase, Place, Record, RecordVersion, Size, StoredKeys,
};

pub const LEASE: u64 = 15;
pub const PROOF_LIFETIME: u64 = 15 * 60;

pub fn time(tick: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(tick)
}

#[derive(Default)]
pub struct World {
    pub etcd: Etcd,
    /// etcd's `--strict-reconfig-check`.
    pub lenient: bool,
    pub has_vip: bool,
    pub has_workers: bool,
    pub endpoint_changes: bool,
    pub endpoints_are_one: bool,
    /// The node that is retiring by hand, and when the lease of its turn runs out.
    pub turn: Option<(usize, u64)>,
    /// Without those that are leased.
    pub keys: StoredKeys,
    /// When the lease of the driver's key runs out.
    pub driver_until: u64,
    /// The places beyond a hold's have been opened, in this attempt.
    pub has_opened: bool,
    /// The complete handoff before this one.
    pub earlier: Option<AttemptId>,
    /// What the hooks ask for.
    pub size: Size,
    /// The new machine that is acting, or that an event is about.
    pub machine: Machine,
    pub other_machines: Vec<Machine>,
    /// The legacy members that nobody else has removed.
    pub legacy: Vec<MemberId>,
    /// The voters that the operator has added during this handoff, and has not declared legacy.
    pub added_by_hand: Vec<MemberId>,
    /// The operator has asked to abort this handoff, on this new machine or on a legacy node, and etcd did not take that.
    pub unwritten_abort: Option<(AttemptId, Option<u8>)>,
    pub nodes: Vec<LegacyNode>,
    pub traffic: Traffic,
    pub objects_changed: bool,
    /// kubeadm wrote them when the record was gone, so only its own machine can put them back.
    pub changed_after_abort: bool,
    /// That machine was destroyed before it could, or the operator said to go on without.
    pub beyond_reach: bool,
    pub kubeadm_config_dirty: bool,
    pub result: Option<HandoffResult>,
    /// Each comparison of the members' data, with its time.
    pub comparisons: Vec<(Hashes, u64)>,
    /// How many faults there have been. A step is not to blame for one that came after its observation.
    pub faults: u64,
    /// A machine, a member or an agent has failed, or the operator has taken one out or waived a check.
    pub has_suffered: bool,
}

impl World {
    /// With `external`, that many control planes stand apart from the members.
    pub fn new(members: usize, external: Option<u8>) -> Self {
        let etcd = Etcd::with_voters(members);
        let legacy: Vec<_> = etcd.servers.iter().map(|server| server.member.id).collect();
        let hosts = 1..=members as u8;
        let nodes = match external {
            Some(count) => (1..=count)
                .map(|it| LegacyNode::new(format!("api-{it}"), 100 + it, None, hosts.clone().collect()))
                .collect(),
            None => hosts
                .zip(&legacy)
                .map(|(it, id)| LegacyNode::new(format!("legacy-{it}"), it, Some(*id), vec![]))
                .collect(),
        };
        Self { etcd, legacy, nodes, machine: Machine::at(10), ..Self::default() }
    }

    /// For several, there is one machine too many.
    pub fn with_size(self, size: Size) -> Self {
        let others = (1..=size.0).filter(|_| size.is_several()).map(|it| Machine::at(self.machine.host + it));
        Self { size, other_machines: others.collect(), ..self }
    }

    /// After a complete handoff: control planes join at the legacy addresses, and another machine stands by.
    pub fn grow(&mut self, joiners: u8) {
        let node = |it: &Machine| {
            Some(LegacyNode::new(it.node().name, it.host, Some(self.member_of(it)?.member.id), vec![]))
        };
        let mut nodes: Vec<_> = self.machines().filter_map(node).collect();
        nodes.sort_by_key(|node| node.host);
        for host in 1..=joiners {
            let name = format!("joined-{host}");
            nodes.push(LegacyNode::new(name.clone(), host, Some(self.etcd.add_voter(&name, host)), vec![]));
        }
        *self = Self {
            legacy: self.etcd.voters().map(|voter| voter.member.id).collect(),
            earlier: self.keys.record.as_ref().map(|record| record.attempt),
            machine: Machine::at(self.machine.host / 10 * 10 + 10),
            nodes,
            etcd: std::mem::take(&mut self.etcd),
            keys: StoredKeys {
                record: self.keys.record.take(),
                version: self.keys.version,
                ..StoredKeys::default()
            },
            result: self.result.take(),
            ..Self::default()
        };
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> + Clone {
        std::iter::once(&self.machine).chain(&self.other_machines)
    }

    pub fn machines_mut(&mut self) -> impl Iterator<Item = &mut Machine> {
        std::iter::once(&mut self.machine).chain(&mut self.other_machines)
    }

    pub fn hosts(&self) -> std::ops::RangeInclusive<u8> {
        let first = self.machine.host / 10 * 10;
        first..=first + self.other_machines.len() as u8
    }

    pub fn turn_to(&mut self, host: u8) {
        if let Some(other) = self.other_machines.iter_mut().find(|other| other.host == host) {
            std::mem::swap(other, &mut self.machine);
        }
    }

    pub fn group(&self) -> Option<&Group> {
        self.keys.record.as_ref().map(|record| &record.group)
    }

    /// Those of this handoff, and not of the one before.
    pub fn places(&self) -> &[Place] {
        self.group().filter(|_| self.phase().is_some()).map_or(&[], |group| &group.places)
    }

    pub fn place_of(&self, machine: &Machine) -> Option<&Place> {
        self.places().iter().find(|place| place.node.address == machine.address())
    }

    pub fn placed_machines(&self) -> impl Iterator<Item = &Machine> + Clone {
        self.machines().filter(|machine| self.place_of(machine).is_some())
    }

    pub fn endpoint_kind(&self) -> EndpointKind {
        if self.has_vip { EndpointKind::Vip } else { EndpointKind::Balancer }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.keys.record.as_ref().filter(|it| Some(it.attempt) != self.earlier).map(|it| it.phase)
    }

    pub fn own(&self) -> Option<&Server> {
        self.member_of(&self.machine)
    }

    pub fn member_of(&self, machine: &Machine) -> Option<&Server> {
        self.etcd.servers.iter().find(|server| server.host == machine.host)
    }

    pub fn new_members(&self) -> impl Iterator<Item = &Server> + Clone {
        self.machines().filter_map(|machine| self.member_of(machine))
    }

    pub fn has_legacy_members(&self) -> bool {
        self.legacy.iter().any(|id| self.etcd.server(*id).is_some())
    }

    pub fn declare_legacy(&mut self, members: &[Member]) {
        let declared = self.added_by_hand.extract_if(.., |id| members.iter().any(|it| it.id == *id));
        self.legacy.extend(declared);
    }

    /// Those that no new machine runs, whether or not the record knows them.
    pub fn old_voters(&self) -> usize {
        self.etcd.voters().filter(|voter| !self.hosts().contains(&voter.host)).count()
    }

    /// An abort on a new machine stands for as long as that machine lives, and has its place.
    pub fn must_abort(&self) -> bool {
        let stands = |host| self.placed_machines().any(|it| it.host == host && !it.destroyed);
        let current = self.keys.record.as_ref().map(|record| record.attempt);
        self.unwritten_abort
            .is_some_and(|(attempt, host)| Some(attempt) == current && host.is_none_or(stands))
    }

    pub fn legacy_api_answers(&self) -> bool {
        self.nodes.iter().any(|node| node.answers(&self.etcd))
    }

    pub fn api_answers(&self, machine: &Machine) -> bool {
        let has_storage = || {
            self.member_of(machine).is_some_and(|own| own.up && !own.member.is_learner)
                && self.etcd.has_quorum()
        };
        let is_broken = machine.defect == Defect::ApiServerBroken || machine.has(Flaw::ApiServerDown);
        machine.api_listens && !is_broken && has_storage()
    }

    pub fn new_api_answers(&self) -> bool {
        self.machines().any(|machine| self.api_answers(machine))
    }

    /// Those that answer, and are not about to stop.
    pub fn serving_api_servers(&self) -> usize {
        self.machines().filter(|machine| machine.api_manifest && self.api_answers(machine)).count()
            + self.nodes.iter().filter(|node| node.serves(&self.etcd)).count()
    }

    pub fn some_api_serves(&self) -> bool {
        self.serving_api_servers() > 0
    }

    /// With `kubelets_act`, they and kubeadm get a turn too.
    pub fn tick(&mut self, random: &mut fastrand::Rng, kubelets_act: bool) {
        self.etcd.tick(random);
        self.run_leases();
        if kubelets_act {
            self.nodes.iter_mut().for_each(|node| node.listens = !node.set_aside);
        }
        let acting = self.machine.host;
        for host in self.hosts() {
            self.turn_to(host);
            let over_quota = self.own().filter(|own| own.up && self.machine.has(Flaw::OverQuota));
            if let Some(own) = over_quota.map(|own| own.member.id) {
                self.raise_alarm(own);
            }
            if kubelets_act {
                self.run_kubelet();
                self.run_kubeadm();
            }
        }
        self.turn_to(acting);
        self.run_traffic();
    }

    pub fn raise_alarm(&mut self, member: MemberId) {
        let alarm = Alarm { member, kind: AlarmKind::NoSpace };
        if !self.etcd.alarms.contains(&alarm) {
            self.etcd.alarms.push(alarm);
        }
    }

    /// Without a leader no lease runs out, and a new leader gives each its full time again.
    fn run_leases(&mut self) {
        let (now, has_leader) = (self.etcd.now, self.etcd.answers().is_ok());
        for machine in self.machines_mut() {
            let renews =
                machine.guardian_installed && machine.is_reachable() && machine.guardian_rests_until <= now;
            if renews || (!has_leader && machine.guardian_signed_in_until >= now) {
                machine.guardian_signed_in_until = now + LEASE;
            }
        }
        self.turn.take_if(|(_, until)| *until <= now);
        if !has_leader {
            self.driver_until = now + LEASE;
        }
        self.keys.driver.take_if(|_| self.driver_until < now);
        for node in &mut self.nodes {
            node.status.iter_mut().filter(|_| !has_leader).for_each(|(_, until)| *until = now + LEASE);
            node.status.take_if(|(_, until)| *until < now);
        }
    }

    pub fn run_kubelet(&mut self) {
        let own = self.own().map(|own| own.member.id);
        let machine = &mut self.machine;
        machine.api_listens = machine.api_manifest && !machine.destroyed;
        let Some(id) = own else { return };
        let joins = !matches!(machine.defect, Defect::ImageMissing | Defect::FoundsItsOwnCluster);
        let runs = machine.etcd_manifest && joins && machine.data_of.is_none_or(|owner| owner == id);
        let up = runs && machine.is_reachable() && !machine.has(Flaw::PeerPortClosed);
        self.etcd.set_up(id, up);
        if let Some(server) = self.etcd.server_mut(id).filter(|_| up && machine.data_of.is_none()) {
            (server.member.name, server.diverged) =
                (machine.node().name, machine.defect == Defect::CopiesBadData);
            server.member.client_urls = vec![etcd::url(machine.host, 2379)];
            machine.data_of = Some(id);
            if machine.defect == Defect::QuotaTooSmall {
                self.raise_alarm(id);
            }
        }
    }

    fn run_kubeadm(&mut self) {
        let Some(left) = self.machine.kubeadm.filter(|_| !self.machine.has(Flaw::KubeadmHangs)) else {
            return;
        };
        let through_balancer = self.machine.defect == Defect::ApiServerBroken && self.legacy_api_answers();
        let succeeds = (self.api_answers(&self.machine) || through_balancer)
            && self.etcd.alarms.is_empty()
            && !self.machine.partitioned;
        if succeeds {
            (self.objects_changed, self.machine.node_registered, self.kubeadm_config_dirty) =
                (true, true, true);
            let is_taken_out = self.place_of(&self.machine).is_none();
            self.changed_after_abort = is_taken_out;
        }
        self.machine.kubeadm = left.checked_sub(1).filter(|_| !succeeds);
    }

    pub fn require_version(&self, expected: Option<RecordVersion>) -> Answer {
        require(self.keys.version == expected, "the record has changed")
    }

    pub fn swap(&mut self, expected: Option<RecordVersion>, record: Option<Record>) -> Answer {
        if record.is_some() { self.etcd.takes_writes() } else { self.etcd.answers() }?;
        self.require_version(expected)?;
        self.etcd.committed += 1;
        self.keys.version = record.as_ref().map(|_| RecordVersion(self.etcd.committed as i64));
        (self.keys.record, self.keys.has_just_failed) = (record, false);
        Ok(())
    }
}
