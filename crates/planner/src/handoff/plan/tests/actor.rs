//! One run of the handoff's loop. Reading the members, reading the record and acting are separate moves,
//! so that the world can change between them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::conditions::Conditions;
use super::invariants::{Before, Moment, Violation};
use super::steps::{self, Effects};
use super::world::{LEASE, PROOF_LIFETIME, World, time};
use crate::etcd::View;
use crate::handoff::model::{
    AttemptId, Change, Check, Command, Ending, FinishFlags, Next, Observation, Phase, Probe, RunId,
    RunOptions, RunState, Step, Subject, Wait, Waivers,
};
use crate::handoff::plan::{after_a_failure, forecast, start};

const RETRY: Wait = Wait::Retry;

pub struct Actor {
    name: String,
    pub options: RunOptions,
    /// It runs on a new machine, under its lock.
    local: bool,
    /// The new machine on which it runs, also without the lock.
    pub host: Option<u8>,
    pub progress: RunState,
    waited: BTreeMap<Wait, u32>,
    position: Position,
    observed: Moment,
}

enum Position {
    Begin,
    HasView(Result<View, String>),
    HasAction(Step, Box<Observation>),
}

impl Actor {
    /// `flags` are the names of skipped checks, `no-snapshot`, `take-as-legacy`, `skip-node` and `skip-lease`.
    pub fn new(command: Command, local: bool, flags: &[&str], world: &World, numbered: &mut u32) -> Self {
        *numbered += 1;
        let mut waived: std::collections::BTreeSet<Check> =
            flags.iter().filter_map(|name| name.parse().ok()).collect();
        waived.extend(world.earlier.filter(|_| !flags.contains(&"unaware")).map(|_| Check::HandoffComplete));
        let take_as_legacy =
            world.added_by_hand.iter().copied().filter(|_| flags.contains(&"take-as-legacy")).collect();
        let skipped = [
            ("skip-node", Subject::Node("worker".into())),
            ("skip-lease", Subject::Lease("apps/operator".into())),
        ];
        let skipped =
            skipped.into_iter().filter(|(flag, _)| flags.contains(flag)).map(|(_, it)| it).collect();
        let finish_flags = FinishFlags {
            waived: Waivers(waived.clone()),
            take_as_legacy,
            skipped,
            ..FinishFlags::default()
        };
        let host = (local || command == Command::AskToAbort).then_some(world.machine.host);
        let state = world.machine.state.filter(|_| host.is_some());
        let options = RunOptions {
            command,
            endpoint_kind: world.endpoint_kind(),
            waived: Waivers(waived),
            wants_snapshot: !flags.contains(&"no-snapshot"),
            proof_lifetime: Duration::from_secs(PROOF_LIFETIME),
            follows: world.earlier.filter(|_| local),
            retries: state.and_then(|state| state.retries),
            claim: state.map(|state| state.claim),
            id: RunId(*numbered),
            flags: finish_flags,
            leaver: None,
        };
        let name = match (command, local) {
            (Command::Prekubeadm, _) => "prekubeadm",
            (Command::Guardian, _) => "guardian",
            (Command::Postkubeadm { .. }, _) => "postkubeadm",
            (Command::Switch, _) => "switch",
            (Command::Undo, _) => "switch --undo",
            (Command::Finish, _) => "finish",
            (Command::Abort, true) => "abort",
            (Command::Abort, false) => "abort on a legacy node",
            (Command::AskToAbort, _) => "waiting abort",
        };
        let name = if local { world.label(name) } else { name.into() };
        let (progress, waited, observed) = Default::default();
        Self { name, options, local, host, progress, waited, position: Position::Begin, observed }
    }

    /// The service that a refused `abort` leaves on its node.
    pub fn pending_abort(attempt: AttemptId, host: Option<u8>, world: &World, numbered: &mut u32) -> Self {
        let mut actor = Self::new(Command::AskToAbort, false, &[], world, numbered);
        let state = world.machines().find(|it| Some(it.host) == host).and_then(|it| it.state);
        (actor.name, actor.host) = ("pending abort".into(), host);
        (actor.progress.attempt, actor.options.claim) = (Some(attempt), state.map(|state| state.claim));
        actor
    }

    pub fn is_between_turns(&self) -> bool {
        matches!(self.position, Position::Begin)
    }

