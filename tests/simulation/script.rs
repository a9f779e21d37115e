//! One simulated handoff: a stormy part with faults and an erratic operator, then a calm part.

use etcd_handoff::handoff::observation::Intent;
use etcd_handoff::handoff::plan::{Ending, Goal, Plan};
use etcd_handoff::handoff::record::{AttemptId, Phase};

use crate::actor::{Actor, Luck, Move};
use crate::invariants::{self, Invariant, Verdict, Violation, demand};
use crate::machine::{Defect, State};
use crate::sabotage::Sabotage;
use crate::world::World;

const LONGEST_RUN: u32 = 3000;
const KUBEADM_PATIENCE: u32 = 25;

pub struct Simulation {
    random: fastrand::Rng,
    world: World,
    sabotage: Sabotage,
    tracing: bool,
    /// One in how many ticks brings a fault; `None` in the calm.
    storm: Option<u32>,
    /// The command that holds the first machine's lock, its guardian, and an `abort` on a legacy node.
    command: Option<Actor>,
    guardian: Actor,
    remote: Option<Actor>,
    /// cloud-init has yet to run `postkubeadm`.
    post_pending: bool,
    attempts: u32,
    last_stop: String,
}

macro_rules! trace {
    ($simulation:ident, $($words:tt)*) => {
        if $simulation.tracing {
            println!("{:5} {:9} {}", $simulation.world.etcd.now, $simulation.phase_name(), format_args!($($words)*));
        }
    };
}

mod faults;

impl Simulation {
    pub fn new(seed: u64, sabotage: Sabotage, tracing: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let (world, storm) = (World::new(&mut random), Some([6, 15, 40][random.usize(..3)]));
        let (command, guardian, remote) = (None, Actor::new(Goal::Guard, true), None);
        Self {
            random,
            world,
            sabotage,
            tracing,
            storm,
            command,
            guardian,
            remote,
            post_pending: false,
            attempts: 0,
            last_stop: String::new(),
        }
    }

    /// Gives the name of the ending.
    pub fn run(mut self) -> Result<String, Violation> {
        trace!(
            self,
            "{} legacy members, {:?}, retire armed: {}",
            self.world.legacy.len(),
            self.world.endpoint_kind,
            self.world.legacy_api.armed
        );
        self.prekubeadm();
        for _ in 0..self.random.u32(10..200) {
            self.misbehave();
            self.tick()?;
        }

        trace!(self, "-- the faults stop");
        (self.storm, self.world.machine.partitioned) = (None, false);
        self.world.legacy.clone().into_iter().for_each(|id| self.world.etcd.set_up(id, true));
        let finish_first = self.random.u8(..3) > 0;
        for goal in [Goal::Finish, Goal::Abort, Goal::Finish].into_iter().skip(usize::from(!finish_first)) {
            self.settle()?;
            match goal {
                Goal::Abort if self.world.machine.destroyed => self.abort_from_legacy(),
                goal => self.start(goal),
            }
        }
        self.settle()?;
        self.ending()
    }

    fn ending(&self) -> Result<String, Violation> {
        let (world, intent) = (&self.world, self.world.machine.state.map(|state| state.intent));
        let tidied = world.machine.destroyed || intent.is_none_or(Intent::has_ended);
        let no_legacy_left = world.legacy.iter().all(|id| world.etcd.server(*id).is_none());
        let cause = match world.phase() {
            _ if !world.etcd.has_quorum() && world.machine.destroyed => {
                "waits: the lost machine is needed for quorum"
            }
            None if tidied => return invariants::as_found(world).map(|()| "aborted".into()),
            Some(Phase::Complete) if tidied => {
                demand(
                    no_legacy_left && world.result_published,
                    Invariant::Ends,
                    "complete, with work left",
                )?;
                "complete"
            }
            Some(Phase::Removing) if world.machine.destroyed => "waits: the machine was lost while removing",
            Some(_) if no_legacy_left && world.machine.defect != Defect::None => {
                "refused: no way back, and no way on"
            }
            _ => {
                return demand(false, Invariant::Ends, &format!("stuck after: {}", self.last_stop))
                    .map(|()| String::new());
            }
        };
        Ok(cause.into())
    }

    /// Runs until no command is left, and the guardian has nothing more to do.
    fn settle(&mut self) -> Verdict {
        let mut quiet = 0;
        for _ in 0..LONGEST_RUN {
            let acted = self.tick()?;
            let busy = acted || self.command.is_some() || self.remote.is_some() || self.post_pending;
            quiet = if busy { 0 } else { quiet + 1 };
            if quiet > 12 && self.guardian.is_between_turns() {
                return Ok(());
            }
        }
        demand(false, Invariant::Ends, "a command never ends")
    }

    /// Whether anyone took a step.
    fn tick(&mut self) -> Result<bool, Violation> {
        self.world.tick(&mut self.random);
        if self.post_pending && self.world.machine.kubeadm.is_none() && self.lock_is_free() {
            self.post_pending = false;
            let goal = if self.random.u8(..3) == 0 { Goal::Hold } else { Goal::Finish };
            self.postkubeadm(goal);
        }
        let mut acted = false;
        if let Some(mut actor) = self.remote.take() {
            self.remote = self.advance(&mut actor, &mut acted)?.is_none().then_some(actor);
        }
        if let Some(mut actor) = self.command.take() {
            match self.advance(&mut actor, &mut acted)? {
                None => self.command = Some(actor),
                Some(plan) if actor.goal == Goal::Join => {
                    self.kubeadm_init(plan == Plan::Done(Ending::Joined))
                }
                Some(_) => {}
            }
        } else if self.world.machine.guardian_installed && !self.world.machine.destroyed {
            let mut guardian = std::mem::replace(&mut self.guardian, Actor::new(Goal::Guard, true));
            if self.advance(&mut guardian, &mut acted)?.is_none() {
                self.guardian = guardian;
            }
        }
        Ok(acted)
    }

