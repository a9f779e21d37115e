//! How each command opens, as the real ones do, before its loop begins.

use super::actor::Actor;
use super::scheduler::Scheduler;
use super::world::machine::State;
use crate::handoff::model::{AttemptId, Command, EtcdState, FailedMachine, Intent, Phase};
use crate::handoff::plan::entry::{self, Entry, Participation};
use crate::handoff::plan::start::{self, Aborting, Finishing, Joining};
use crate::refusal::Refusal;

const QUEUE_TIMEOUT: u64 = 200;

fn refused(refusal: Refusal) -> String {
    format!("refused ({}): {}", refusal.name(), refusal.observed)
}

impl Scheduler {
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
            actor.options.leaver = actor.options.claim.map(|claim| claim.id);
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
        let record = self.world.keys.record.as_ref();
        let machine = machine.filter(|name| !record.is_some_and(|it| start::is_the_only_machine(name, it)));
        let leaver = match machine.map(|name| start::leaver(name, record)).transpose() {
            Ok(leaver) => leaver.map(|place| place.claim),
            Err(refusal) => return self.conditions.note("abort", format_args!("{}", refused(refusal))),
        };
        let own = self.world.machine.state.map(|state| state.claim.id);
        let is_local = flags.contains(&"here") && leaver.is_some() && leaver == own && self.lock_is_free();
        let mut actor = Actor::new(Command::Abort, is_local, flags, &self.world, &mut self.numbered);
        (actor.options.leaver, actor.progress.attempt) =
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
            let (joining, queued) =
                (start::joining(intent, machine.rebooted, machine.etcd_manifest), self.here().queued.take());
            return match joining.map_err(refused)? {
                Joining::Begin => self.begin(flags, queued).map(|()| command),
                Joining::Resume(command) => Ok(command),
                other => Err(format!("{other:?}")),
            };
        }
        let state = machine.state.as_mut().ok_or("no handoff began here")?;
        if command == Command::Abort {
            let current = self.world.keys.record.as_ref();
            return match start::aborting(state.attempt, state.intent, current).map_err(refused)? {
                Aborting::AsNewMachine => Ok(command),
                other => Err(format!("{other:?}")),
            };
        }
        match start::finishing(command, state.intent).map_err(refused)? {
            Finishing::Run(intent) => state.intent = intent,
            other => return Err(format!("{other:?}")),
        }
        machine.guardian_installed |= state.claim.wanted.is_several() && !flags.contains(&"dry-run");
        Ok(command)
    }

    /// Stands for the wait for a turn, the checks, and the state that they lead to.
    fn begin(&mut self, flags: &[&str], queued: Option<(AttemptId, u64)>) -> Result<(), String> {
        let world = &self.world;
        let size =
            flags.iter().find_map(|flag| flag.strip_prefix("members=")?.parse().ok()).unwrap_or(world.size);
        let Ok(EtcdState { keys, .. }) = world.etcd_state(world.etcd.view()) else {
            return self.fail("refused by the checks".into());
        };
        let earlier = world.machine.state.filter(|state| !state.intent.has_ended());
        let resumed = earlier.and_then(|state| entry::resumed(size, &keys, (state.attempt, state.claim)));
        let entry = resumed.unwrap_or_else(|| entry::entry(size, &keys, queued.map(|(awaited, _)| awaited)));
        let (attempt, now) = (keys.record.as_ref().map(|record| record.attempt), world.etcd.now);
        let is_sound = world.etcd.voters().all(|voter| voter.up)
            && world.etcd.alarms.is_empty()
            && world.machine.kubeadm.is_none();
        let until = queued.map_or(now + QUEUE_TIMEOUT, |(_, until)| until);
        let entry = match entry {
            Ok(Entry::Wait(obstacle)) if now < until => {
                self.here().queued = attempt.zip(Some(until));
                return Err(format!("waits for its turn: {obstacle}"));
            }
            Ok(Entry::Wait(obstacle)) => {
                return self.fail(refused(entry::turn_never_came(&obstacle, world.group())));
            }
            Err(refusal) => return self.fail(refused(refusal)),
            Ok(_) if !is_sound => return self.fail("refused by the checks".into()),
            // Another machine's record may appear after the checks, but they always see this machine's own.
            Ok(Entry::First) if earlier.is_some_and(|state| Some(state.attempt) == attempt) => {
                return self.fail("refused by the checks".into());
            }
            Ok(entry) => entry,
        };

        self.numbered += 1;
        let past = Vec::from_iter(
            world.machine.state.iter().flat_map(|it| it.retries.into_iter().chain([it.attempt])),
        );
        let Participation { attempt, claim, retries, .. } =
            entry::part(&entry, size, &keys, &past, self.numbered);
        let (machine, was_recorded) = (&mut self.world.machine, matches!(entry, Entry::Resumed(_)));
        machine.state = Some(State { attempt, intent: Intent::Join, was_recorded, claim, retries });
        (machine.rebooted, machine.config_edited, machine.kubeadm_has_run) = (false, false, false);
        (machine.api_set_aside, machine.blocked, machine.abort_reason) = (false, true, None);
        machine.snapshot_written = machine.snapshot_written.filter(|_| was_recorded);
        Ok(())
    }

    fn fail(&mut self, cause: String) -> Result<(), String> {
        let world = &mut self.world;
        let is_under_way = world.phase().is_some_and(Phase::is_undecided);
        if is_under_way && world.size.is_several() && world.place_of(&world.machine).is_none() {
            let (name, cause) = (world.machine.node().name, cause.clone());
            world.note_failure(FailedMachine::new(name, None, cause, String::new()));
        }
        Err(cause)
    }
}
