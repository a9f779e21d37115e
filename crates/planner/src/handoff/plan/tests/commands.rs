//! How each command opens, as the real ones do, before its loop begins.

use super::actor::Actor;
use super::stage::Stage;
use super::world::machine::State;
use crate::handoff::model::facts::Command;
use crate::handoff::model::group::{ClaimId, FORMAT, FailedMachine, PlaceClaim};
use crate::handoff::model::observation::Intent;
use crate::handoff::model::record::{AttemptId, Phase};
use crate::handoff::plan::group::entry::{self, Entry};
use crate::handoff::plan::opening::{self, Aborting, Finishing, Joining};
use crate::refusal::Refusal;

const PATIENCE_FOR_A_TURN: u64 = 200;

fn refused(refusal: Refusal) -> String {
    format!("refused ({}): {}", refusal.name(), refusal.observed)
}

impl Stage {
    /// Runs a command on a new machine. Its lock must be free.
    pub fn start(&mut self, command: Command, flags: &[&str]) {
        let remembered = self.world.machine.clone();
        let opened = match self.open(command, flags) {
            Ok(opened) => opened,
            Err(end) => {
                return self
                    .conditions
                    .note(&self.world.label(&format!("{command:?}")), format_args!("{end}"));
            }
        };
        let mut actor = Actor::new(opened, true, flags, &self.world, &mut self.numbered);
        if command == Command::Prekubeadm {
            actor.orders.leaver = actor.orders.seat.map(|seat| seat.claim);
        }
        if flags.contains(&"dry-run") {
            actor.rehearse(&self.world, &mut self.conditions);
            self.world.machine = remembered;
        } else {
            self.take_the_lock(actor);
        }
    }

    fn take_the_lock(&mut self, actor: Actor) {
        if let Some(mut guardian) = self.here().guardian.take() {
            guardian.resign(&mut self.world);
        }
        self.world.machine.guardian_rests_until = 0;
        self.here().command = Some(actor);
    }

    /// `abort` on a legacy node. With `machine`, it is for that one, and runs there if `here` and its lock is free.
    pub fn abort_from_elsewhere(&mut self, machine: Option<&str>, flags: &[&str]) {
        let record = self.world.record.as_ref().map(|(record, _)| record);
        let leaver = match machine.map(|name| opening::leaver(name, record, &self.world.annex)).transpose() {
            Ok(leaver) => leaver.flatten().map(|place| place.claim),
            Err(refusal) => return self.conditions.note("abort", format_args!("{}", refused(refusal))),
        };
        let own = self.world.machine.state.and_then(|state| state.seat).map(|seat| seat.claim);
        let is_local = flags.contains(&"here") && leaver.is_some() && leaver == own && self.lock_is_free();
        let mut actor = Actor::new(Command::Abort, is_local, flags, &self.world, &mut self.numbered);
        (actor.orders.leaver, actor.progress.attempt) =
            (leaver, leaver.and(record).map(|record| record.attempt));
        match (flags.contains(&"dry-run"), is_local) {
            (true, _) => actor.rehearse(&self.world, &mut self.conditions),
            (false, true) => self.take_the_lock(actor),
            (false, false) => self.remote = Some(actor),
        }
    }

    fn open(&mut self, command: Command, flags: &[&str]) -> Result<Command, String> {
        let machine = &mut self.world.machine;
        if command == Command::Prekubeadm {
            let intent = machine.state.map(|state| state.intent);
            let (joining, queued) = (
                opening::joining(intent, machine.rebooted, machine.etcd_manifest),
                self.here().queued.take(),
            );
            return match joining.map_err(refused)? {
                Joining::Begin => self.begin(flags, queued).map(|()| command),
                Joining::Resume(command) => Ok(command),
                other => Err(format!("{other:?}")),
            };
        }
        let state = machine.state.as_mut().ok_or("no handoff began here")?;
        if command == Command::Abort {
            let current = self.world.record.as_ref().map(|(record, _)| record);
            return match opening::aborting(state.attempt, state.intent, current).map_err(refused)? {
                Aborting::AsFirstMachine => Ok(command),
                other => Err(format!("{other:?}")),
            };
        }
        match opening::finishing(command, state.intent).map_err(refused)? {
            Finishing::Run(intent) => state.intent = intent,
            other => return Err(format!("{other:?}")),
        }
        machine.guardian_installed |= state.seat.is_some() && !flags.contains(&"dry-run");
        Ok(command)
    }

