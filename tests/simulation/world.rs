//! Everything that is true, and how it changes when nobody acts.

use etcd_handoff::etcd::{Alarm, AlarmKind, ClusterId, MemberId, Status};
use etcd_handoff::handoff::observation::{EndpointKind, Kubeadm, Local, Probe};
use etcd_handoff::handoff::record::{Phase, Record, RecordVersion, Retirer};
use etcd_handoff::handoff::retire::plan::{self as retire, Action, Sight};

use crate::etcd::{Etcd, Server};
use crate::machine::{Defect, Machine, PEER_URL, new_node};

pub struct World {
    pub etcd: Etcd,
    pub strict: bool,
    pub endpoint_kind: EndpointKind,
    pub record: Option<(Record, RecordVersion)>,
    pub machine: Machine,
    /// The legacy members that nobody else has removed.
    pub legacy: Vec<MemberId>,
    pub legacy_api: LegacyApi,
    pub objects_changed: bool,
    /// kubeadm wrote them when the record was gone, so only its own machine can put them back.
    pub changed_after_abort: bool,
    /// That machine was destroyed before it could.
    pub beyond_reach: bool,
    pub node_registered: bool,
    pub kubeadm_config_clean: bool,
    pub result_published: bool,
    /// The new member whose data has been shown equal to the others'.
    pub proven: Option<MemberId>,
    /// How many faults there have been. A step is not to blame for one that came after its observation.
    pub faults: u64,
}

/// The legacy API servers, as one.
#[derive(Default)]
pub struct LegacyApi {
    pub armed: bool,
    pub stopped: bool,
    pub retired_for: Option<RecordVersion>,
    pub returned_for: Option<RecordVersion>,
    pub left: bool,
}

impl World {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        let etcd = Etcd::with_voters([1, 2, 3, 3, 5][random.usize(..5)]);
        Self {
            legacy: etcd.servers.iter().map(|server| server.member.id).collect(),
            etcd,
            strict: random.u8(..4) > 0,
            endpoint_kind: if random.u8(..4) > 0 { EndpointKind::Balancer } else { EndpointKind::Vip },
            record: None,
            machine: Machine::default(),
            legacy_api: LegacyApi { armed: random.u8(..4) > 0, ..LegacyApi::default() },
            objects_changed: false,
            changed_after_abort: false,
            beyond_reach: false,
            node_registered: false,
            kubeadm_config_clean: true,
            result_published: false,
            proven: None,
            faults: 0,
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.record.as_ref().map(|(record, _)| record.phase)
    }

    pub fn own(&self) -> Option<&Server> {
        self.etcd.servers.iter().find(|server| server.member.peer_urls[0] == PEER_URL)
    }

    pub fn legacy_api_serves(&self) -> bool {
        !self.legacy_api.stopped && self.etcd.voters().any(|voter| self.legacy.contains(&voter.member.id))
    }

    fn local_api_serves(&self) -> bool {
        let has_storage =
            self.own().is_some_and(|own| own.up && !own.member.is_learner) && self.etcd.has_quorum();
        self.machine.api_listens && self.machine.defect != Defect::ApiServerBroken && has_storage
    }

    pub fn answer(&self, probe: Probe) -> bool {
        match probe {
            Probe::MemberListens => self.machine.etcd_manifest && self.machine.defect != Defect::ImageMissing,
            Probe::LocalApiReady => self.local_api_serves() && self.node_registered,
            Probe::LocalApiClosed => !self.machine.api_listens,
            Probe::KubeadmConfigClean => self.kubeadm_config_clean,
            Probe::EndpointLeadsHere => {
                self.local_api_serves()
                    && (self.endpoint_kind == EndpointKind::Balancer || !self.legacy_api_serves())
            }
            Probe::LegacyApiReady | Probe::EndpointLeadsElsewhere => self.legacy_api_serves(),
            Probe::ObjectsAsFound => !self.objects_changed,
            Probe::ResultPublished => self.result_published,
        }
    }

    pub fn retirers(&self) -> Vec<Retirer> {
        let retirer = || Retirer {
            format: 1,
            node: "legacy".into(),
            api_server: ([10, 0, 0, 1], 6443).into(),
            retired_for: self.legacy_api.retired_for,
            returned_for: self.legacy_api.returned_for,
            snapshot: None,
            problem: None,
        };
        (self.legacy_api.armed && !self.legacy_api.left).then(retirer).into_iter().collect()
    }

