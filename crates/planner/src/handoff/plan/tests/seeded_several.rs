//! One seeded run of a handoff to several machines. In fair weather nothing fails, but processes are killed,
//! messages are lost, and the operator is as erratic as ever.

use strum::VariantArray;

use super::conditions::Conditions;
use super::invariants::{self, Invariant, Verdict, Violation, demand};
use super::sabotage::Sabotage;
use super::scheduler::Scheduler;
use super::seeded_one::{FLAWS, WAIVERS};
use super::world::World;
use super::world::machine::{Defect, Flaw, Machine};
use crate::handoff::model::{Goal, Group, Intent, Phase, Record, Size};

/// Legacy members, and each permitted number of new ones above one.
const MOVES: [(usize, u8); 9] = [(1, 3), (1, 5), (2, 3), (3, 3), (3, 3), (3, 3), (3, 5), (4, 3), (5, 5)];
/// Longer than the wait at a tie, and the withdrawal after it.
const LINGERING: u32 = 450;

struct Run {
    scheduler: Scheduler,
    is_fair: bool,
    /// The hooks' flag.
    hold: &'static str,
}

/// Gives the name of each ending. With `tracing`, it prints every move.
pub fn run(seed: u64, sabotage: Sabotage, tracing: bool) -> Result<Vec<&'static str>, Violation> {
    let mut conditions = Conditions::new(seed, sabotage);
    conditions.log = tracing.then(Vec::new);
    let random = &mut conditions.random;
    let ((members, size), external) =
        (MOVES[random.usize(..MOVES.len())], Some(random.u8(1..=3)).filter(|_| random.u8(..3) == 0));
    let mut world =
        World { lenient: random.u8(..4) == 0, has_vip: random.u8(..4) == 0, ..World::new(members, external) };
    world.etcd.db_bytes = seed % 2 * 4_000_000_000;
    let (is_fair, hold) = (random.u8(..3) == 0, if random.u8(..3) == 0 { "hold" } else { "" });
    let what = format_args!(
        "{members} members to {size}, external: {external:?}, vip: {}, fair: {is_fair}",
        world.has_vip
    );
    conditions.note("--", what);
    let mut run = Run { scheduler: Scheduler::new(world.with_size(Size(size)), conditions), is_fair, hold };
    let endings = run.hand_over().and_then(|first| {
        let scheduler = &mut run.scheduler;
        let is_whole = scheduler.world.new_members().all(|server| server.up);
        if first != "complete" || !is_whole || scheduler.number(6) > 1 {
            return Ok(vec![first]);
        }
        scheduler.happen("grow 0");
        Ok(vec![first, if scheduler.hand_over()? == "complete" { "complete twice" } else { "complete once" }])
    });
    run.scheduler.conditions.log.iter().flatten().for_each(|line| println!("{line}"));
    endings
}

