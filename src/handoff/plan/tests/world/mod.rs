//! Everything that is true, and how it changes when nobody acts.

pub mod control_plane;
pub mod etcd;
pub mod machine;
mod sight;

use std::time::{Duration, SystemTime};

use control_plane::LegacyNode;
use etcd::{Answer, Etcd, Server, require};
use machine::{Defect, Flaw, Machine};

use crate::etcd::hash::Hashes;
use crate::etcd::{Alarm, AlarmKind, MemberId};
use crate::handoff::model::annex::Annex;
use crate::handoff::model::observation::EndpointKind;
use crate::handoff::model::record::{AttemptId, Phase, Record, RecordVersion};
use crate::handoff::model::result::HandoffResult;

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
    pub record: Option<(Record, RecordVersion)>,
    pub annex: Annex,
    /// The complete handoff before this one.
    pub earlier: Option<AttemptId>,
    pub machine: Machine,
    /// The legacy members that nobody else has removed.
    pub legacy: Vec<MemberId>,
    pub nodes: Vec<LegacyNode>,
    pub objects_changed: bool,
    /// kubeadm wrote them when the record was gone, so only its own machine can put them back.
    pub changed_after_abort: bool,
    /// That machine was destroyed before it could, or the operator said to go on without.
    pub beyond_reach: bool,
    pub node_registered: bool,
    pub kubeadm_config_dirty: bool,
    pub result: Option<HandoffResult>,
    /// Each comparison of the members' data, with its time.
    pub comparisons: Vec<(Hashes, u64)>,
    /// How many faults there have been. A step is not to blame for one that came after its observation.
    pub faults: u64,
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
        Self { etcd, legacy, nodes, machine: Machine { host: 10, ..Machine::default() }, ..Self::default() }
    }

    /// After a complete handoff: control planes join at the legacy addresses, and another machine stands by.
    pub fn grow(&mut self, joiners: u8) {
        let first = self.machine.node();
        let mut nodes =
            vec![LegacyNode::new(first.name, self.machine.host, self.own().map(|own| own.member.id), vec![])];
        for host in 1..=joiners {
            let name = format!("joined-{host}");
            nodes.push(LegacyNode::new(name.clone(), host, Some(self.etcd.add_voter(&name, host)), vec![]));
        }
        *self = Self {
            legacy: self.etcd.voters().map(|voter| voter.member.id).collect(),
            earlier: self.record.as_ref().map(|(record, _)| record.attempt),
            machine: Machine { host: self.machine.host + 10, ..Machine::default() },
            nodes,
            etcd: std::mem::take(&mut self.etcd),
            record: self.record.take(),
            result: self.result.take(),
            ..Self::default()
        };
    }

    pub fn endpoint_kind(&self) -> EndpointKind {
        if self.has_vip { EndpointKind::Vip } else { EndpointKind::Balancer }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.record
            .as_ref()
            .filter(|(record, _)| Some(record.attempt) != self.earlier)
            .map(|(record, _)| record.phase)
    }

    pub fn own(&self) -> Option<&Server> {
        let url = etcd::url(self.machine.host, 2380);
        self.etcd.servers.iter().find(|server| server.member.peer_urls[0] == url)
    }

    pub fn has_legacy_members(&self) -> bool {
        self.legacy.iter().any(|id| self.etcd.server(*id).is_some())
    }

    pub fn legacy_api_answers(&self) -> bool {
        self.nodes.iter().any(|node| node.answers(&self.etcd))
    }

    pub fn new_api_answers(&self) -> bool {
        let has_storage =
            self.own().is_some_and(|own| own.up && !own.member.is_learner) && self.etcd.has_quorum();
        let is_broken =
            self.machine.defect == Defect::ApiServerBroken || self.machine.has(Flaw::ApiServerDown);
        self.machine.api_listens && !is_broken && has_storage
    }

    /// One that answers, and is not about to stop.
    pub fn some_api_serves(&self) -> bool {
        (self.machine.api_manifest && self.new_api_answers())
            || self.nodes.iter().any(|node| node.serves(&self.etcd))
    }

    /// With `kubelets_act`, they and kubeadm get a turn too.
    pub fn tick(&mut self, random: &mut fastrand::Rng, kubelets_act: bool) {
        self.etcd.tick(random);
        self.run_leases();
        let over_quota = self.own().filter(|own| own.up && self.machine.has(Flaw::OverQuota));
        if let Some(own) = over_quota.map(|own| own.member.id) {
            self.raise_alarm(own);
        }
        if kubelets_act {
            self.nodes.iter_mut().for_each(|node| node.listens = !node.set_aside);
            self.run_kubelet();
            self.run_kubeadm();
        }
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
        let until = &mut self.machine.guardian_signed_in_until;
        if (self.machine.guardian_installed && !self.machine.destroyed && !self.machine.partitioned)
            || (!has_leader && *until >= now)
        {
            *until = now + LEASE;
        }
        self.turn.take_if(|(_, until)| *until <= now);
        for node in &mut self.nodes {
            node.word.iter_mut().filter(|_| !has_leader).for_each(|(_, until)| *until = now + LEASE);
            node.word.take_if(|(_, until)| *until < now);
        }
    }

    pub fn run_kubelet(&mut self) {
        let (own, name) = (self.own().map(|own| own.member.id), self.machine.node().name);
        let machine = &mut self.machine;
        machine.api_listens = machine.api_manifest && !machine.destroyed;
        let Some(id) = own else { return };
        let joins = !matches!(machine.defect, Defect::ImageMissing | Defect::FoundsItsOwnCluster);
        let runs = machine.etcd_manifest && joins && machine.data_of.is_none_or(|owner| owner == id);
        let up = runs && machine.is_reachable() && !machine.has(Flaw::PeerPortClosed);
        self.etcd.set_up(id, up);
        if let Some(server) = self.etcd.server_mut(id).filter(|_| up && machine.data_of.is_none()) {
            (server.member.name, server.diverged) = (name, machine.defect == Defect::CopiesBadData);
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
        let succeeds = (self.new_api_answers() || through_balancer)
            && self.etcd.alarms.is_empty()
            && !self.machine.partitioned;
        if succeeds {
            (self.objects_changed, self.node_registered, self.kubeadm_config_dirty) = (true, true, true);
            self.changed_after_abort = self.phase().is_none();
        }
        self.machine.kubeadm = left.checked_sub(1).filter(|_| !succeeds);
    }

    pub fn require_version(&self, expected: Option<RecordVersion>) -> Answer {
        require(self.record.as_ref().map(|(_, version)| *version) == expected, "the record has changed")
    }

    pub fn swap(&mut self, expected: Option<RecordVersion>, record: Option<Record>) -> Answer {
        if record.is_some() { self.etcd.takes_writes() } else { self.etcd.answers() }?;
        self.require_version(expected)?;
        self.etcd.committed += 1;
        self.record = record.map(|record| (record, RecordVersion(self.etcd.committed as i64)));
        Ok(())
    }
}