    /// Makes one move. Gives the answer on which it has stopped, if it has.
    pub fn advance(
        &mut self,
        world: &mut World,
        conditions: &mut Conditions,
    ) -> Result<Option<Next>, Violation> {
        let cut_off = world.machines().any(|it| Some(it.host) == self.host && !it.is_reachable());
        if self.leads(world) && !cut_off {
            world.driver_until = world.etcd.now + LEASE;
        }
        if conditions.is_late(5) {
            return Ok(None);
        }
        let end = match std::mem::replace(&mut self.position, Position::Begin) {
            Position::Begin => {
                self.observed = Moment::of(world);
                self.position =
                    Position::HasView(if cut_off { Err("cut off".into()) } else { world.etcd.view() });
                None
            }
            Position::HasView(view) => self.plan(view, world, conditions),
            Position::HasAction(action, _) if cut_off || conditions.loses() => {
                self.failed(&action, "the request was lost", conditions)
            }
            Position::HasAction(action, seen) => self.act(&action, &seen, world, conditions)?,
        };
        match &end {
            Some(end @ Next::Done(Ending::Joined)) => {
                conditions.note_action(&self.name, "joined".into(), || describe(end))
            }
            end => end.iter().for_each(|end| self.note(end, conditions)),
        }
        if let Some(Next::Refuse(refusal)) = &end
            && start::abort_stays_pending(refusal)
            && self.options.command.is_abort()
            && self.options.leaver.is_none()
            && world.phase().is_some_and(|phase| phase.is_reversible() && phase != Phase::Aborting)
            && self.host.is_none_or(|host| world.placed_machines().any(|it| it.host == host))
        {
            let own = world.machines().find(|it| Some(it.host) == self.host).and_then(|it| it.state);
            let current = world.keys.record.as_ref().map(|record| record.attempt);
            let attempt = own.map(|state| state.attempt).or(self.progress.attempt).or(current);
            world.unwritten_abort = attempt.map(|attempt| (attempt, self.host));
        }
        if let Some(end) = end.as_ref().filter(|_| !cut_off) {
            self.step_down(end, world, conditions)?;
        }
        Ok(end)
    }

    fn leads(&self, world: &World) -> bool {
        world.keys.driver.as_ref().is_some_and(|(driver, _)| driver.run == self.options.id)
    }

    pub fn resign(&mut self, world: &mut World) {
        if self.leads(world) && world.etcd.answers().is_ok() {
            world.keys.driver = None;
        }
    }

    fn step_down(
        &mut self,
        end: &Next,
        world: &mut World,
        conditions: &mut Conditions,
    ) -> Result<(), Violation> {
        if self.leads(world) && !matches!(end, Next::Done(_)) {
            self.observed = Moment::of(world);
            let observation = self.observe(world.etcd.view(), world);
            if let Some(action) =
                after_a_failure(&observation, &self.progress, &self.options, Err("it gave up".into()))
            {
                self.act(&action, &observation, world, conditions)?;
            }
        }
        self.resign(world);
        Ok(())
    }

    fn observe(&mut self, view: Result<View, String>, world: &World) -> Observation {
        let (etcd, local) = (world.etcd_state(view), world.local().filter(|_| self.local));
        let observation = Observation { now: time(world.etcd.now), etcd, local, answers: BTreeMap::new() };
        self.progress.saw(&observation);
        observation
    }

    fn decide(&mut self, observation: &mut Observation, world: &World, conditions: &mut Conditions) -> Next {
        // A planner that asks for ever must fail the test, and not hang it.
        for _ in 0..100 {
            match conditions.sabotage.plan(observation, &self.progress, &self.options) {
                Next::Ask(Probe::VitalSigns) => {
                    let answer =
                        world.read_the_signs().map(|it| self.progress.signs.saw(it, observation.now));
                    observation.answers.insert(Probe::VitalSigns, answer);
                }
                Next::Ask(question) => _ = observation.answers.insert(question, world.answer(question)),
                Next::Warn(concern, warning) => {
                    self.progress.considered.insert(concern);
                    warning
                        .iter()
                        .for_each(|text| conditions.note(&self.name, format_args!("warning: {text}")));
                }
                next => return next,
            }
        }
        panic!("the planner never decides");
    }

    fn plan(
        &mut self,
        view: Result<View, String>,
        world: &World,
        conditions: &mut Conditions,
    ) -> Option<Next> {
        let mut observation = self.observe(view, world);
        match self.decide(&mut observation, world, conditions) {
            Next::Do(action) => {
                self.position = Position::HasAction(action, observation.into());
            }
            Next::Wait(delay, detail) => {
                self.note(&Next::Wait(delay, detail.clone()), conditions);
                self.progress.waits_for(delay);
                if self.has_run_out(delay, conditions) {
                    self.progress.expired.insert(delay, detail);
                }
            }
            end => return Some(end),
        }
        None
    }