impl Run {
    fn hand_over(&mut self) -> Result<&'static str, Violation> {
        let scheduler = &mut self.scheduler;
        let forgotten = scheduler.number(scheduler.nodes.len() * 6);
        (1..=scheduler.nodes.len())
            .filter(|node| *node != forgotten)
            .for_each(|node| scheduler.happen(&format!("arm {node}")));
        scheduler.draw_ailments();
        scheduler.conditions.has_faults = true;
        let one_in = [15, 40, 120][scheduler.number(3) - 1];
        for _ in 0..10 + scheduler.number(250 * scheduler.world.size.count()) {
            // These phases are short, and much depends on them.
            let is_critical =
                self.scheduler.world.phase() == Some(Phase::Removing) || self.is_about_to_remove();
            if self.scheduler.number(if is_critical { one_in / 5 } else { one_in }) == 1 {
                self.misbehave();
            }
            if self.scheduler.number(5) == 1 {
                self.provide();
            }
            self.abort_at_the_last_moment();
            self.abort_under_an_alarm();
            self.abort_without_a_place();
            self.scheduler.tick()?;
        }
        self.calm()
    }

    fn is_about_to_remove(&self) -> bool {
        let world = &self.scheduler.world;
        let is_due =
            |it: &Group| it.goal() == Some(Goal::Finish) && it.verified().count() == it.wanted.count();
        world.phase().is_some_and(Phase::is_undecided)
            && world.group().is_some_and(|it| is_due(it) && it.setback.is_none())
    }

    /// Chance alone would seldom find every legacy API server stopped.
    fn abort_at_the_last_moment(&mut self) {
        let scheduler = &mut self.scheduler;
        let have_stopped =
            scheduler.world.phase() == Some(Phase::Retiring) && !scheduler.world.legacy_api_answers();
        if have_stopped && scheduler.remote.is_none() && scheduler.number(80) == 1 {
            let (machine, which) = (scheduler.number(scheduler.world.size.count()), scheduler.number(2) - 1);
            scheduler.happen(&format!("on {machine} {}", ["abort-from-legacy", "abort-machine"][which]));
        }
    }

    /// Nor would it often raise an alarm when nothing else stands between the guardians and the removals.
    fn abort_under_an_alarm(&mut self) {
        let (scheduler, is_due) = (&self.scheduler, self.is_about_to_remove());
        let may = is_due && !self.is_fair && scheduler.remote.is_none() && !scheduler.world.legacy.is_empty();
        if may && self.scheduler.number(100) == 1 {
            self.scheduler.happen("alarm 1");
            self.scheduler.happen("abort-from-legacy");
        }
    }

    /// On a machine that was taken out, and has not tidied itself yet.
    fn abort_without_a_place(&mut self) {
        let is_untidy = |world: &World, it: &Machine| {
            let was_placed = it.state.is_some_and(|state| state.was_recorded && !state.intent.has_ended());
            was_placed && !it.destroyed && world.place_of(it).is_none()
        };
        if self.scheduler.remote.is_none()
            && self.scheduler.number(10) == 1
            && let Some(number) = self.turn_to(is_untidy)
        {
            self.scheduler.happen(&format!("on {number} abort busy"));
        }
    }

    fn turn_to(&mut self, is_wanted: impl Fn(&World, &Machine) -> bool) -> Option<u8> {
        let world = &self.scheduler.world;
        let mut hosts: Vec<_> =
            world.machines().filter(|it| is_wanted(world, it)).map(|it| it.host).collect();
        hosts.sort_unstable();
        let host = *hosts.get(self.scheduler.number(hosts.len().max(1)) - 1)?;
        self.scheduler.world.turn_to(host);
        Some(host % 10 + 1)
    }

    /// As `open-gate` and the provider do.
    fn provide(&mut self) {
        let (world, machines) = (&self.scheduler.world, &self.scheduler.machines);
        let has_room = match world.group() {
            Some(group) => {
                world.phase().is_some_and(Phase::is_a_hold)
                    && group.in_transit().is_none()
                    && group.places.len() < group.open
            }
            None => {
                world.machines().all(|machine| machine.state.is_none_or(|state| state.intent.has_ended()))
            }
        };
        if has_room && machines.values().all(|it| it.bootstrap.is_none()) {
            self.scheduler.world.keys.closed_admission = None;
            self.boot();
        }
    }

    fn boot(&mut self) {
        let is_spare = |world: &World, it: &Machine| {
            let is_out = it.destroyed
                || it.state.is_none_or(|state| state.intent == Intent::Aborted || !state.was_recorded);
            is_out && world.place_of(it).is_none() && world.member_of(it).is_none()
        };
        let Some(number) = self.turn_to(is_spare).filter(|_| self.scheduler.here().command.is_none()) else {
            return;
        };
        let scheduler = &mut self.scheduler;
        if scheduler.world.machine.destroyed {
            scheduler.happen(&format!("on {number} reimage"));
        }
        let may_fail = scheduler.conditions.has_faults && !self.is_fair;
        let defect =
            Defect::VARIANTS.get(scheduler.number(40)).filter(|_| may_fail).copied().unwrap_or_default();
        let flaws = [&FLAWS[..], &[Flaw::NotInTheBalancer]].concat();
        let flaw = flaws.get(scheduler.number(40) - 1).filter(|_| scheduler.conditions.has_faults);
        scheduler.world.has_suffered |= defect != Defect::None;
        (scheduler.world.machine.defect, scheduler.world.machine.flaws) =
            (defect, flaw.into_iter().copied().collect());
        scheduler.conditions.note("--", format_args!("{defect:?}, {flaw:?}"));
        if scheduler.lock_is_free() {
            scheduler.happen(&format!("on {number} bootstrap {}", self.hold));
        }
    }

    fn misbehave(&mut self) {
        let is_placed = self.scheduler.number(5) > 1;
        let number = self.turn_to(|world, it| !is_placed || world.place_of(it).is_some()).unwrap_or(1);
        let scheduler = &mut self.scheduler;
        scheduler.world.turn_to(scheduler.world.hosts().start() + number - 1);
        let (node, member) =
            (scheduler.number(scheduler.nodes.len()), scheduler.number(scheduler.world.legacy.len().max(1)));
        let waiver =
            WAIVERS.get(scheduler.number(30) - 1).filter(|_| !self.is_fair).copied().unwrap_or_default();
        let (is_free, phase, has_remote) =
            (scheduler.lock_is_free(), scheduler.world.phase(), scheduler.remote.is_some());
        let is_under_way = phase.is_some_and(|phase| phase != Phase::Complete);
        let (node_is_free, has_command) =
            (scheduler.nodes[node - 1].command.is_none(), scheduler.here().command.is_some());
        let own_serves = scheduler.world.own().is_some_and(|own| own.up && !own.member.is_learner)
            && scheduler.world.machine.node_registered;
        let is_idle = is_free && scheduler.here().bootstrap.is_none();
        let event = match scheduler.number(if self.is_fair { 33 } else { 84 }) {
            1..=6 if is_free => format!("finish {waiver}"),
            7..=9 if is_free => format!("switch {waiver}"),
            10 if !has_remote => "switch-undo".into(),
            11 if is_free || has_command && !has_remote => format!("abort {waiver}"),
            12 if !has_remote => format!("abort-from-legacy {waiver}"),
            13..=14 if !has_remote => format!("abort-machine {waiver}"),
            15 if !has_remote => format!("abort-machine here {waiver}"),
            16..=19 => return self.boot(),
            20..=21 if is_idle => format!("bootstrap {}", self.hold),
            22..=27 => "kill".into(),
            28..=31 => format!("elect {}", scheduler.number(10)),
            32..=33 if node_is_free && !scheduler.world.nodes[node - 1].agent_installed => {
                format!("arm {node}")
            }
            34..=37 if !scheduler.world.legacy.is_empty() => format!("cut {member}"),
            38..=47 => "heal".into(),
            48..=51 => "cut new".into(),
            52..=54 => "reboot".into(),
            55..=57 => "destroy".into(),
            58..=59 if own_serves && !scheduler.world.legacy.is_empty() => format!("remove {member}"),
            60 if phase.is_some_and(Phase::is_reversible) && !has_command => "remove new".into(),
            61..=62 if node_is_free => format!("undo {node}"),
            63 if node_is_free => format!("retire {node}"),
            64..=65 => format!("node {node} crashes"),
            66 => format!("node {node} agent-dies"),
            67..=68 => format!("node {node} loses-its-lease"),
            69 => format!("node {node} fills-its-disk"),
            70..=71 if is_under_way && own_serves => "flaw over-quota".into(),
            72 if is_under_way && !scheduler.world.legacy.is_empty() => format!("alarm {member}"),
            73..=74 => "flaw api-server-down".into(),
            75..=77 => "fix api-server-down".into(),
            78 => "stop-guardian".into(),
            79..=80 if scheduler.may_replace_a_member() => format!("replace {member}"),
            81 => "disarm".into(),
            84 => "ail worker-down".into(),
            _ => return,
        };
        scheduler.happen(&format!("on {number} {event}"));
    }

    /// The operator fixes what only an operator can, looks away for a time, then tries each way to an end.
    fn calm(&mut self) -> Result<&'static str, Violation> {
        self.scheduler.conditions.has_faults = false;
        self.scheduler.nodes.iter_mut().for_each(|node| node.agent_is_dead = false);
        self.scheduler.happen("heal");
        self.on_every_machine("fix api-server-down");
        self.scheduler.settle(None)?;
        self.on_every_machine("fix over-quota");
        self.scheduler.happen("disarm");
        self.on_every_machine("start-guardian");
        self.scheduler.undo_what_was_done_by_hand();
        self.does_not_linger_at_a_tie()?;

        let means_to_finish = self.scheduler.number(3) > 1;
        if means_to_finish {
            self.finish()?;
            let has_finished = self.scheduler.world.phase() == Some(Phase::Complete);
            demand(
                has_finished || !self.is_fair,
                Invariant::Ends,
                "nothing has failed, and yet it does not finish",
            )?;
        }
        self.scheduler.happen("abort-from-legacy take-as-legacy");
        self.scheduler.settle(None)?;
        if self.scheduler.world.phase().is_some_and(|phase| phase != Phase::Complete) {
            self.finish()?;
        }
        self.tidy_the_unplaced()?;
        self.ending()
    }

    fn on_every_machine(&mut self, event: &str) {
        let scheduler = &mut self.scheduler;
        scheduler.world.hosts().for_each(|host| scheduler.happen(&format!("on {} {event}", host % 10 + 1)));
    }

    fn does_not_linger_at_a_tie(&mut self) -> Verdict {
        let is_stuck = |world: &World| {
            let Some(record @ Record { group, .. }) = &world.keys.record else { return false };
            let has_guardian = |it: &Machine| {
                it.guardian_installed && !it.destroyed && world.place_of(it).is_some_and(|it| it.is_proven())
            };
            let is_awaiting = group.goal() == Some(Goal::Finish)
                && group.setback.is_none()
                && group.places.len() < group.open;
            group.places.len() > group.wanted.at_a_hold(world.old_voters())
                && record.phase.is_a_hold()
                && !is_awaiting
                && group.in_transit().is_none_or(|place| place.leaving.is_none())
                && world.etcd.takes_writes().is_ok()
                && world.has_legacy_members()
                && world.machines().any(has_guardian)
        };
        self.scheduler.settle(None)?;
        for _ in 0..LINGERING {
            if !is_stuck(&self.scheduler.world) {
                return self.scheduler.settle(None);
            }
            self.scheduler.tick()?;
        }
        demand(false, Invariant::Tie, "it lingers at a tie")
    }

    /// Takes the dead out, and lets the provider fill the places.
    fn finish(&mut self) -> Verdict {
        self.scheduler.world.machines_mut().for_each(|machine| machine.flaws.clear());
        self.scheduler.happen("cure");
        self.scheduler.happen("arm all");
        self.tidy_the_unplaced()?;
        for _ in 0..3 * self.scheduler.world.size.count() {
            let is_stuck = |world: &World, it: &Machine| {
                world.place_of(it).is_some_and(|place| it.destroyed || place.verified_member.is_none())
            };
            let is_fit = |world: &World, it: &Machine| !it.destroyed && world.place_of(it).is_some();
            match (self.scheduler.world.phase(), self.turn_to(is_stuck)) {
                (Some(Phase::Complete), _) => break,
                (Some(Phase::Aborting), _) => self.scheduler.happen("abort-from-legacy"),
                (Some(Phase::Joining | Phase::Verified | Phase::Switched), Some(number)) => {
                    self.scheduler.happen(&format!("on {number} abort-machine"))
                }
                (None, _) => self.provide(),
                _ => {
                    let Some(number) = self.turn_to(is_fit) else { break };
                    self.scheduler.settle(None)?;
                    self.scheduler.happen(&format!("on {number} finish take-as-legacy"));
                    self.provide();
                }
            }
            self.scheduler.settle(None)?;
        }
        Ok(())
    }

    /// A `prekubeadm` that was killed before it started its guardian leaves that to the operator.
    fn tidy_the_unplaced(&mut self) -> Verdict {
        let is_untidy = |world: &World, it: &Machine| {
            let is_over = world.place_of(it).is_none() || world.phase() == Some(Phase::Complete);
            is_over
                && !it.destroyed
                && !it.guardian_installed
                && it.state.is_some_and(|state| !state.intent.has_ended())
        };
        while let Some(number) = self.turn_to(is_untidy) {
            self.scheduler.happen(&format!("on {number} start-guardian anyway"));
        }
        self.scheduler.settle(None)
    }

    fn ending(&self) -> Result<&'static str, Violation> {
        let world = &self.scheduler.world;
        let is_tidy =
            world.machines().all(|it| it.destroyed || it.state.is_none_or(|state| state.intent.has_ended()));
        let is_lost = |machine: &Machine| machine.destroyed && world.member_of(machine).is_some();
        let is_unverified =
            |it: &Machine| world.place_of(it).is_some_and(|place| place.verified_member.is_none());
        let lost = world.machines().filter(|machine| is_lost(machine)).count();
        Ok(match world.phase() {
            _ if !world.etcd.has_quorum() && lost > 0 => "waits: the lost machines are needed for quorum",
            None if is_tidy => invariants::as_found(world).map(|()| "aborted")?,
            Some(Phase::Complete) if is_tidy => invariants::handed_over(world).map(|()| "complete")?,
            Some(Phase::Removing) if 2 * lost >= world.new_members().count() => {
                "waits: most machines were lost while removing"
            }
            Some(_)
                if !world.has_legacy_members()
                    && world.machines().any(|it| is_unverified(it) || is_lost(it)) =>
            {
                "refused: no way back, and no way on"
            }
            phase => {
                return Err(Violation { invariant: Invariant::Ends, detail: format!("stuck in {phase:?}") });
            }
        })
    }
}