    pub fn local(&self) -> Option<Local> {
        let (machine, state) = (&self.machine, self.machine.state?);
        let stray = || Status { cluster: ClusterId(0xbad), ..self.etcd.status(&self.etcd.servers[0]) };
        Some(Local {
            attempt: state.attempt,
            node: new_node(),
            intent: state.intent,
            was_recorded: state.was_recorded,
            rebooted: machine.rebooted,
            kubeadm: match (machine.kubeadm, machine.kubeadm_has_run) {
                (Some(_), _) => Kubeadm::Running,
                (None, true) => Kubeadm::Exited,
                (None, false) => Kubeadm::NotSeen,
            },
            kubeadm_blocked: machine.blocked,
            config_edited: machine.config_edited,
            guardian_running: machine.guardian_installed,
            etcd: match machine.defect {
                Defect::FoundsItsOwnCluster => machine.etcd_manifest.then(stray),
                _ => self.own().filter(|own| own.up).map(|own| self.etcd.status(own)),
            },
            api_server_in_service: machine.api_manifest,
            api_server_set_aside: machine.api_set_aside,
            etcd_in_place: machine.etcd_manifest || machine.data_of.is_some(),
        })
    }

    pub fn tick(&mut self, random: &mut fastrand::Rng) {
        self.etcd.tick(random);
        if random.bool() {
            self.run_kubelet();
            self.run_kubeadm();
        }
        if random.bool() {
            self.run_retirer();
        }
    }

    pub fn run_kubelet(&mut self) {
        let own = self.own().map(|own| own.member.id);
        let machine = &mut self.machine;
        machine.api_listens = machine.api_manifest && !machine.destroyed;
        let Some(id) = own else { return };
        let joins = !matches!(machine.defect, Defect::ImageMissing | Defect::FoundsItsOwnCluster);
        let runs = machine.etcd_manifest && joins && machine.data_of.is_none_or(|owner| owner == id);
        let up = runs && !machine.destroyed && !machine.partitioned;
        self.etcd.set_up(id, up);
        for server in self.etcd.servers.iter_mut().filter(|server| up && server.member.id == id) {
            (server.member.name, server.diverged) = ("new".into(), machine.defect == Defect::CopiesBadData);
            if machine.data_of.replace(id).is_none() && machine.defect == Defect::QuotaTooSmall {
                self.etcd.alarms.push(Alarm { member: id, kind: AlarmKind::NoSpace });
            }
        }
    }

    fn run_kubeadm(&mut self) {
        let Some(left) = self.machine.kubeadm else { return };
        let through_balancer = self.machine.defect == Defect::ApiServerBroken && self.legacy_api_serves();
        let succeeds = (self.local_api_serves() || through_balancer)
            && self.etcd.alarms.is_empty()
            && !self.machine.partitioned;
        if succeeds {
            (self.objects_changed, self.node_registered, self.kubeadm_config_clean) = (true, true, false);
            self.changed_after_abort = self.record.is_none();
        }
        self.machine.kubeadm = left.checked_sub(1).filter(|_| !succeeds);
    }

    /// Runs the real planner of `retire --on-handoff`.
    fn run_retirer(&mut self) {
        if !self.legacy_api.armed || self.legacy_api.left || self.etcd.answers().is_err() {
            return;
        }
        let action = retire::next(&Sight {
            phase: self.phase(),
            etcd_removed: self.legacy.iter().all(|id| self.etcd.server(*id).is_none()),
            new_member_lost: self.own().is_none_or(|own| !own.up && self.etcd.now - own.up_since > 10),
            stopped: self.legacy_api.stopped,
            touched: self.legacy_api.stopped,
            ..Sight::default()
        });
        let version = self.record.as_ref().map(|(_, version)| *version);
        self.legacy_api.retired_for = version.filter(|_| action == Action::Confirm);
        self.legacy_api.returned_for = version.filter(|_| action == Action::Idle);
        match action {
            Action::StopServing => self.legacy_api.stopped = true,
            Action::Resume => self.legacy_api.stopped = false,
            Action::Leave => self.legacy_api.left = true,
            Action::CallOff => {
                let held = self.record.clone().map(|(record, _)| Record { phase: Phase::Verified, ..record });
                let _ = self.swap(version, held);
            }
            Action::Idle | Action::Confirm | Action::SaveSnapshot => {}
        }
    }

    pub fn swap(&mut self, expected: Option<RecordVersion>, record: Option<Record>) -> crate::etcd::Answer {
        self.etcd.answers()?;
        crate::etcd::require(record.is_none() || self.etcd.alarms.is_empty(), "database space exceeded")?;
        crate::etcd::require(
            self.record.as_ref().map(|(_, version)| *version) == expected,
            "the record has changed",
        )?;
        self.etcd.committed += 1;
        self.record = record.map(|record| (record, RecordVersion(self.etcd.committed as i64)));
        Ok(())
    }
}