    fn has_run_out(&mut self, delay: Wait, conditions: &Conditions) -> bool {
        let turns = self.waited.entry(delay).or_default();
        *turns += 1;
        let limit = match delay {
            Wait::Operator => return false,
            // kubeadm gives up well before these two do.
            Wait::Kubeadm | Wait::Guardian | Wait::VitalSigns => 500,
            Wait::Recovery => 30,
            Wait::Baseline | Wait::NewSide => 6,
            Wait::NewApiServer => 5,
            Wait::Command => 2,
            Wait::SilentMachine => 8,
            Wait::Tie | Wait::Places => 80,
            _ => conditions.timeout_in_turns(),
        };
        *turns > limit && self.waited.remove(&delay).is_some()
    }

    fn act(
        &mut self,
        action: &Step,
        seen: &Observation,
        world: &mut World,
        conditions: &mut Conditions,
    ) -> Result<Option<Next>, Violation> {
        let before = Before::of(world, self.observed);
        let options = &self.options.under(seen.record().and_then(|record| record.group.flags()));
        let (observation, seen, progress) =
            (seen, seen.with_quorum().expect("no step without a quorum"), &mut self.progress);
        if let Err(error) = (Effects { world, observation, seen, progress, options }).of(action) {
            return Ok(self.failed(action, error, conditions));
        }
        conditions.note_action(&self.name, action.name(), || describe(&Next::Do(action.clone())));
        world.beyond_reach |= self.options.waived.has(Check::LegacyApiServer);
        before.judge(action, options, world)?;
        if let Some(host) = self.host.filter(|_| self.options.command.is_abort()) {
            before.judge_scope(host, world)?;
        }
        if conditions.loses() {
            return Ok(self.failed(action, "the reply was lost", conditions));
        }
        for state in world.machine.state.iter_mut().filter(|_| self.local) {
            state.was_recorded |= observation.is_recorded();
        }
        self.waited.retain(|_, _| matches!(action, Step::TryApiServers(_)));
        Ok(None)
    }

    fn failed(&mut self, action: &Step, error: &str, conditions: &mut Conditions) -> Option<Next> {
        conditions.note(&self.name, format_args!("{} fails: {error}", action.name()));
        self.has_run_out(RETRY, conditions).then(|| Next::Wait(RETRY, "it gives up".into()))
    }

    /// As `--dry-run` does.
    pub fn rehearse(mut self, world: &World, conditions: &mut Conditions) {
        let observed = self.observe(world.etcd.view(), world);
        let draft = observed.with_quorum().filter(|_| self.local).map(|shared| steps::draft(shared, world));
        let (mut observation, mut actions) = (observed.clone(), Vec::new());
        for _ in 0..50 {
            let next = self.decide(&mut observation, world, conditions);
            self.note(&next, conditions);
            let Next::Do(action) = next else { break };
            forecast::assume_done(
                &action,
                draft.as_ref(),
                &mut observation,
                &mut self.progress,
                self.options.id,
            );
            actions.push(action);
        }
        conditions.note(&self.name, format_args!("{:?}", forecast::departures(&actions, &observed)));
    }

    fn note(&self, next: &Next, conditions: &mut Conditions) {
        if conditions.log.is_some() {
            conditions.note(&self.name, format_args!("{}", describe(next)));
        }
    }
}

fn describe(next: &Next) -> String {
    match next {
        Next::Do(Step::BeginAbort(reason)) => format!("begin-abort, because {reason}"),
        Next::Do(action @ (Step::MoveLeader { to: member, .. } | Step::RemoveMember(member))) => {
            format!("{} {member}", action.name())
        }
        Next::Do(Step::Amend(Change::NoteSetback(it), _)) => {
            format!("note-setback ({}): {}", it.name, it.observed)
        }
        Next::Do(Step::Amend(Change::GoBack(it, _), _)) => format!("go-back ({}): {}", it.name, it.observed),
        Next::Do(
            action @ (Step::WriteRoster(_)
            | Step::ClearAway(_)
            | Step::StopOwnStandbys(_)
            | Step::StartOwnStandbys(_)
            | Step::Amend(
                Change::StateGoal(_) | Change::LeavePlace(..) | Change::Shrink(..) | Change::FreePlace(_),
                _,
            )),
        ) => action.to_string(),
        Next::Do(action) => action.name(),
        Next::Wait(wait @ (Wait::CatchUp | Wait::VitalSigns | Wait::Recovery), _) => {
            format!("waits ({})", wait.name())
        }
        Next::Wait(delay, detail) => format!("waits ({}) {detail}", delay.name()).trim_end().into(),
        Next::Refuse(refusal) => {
            format!("refused ({}): {}; fix: {}", refusal.name(), refusal.observed, refusal.fix)
        }
        other => format!("{other:?}"),
    }
}