    /// Stands for the wait for a turn, the checks, and the state that they lead to.
    fn begin(&mut self, flags: &[&str], queued: Option<(AttemptId, u64)>) -> Result<(), String> {
        let world = &self.world;
        let size =
            flags.iter().find_map(|flag| flag.strip_prefix("members=")?.parse().ok()).unwrap_or(world.size);
        let record = world.record.as_ref().map(|(record, _)| record);
        let is_recorded = |it: &State| {
            record.is_some_and(|record| record.attempt == it.attempt) && world.annex.seats(it.seat)
        };
        let resumed = world.machine.state.filter(|state| !state.intent.has_ended() && is_recorded(state));
        let closed = world.annex.closed_admission.as_ref().and_then(|(closed, _)| closed.aborted_attempt);
        let retries = closed
            .filter(|it| world.machine.state.is_some_and(|own| own.attempt == *it || own.retries == closed));
        let entry = match resumed {
            Some(_) => Ok(Entry::First),
            None => entry::entry(size, record, &world.annex, queued.map(|(awaited, _)| awaited)),
        };
        let (attempt, now) = (record.map(|record| record.attempt), world.etcd.now);
        let is_sound = world.etcd.voters().all(|voter| voter.up)
            && world.etcd.alarms.is_empty()
            && world.machine.kubeadm.is_none();
        let until = queued.map_or(now + PATIENCE_FOR_A_TURN, |(_, until)| until);
        let later = match entry {
            Ok(Entry::Wait(obstacle)) if now < until => {
                self.here().queued = attempt.zip(Some(until));
                return Err(format!("waits for its turn: {obstacle}"));
            }
            Ok(Entry::Wait(obstacle)) => {
                return self.fail(refused(entry::turn_never_came(&obstacle, world.annex.group.as_ref())));
            }
            Err(refusal) => return self.fail(refused(refusal)),
            Ok(_) if !is_sound => return self.fail("refused by the checks".into()),
            Ok(entry) => attempt.filter(|_| entry == Entry::Later),
        };

        self.numbered += 1;
        let seat = size.is_several().then_some(PlaceClaim {
            wanted: size,
            claim: ClaimId(self.numbered),
            is_first: later.is_none(),
        });
        let fresh = State {
            attempt: later.unwrap_or(AttemptId(self.numbered)),
            intent: Intent::Join,
            was_recorded: false,
            seat,
            retries,
        };
        let machine = &mut self.world.machine;
        machine.state =
            Some(resumed.map_or(fresh, |state| State { intent: Intent::Join, was_recorded: true, ..state }));
        (machine.rebooted, machine.config_edited, machine.kubeadm_has_run) = (false, false, false);
        (machine.api_set_aside, machine.blocked, machine.abort_reason) = (false, true, None);
        machine.snapshot_written = machine.snapshot_written.filter(|_| resumed.is_some());
        Ok(())
    }

    fn fail(&mut self, cause: String) -> Result<(), String> {
        let world = &mut self.world;
        let is_under_way =
            world.phase().is_some_and(|phase| phase.is_reversible() && phase != Phase::Aborting);
        if is_under_way && world.annex.group.is_some() && world.place_of(&world.machine).is_none() {
            let (name, cause) = (world.machine.node().name, cause.clone());
            world.note_failure(FailedMachine {
                format: FORMAT,
                name,
                address: None,
                cause,
                at: String::new(),
                refusals: Vec::new(),
            });
        }
        Err(cause)
    }
}