    /// Gives the plan on which the actor stopped, if it has.
    fn advance(&mut self, actor: &mut Actor, acted: &mut bool) -> Result<Option<Plan>, Violation> {
        if self.random.u8(..5) == 0 {
            return Ok(None);
        }
        let mut unlucky = || self.storm.is_some() && self.random.u8(..12) == 0;
        let luck = Luck {
            request_lost: unlucky(),
            reply_lost: unlucky(),
            patience: if self.storm.is_some() { 12 } else { 25 },
        };
        let (moved, verdict) = actor.advance(&mut self.world, self.sabotage, &luck);
        let (goal, place) = (actor.goal, if actor.local { "" } else { " on a legacy node" });
        match &moved {
            Move::Observed => {}
            Move::Waited(wait) => trace!(self, "{goal:?}{place} waits for {wait}"),
            Move::Acted(step, result) => {
                *acted |= result.is_ok();
                trace!(
                    self,
                    "{goal:?}{place}: {step}{}",
                    result.err().map(|error| format!(" ({error})")).unwrap_or_default()
                );
            }
            Move::Stopped(plan) => {
                self.last_stop = format!("{goal:?}{place} stops with {plan:?}");
                trace!(self, "{}", self.last_stop);
            }
        }
        verdict.map(|()| if let Move::Stopped(plan) = moved { Some(plan) } else { None })
    }

    fn lock_is_free(&self) -> bool {
        self.command.is_none() && self.guardian.is_between_turns() && !self.world.machine.destroyed
    }

    fn prekubeadm(&mut self) {
        let healthy = self.world.etcd.servers.iter().all(|server| server.up || server.member.is_learner);
        let machine = &mut self.world.machine;
        let begins = machine.state.is_none_or(|state| state.intent == Intent::Aborted);
        if begins && healthy && machine.kubeadm.is_none() {
            self.attempts += 1;
            machine.state =
                Some(State { attempt: AttemptId(self.attempts), intent: Intent::Join, was_recorded: false });
            (machine.rebooted, machine.config_edited, machine.kubeadm_has_run) = (false, false, false);
            (machine.api_set_aside, machine.has_fresh_snapshot) = (false, false);
            use Defect::*;
            let defects = [
                PreflightFails,
                ImageMissing,
                FoundsItsOwnCluster,
                QuotaTooSmall,
                CopiesBadData,
                ApiServerBroken,
            ];
            machine.defect = defects.get(self.random.usize(..24)).copied().unwrap_or_default();
        } else if machine.rebooted
            || machine.kubeadm_has_run
            || machine.state.is_none_or(|state| state.intent != Intent::Join)
        {
            return;
        }
        machine.blocked = true;
        self.take_lock(Goal::Join);
    }

    /// As under cloud-init, kubeadm and `postkubeadm` run whatever came before.
    fn kubeadm_init(&mut self, joined: bool) {
        let machine = &mut self.world.machine;
        if joined && !machine.blocked && machine.defect != Defect::PreflightFails {
            (machine.kubeadm, machine.kubeadm_has_run) = (Some(KUBEADM_PATIENCE), true);
            (machine.etcd_manifest, machine.api_manifest) = (true, true);
        }
        self.post_pending = self.random.u8(..10) > 0;
    }

    fn postkubeadm(&mut self, goal: Goal) {
        let Some(state) = self.world.machine.state.as_mut().filter(|state| !state.intent.has_ended()) else {
            return;
        };
        if state.intent != Intent::Abort {
            state.intent = if goal == Goal::Hold { Intent::Hold } else { Intent::Finish };
        }
        self.take_lock(goal);
        self.command
            .iter_mut()
            .for_each(|post| post.evidence.fresh_snapshot = self.world.machine.has_fresh_snapshot);
    }

    /// `finish` or `abort` on the first machine.
    fn start(&mut self, goal: Goal) {
        let free = self.lock_is_free();
        let Some(state) = self.world.machine.state.as_mut().filter(|state| free && !state.intent.has_ended())
        else {
            return;
        };
        match (goal, state.intent) {
            (Goal::Finish, Intent::Join) => return self.postkubeadm(goal),
            (Goal::Finish, _) => {
                (state.intent, self.world.machine.has_fresh_snapshot) = (Intent::Finish, false)
            }
            _ => {}
        }
        self.take_lock(goal);
    }

    fn take_lock(&mut self, goal: Goal) {
        trace!(self, "-- {goal:?} starts; kubeadm's defect: {:?}", self.world.machine.defect);
        (self.command, self.guardian) = (Some(Actor::new(goal, true)), Actor::new(Goal::Guard, true));
    }

    fn abort_from_legacy(&mut self) {
        self.remote.get_or_insert(Actor::new(Goal::Abort, false));
    }

    fn phase_name(&self) -> &'static str {
        self.world.phase().map_or("-", Into::into)
    }
}
