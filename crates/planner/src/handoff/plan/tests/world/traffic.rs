//! A model of what keeps a cluster alive: a worker, an operator, and the controller manager and scheduler.
//! A revision is a tick here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::machine::Machine;
use super::{World, time};
use crate::handoff::model::{Lease, Reading, Standby, Subject};

const NODE_LEASE: u64 = 40;
const LEADER_LEASE: u64 = 15;

/// What breaks a vital sign. The tied ones work only through a legacy API server.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Ailment {
    TiedWorker,
    TiedOperator,
    TiedApiService,
    TiedMirrorPods,
    TiedWebhook,
    /// A new one works at first, and crashes a few seconds after it has won its Lease.
    CrashingControllerManager,
    /// A new one leads, and does nothing.
    IdleScheduler,
    /// Its metrics show that it is tied.
    VisiblyTiedWorker,
    WorkerDown,
    WorkerDeleted,
    OperatorDown,
    ProbesRejected,
}

#[derive(Debug, Clone)]
pub struct Leader {
    pub host: String,
    pub is_new: bool,
    since: u64,
    renewed: u64,
}

#[derive(Debug, Default)]
pub struct Traffic {
    pub ailments: BTreeSet<Ailment>,
    pub worker_renewed: u64,
    pub operator_renewed: u64,
    pub leaders: BTreeMap<Standby, Leader>,
    /// The controllers that have worked on the probes, if there are any.
    pub probes: Option<BTreeSet<Standby>>,
    /// The last tick in which a legacy API server answered.
    pub legacy_served: u64,
    /// A new machine holds the virtual IP, and keeps it for as long as it can.
    pub has_new_address_holder: bool,
}

impl Traffic {
    pub fn has(&self, ailment: Ailment) -> bool {
        self.ailments.contains(&ailment)
    }

    pub fn is_broken(&self, controller: Standby, leader: &Leader) -> bool {
        let is_manager = controller == Standby::KubeControllerManager;
        leader.is_new
            && self.has(if is_manager { Ailment::CrashingControllerManager } else { Ailment::IdleScheduler })
    }
}

impl World {
    fn runs(&self, machine: &Machine, standby: Standby) -> bool {
        machine.api_manifest && self.api_answers(machine) && !machine.stopped.contains(&standby)
    }

    pub(super) fn run_traffic(&mut self) {
        let (now, legacy) = (self.etcd.now, self.legacy_api_answers());
        let takes_writes = self.etcd.takes_writes().is_ok() && (legacy || self.new_api_answers());
        let can_hold = self.machines().any(|it| self.runs(it, Standby::AddressHolder));
        let traffic = &mut self.traffic;
        traffic.has_new_address_holder =
            self.has_vip && can_hold && (traffic.has_new_address_holder || !legacy);
        traffic.legacy_served = if legacy { now } else { traffic.legacy_served };
        if !takes_writes {
            return;
        }
        let has = |ailments: &[Ailment]| ailments.iter().any(|it| traffic.ailments.contains(it));
        let is_down = has(&[Ailment::WorkerDown, Ailment::WorkerDeleted]);
        let is_cut_off = !legacy && has(&[Ailment::TiedWorker, Ailment::VisiblyTiedWorker]);
        let operates = !has(&[Ailment::OperatorDown]) && (legacy || !has(&[Ailment::TiedOperator]));
        if !is_down
            && !is_cut_off
            && (traffic.worker_renewed == 0 || now >= traffic.worker_renewed + NODE_LEASE / 4)
        {
            traffic.worker_renewed = now;
        }
        traffic.operator_renewed = if operates { now } else { traffic.operator_renewed };
        Standby::CONTROLLERS.into_iter().for_each(|controller| self.run_controller(controller));
    }

    fn run_controller(&mut self, controller: Standby) {
        let now = self.etcd.now;
        let legacy = self.nodes.iter().filter(|it| it.serves(&self.etcd)).map(|it| (it.name.clone(), false));
        let new = self.machines().filter(|it| self.runs(it, controller)).map(|it| (it.node().name, true));
        let current = self.traffic.leaders.get(&controller).cloned();
        // A new one wins whenever it can, which is the worse case.
        let mut running = Vec::from_iter(new.chain(legacy)).into_iter();
        let leader = match current {
            Some(leader) if now <= leader.renewed + LEADER_LEASE => {
                let is_manager = controller == Standby::KubeControllerManager;
                let has_crashed =
                    is_manager && self.traffic.is_broken(controller, &leader) && now > leader.since + 3;
                running
                    .any(|(host, _)| host == leader.host && !has_crashed)
                    .then_some(Leader { renewed: now, ..leader })
            }
            Some(_) => running
                .min_by_key(|(host, is_new)| (!is_new, host.clone()))
                .map(|(host, is_new)| Leader { host, is_new, since: now, renewed: now }),
            None => running.next().map(|(host, is_new)| Leader { host, is_new, since: now, renewed: now }),
        };
        let Some(leader) = leader else { return };
        if controller == Standby::KubeControllerManager || !self.traffic.is_broken(controller, &leader) {
            self.traffic.probes.iter_mut().for_each(|worked| _ = worked.insert(controller));
        }
        self.traffic.leaders.insert(controller, leader);
    }

    pub fn read_the_signs(&self) -> Result<Reading, String> {
        if !self.legacy_api_answers() && !self.new_api_answers() {
            return Err("refused".into());
        }
        let lease = |holder: String, duration, renewed: u64| Lease {
            holder,
            duration: Duration::from_secs(duration),
            revision: renewed as i64,
            created_at: time(0),
            written_at: time(renewed),
        };
        let traffic = &self.traffic;
        let mut leases = vec![
            (Subject::Node("worker".into()), lease("worker".into(), NODE_LEASE, traffic.worker_renewed)),
            (
                Subject::Lease("apps/operator".into()),
                lease("a-pod".into(), LEADER_LEASE, traffic.operator_renewed),
            ),
        ];
        leases.extend(traffic.leaders.iter().map(|(controller, it)| {
            (controller.lease(), lease(format!("{}_{}", it.host, it.since), LEADER_LEASE, it.renewed))
        }));
        let faults = [
            (Ailment::TiedApiService, Subject::ApiService("v1.metrics".into()), "is not available"),
            (Ailment::TiedMirrorPods, Subject::Machine("new-1".into()), "lacks a mirror pod"),
        ];
        let faults = faults.into_iter().filter(|(it, ..)| traffic.has(*it) && !self.legacy_api_answers());
        Ok(Reading {
            revision: self.etcd.now as i64,
            leases,
            departing: Vec::from_iter(traffic.has(Ailment::WorkerDeleted).then(|| "worker".into())),
            faults: faults.map(|(_, subject, cause)| (subject, cause.into())).collect(),
            have_worked: traffic.probes.clone().unwrap_or_default(),
        })
    }
}
