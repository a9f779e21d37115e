//! One run of the loop. Reading the members, reading the record and acting are separate moves,
//! so that the world can change between them.

use std::collections::BTreeMap;

use etcd_handoff::etcd::View;
use etcd_handoff::handoff::observation::{Evidence, Observation, Policy, Shared};
use etcd_handoff::handoff::plan::{Goal, Plan, Step, Wait};

use crate::invariants::{self, Before, Verdict};
use crate::sabotage::Sabotage;
use crate::steps;
use crate::world::World;

pub struct Actor {
    pub goal: Goal,
    /// It runs on the first machine, under its lock.
    pub local: bool,
    pub evidence: Evidence,
    waited: BTreeMap<Wait, u32>,
    stage: Stage,
    faults_when_observed: u64,
    committed_when_observed: u64,
}

enum Stage {
    Begin,
    HasView(Result<View, String>),
    HasStep(Step, Box<Shared>),
}

/// How the network and the clock treat an actor in one move.
pub struct Luck {
    /// After how many turns a wait runs out.
    pub patience: u32,
    pub request_lost: bool,
    pub reply_lost: bool,
}

pub enum Move {
    Observed,
    Waited(Wait),
    Acted(Step, Result<(), &'static str>),
    /// With the plan on which it stopped.
    Stopped(Plan),
}

impl Actor {
    pub fn new(goal: Goal, local: bool) -> Self {
        let (evidence, waited) = Default::default();
        Self {
            goal,
            local,
            evidence,
            waited,
            stage: Stage::Begin,
            faults_when_observed: 0,
            committed_when_observed: 0,
        }
    }

    pub fn is_between_turns(&self) -> bool {
        matches!(self.stage, Stage::Begin)
    }

    pub fn advance(&mut self, world: &mut World, sabotage: Sabotage, luck: &Luck) -> (Move, Verdict) {
        let cut_off = self.local && world.machine.partitioned;
        match std::mem::replace(&mut self.stage, Stage::Begin) {
            Stage::Begin => {
                (self.faults_when_observed, self.committed_when_observed) =
                    (world.faults, world.etcd.committed);
                self.stage = Stage::HasView(if cut_off { Err("cut off".into()) } else { world.etcd.view() });
                (Move::Observed, Ok(()))
            }
            Stage::HasView(view) => (self.decide(view, world, sabotage, luck), Ok(())),
            Stage::HasStep(step, _) if luck.request_lost || cut_off => {
                self.failed(step, "the request was lost", luck)
            }
            Stage::HasStep(step, seen) => self.act(step, &seen, world, luck),
        }
    }

    fn decide(&mut self, view: Result<View, String>, world: &World, sabotage: Sabotage, luck: &Luck) -> Move {
        let machine = &world.machine;
        let etcd = world.etcd.answers().map_err(String::from).and(view).map(|view| Shared {
            catch_up_index: view.leader().map(|leader| leader.committed_index),
            view,
            alarms: world.etcd.alarms.clone(),
            record: world.record.clone(),
            retirers: world.retirers(),
            guardian_signed_in: machine.guardian_installed && !machine.destroyed && !machine.partitioned,
        });
        let local = if self.local { world.local() } else { None };
        let mut observation = Observation { etcd, local, probes: BTreeMap::new() };
        let policy = Policy { endpoint_kind: world.endpoint_kind, waived: Default::default() };
        loop {
            match sabotage.plan(self.goal, &observation, &self.evidence, &policy) {
                Plan::Look(probe) => {
                    observation
                        .probes
                        .insert(probe, world.answer(probe).then_some(()).ok_or_else(|| "no".into()));
                }
                Plan::Do(step) => {
                    self.stage =
                        Stage::HasStep(step, observation.etcd.expect("no step without a quorum").into());
                    return Move::Observed;
                }
                Plan::Wait(wait, detail) => {
                    if self.has_run_out(wait, luck) {
                        self.evidence.expired.insert(wait, detail);
                    }
                    return Move::Waited(wait);
                }
                end => return Move::Stopped(end),
            }
        }
    }

    fn has_run_out(&mut self, wait: Wait, luck: &Luck) -> bool {
        let turns = self.waited.entry(wait).or_default();
        *turns += 1;
        // kubeadm gives up well before these two do.
        let limit = if matches!(wait, Wait::Kubeadm | Wait::Guardian) { 500 } else { luck.patience };
        wait != Wait::Operator && *turns > limit && self.waited.remove(&wait).is_some()
    }

    fn act(&mut self, step: Step, seen: &Shared, world: &mut World, luck: &Luck) -> (Move, Verdict) {
        let before = Before {
            etcd: world.etcd.clone(),
            phase: world.phase(),
            committed_when_observed: self.committed_when_observed,
            surprised: world.faults != self.faults_when_observed,
        };
        if let Err(error) = steps::execute(&step, seen, &mut self.evidence, world) {
            return self.failed(step, error, luck);
        }
        let verdict = invariants::judge(&step, &before, world);
        if luck.reply_lost {
            return (self.failed(step, "the reply was lost", luck).0, verdict);
        }
        for state in world.machine.state.iter_mut().filter(|_| self.local) {
            state.was_recorded |=
                seen.record.as_ref().is_some_and(|(record, _)| record.attempt == state.attempt);
        }
        self.waited.clear();
        (Move::Acted(step, Ok(())), verdict)
    }

    fn failed(&mut self, step: Step, error: &'static str, luck: &Luck) -> (Move, Verdict) {
        match self.has_run_out(Wait::Retry, luck) {
            true => (Move::Stopped(Plan::Wait(Wait::Retry, format!("cannot {step}: {error}"))), Ok(())),
            false => (Move::Acted(step, Err(error)), Ok(())),
        }
    }
}
