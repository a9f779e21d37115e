//! One seeded run: a part with faults and an erratic operator, then a calm part. If that completes
//! the handoff, the cluster may grow and be handed over once more.

use strum::VariantArray;

use super::conditions::Conditions;
use super::invariants::{self, Invariant, Verdict, Violation};
use super::sabotage::Sabotage;
use super::scheduler::Scheduler;
use super::world::World;
use super::world::machine::{Defect, Flaw};
use super::world::traffic::Ailment;
use crate::handoff::model::{Intent, Phase};

/// Those that are there from the start. The others come as faults.
pub const FLAWS: [Flaw; 4] =
    [Flaw::UnreachableWebhook, Flaw::UnreachableOptionalWebhook, Flaw::WebhookDownForAll, Flaw::NodeNotReady];
pub const WAIVERS: [&str; 5] = ["retirement", "alarm", "endpoint", "new-api-server", "legacy-api-server"];

/// Gives the name of each ending. With `tracing`, it prints every move.
pub fn run(seed: u64, sabotage: Sabotage, tracing: bool) -> Result<Vec<&'static str>, Violation> {
    let mut conditions = Conditions::new(seed, sabotage);
    conditions.log = tracing.then(Vec::new);
    let random = &mut conditions.random;
    let (members, external) =
        ([1, 2, 3, 3, 5][random.usize(..5)], Some(random.u8(1..=3)).filter(|_| random.u8(..3) == 0));
    let mut world =
        World { lenient: random.u8(..4) == 0, has_vip: random.u8(..4) == 0, ..World::new(members, external) };
    world.etcd.db_bytes = seed % 2 * 4_000_000_000;
    let mut scheduler = Scheduler::new(world, conditions);
    scheduler.conditions.note(
        "--",
        format_args!("{members} members, external: {external:?}, vip: {}", scheduler.world.has_vip),
    );
    let endings = scheduler.hand_over().and_then(|first| {
        if first != "complete" || scheduler.world.machine.destroyed || scheduler.number(3) > 1 {
            return Ok(vec![first]);
        }
        let joiners = scheduler.number(2);
        scheduler.happen(&format!("grow {joiners}"));
        Ok(vec![first, if scheduler.hand_over()? == "complete" { "complete twice" } else { "complete once" }])
    });
    scheduler.conditions.log.iter().flatten().for_each(|line| println!("{line}"));
    endings
}

impl Scheduler {
    /// From 1 to `most`.
    pub fn number(&mut self, most: usize) -> usize {
        self.conditions.random.usize(1..=most)
    }

    pub fn happen(&mut self, event: &str) {
        self.conditions.note("--", format_args!("{event} (at {})", self.world.etcd.now));
        self.apply(&event.split_whitespace().collect::<Vec<_>>());
    }

    pub fn hand_over(&mut self) -> Result<&'static str, Violation> {
        let share_armed = self.number(4);
        for node in 1..=self.nodes.len() {
            if self.number(3) < share_armed {
                self.happen(&format!("arm {node}"));
            }
        }
        let flaw = FLAWS.get(self.number(16) - 1).copied();
        self.world.machine.flaws.extend(flaw);
        self.draw_ailments();
        self.conditions.has_faults = true;
        let one_in = [6, 15, 40][self.number(3) - 1];
        self.bootstrap();
        for _ in 0..10 + self.number(350) {
            if self.number(one_in) == 1 {
                self.misbehave();
            }
            self.cancel_after_confirming();
            self.tick()?;
        }
        self.calm()?;
        self.ending()
    }

    /// One in three clusters has something that breaks a vital sign.
    pub fn draw_ailments(&mut self) {
        let ailment = Ailment::VARIANTS.get(self.number(3 * Ailment::VARIANTS.len()) - 1).copied();
        self.conditions.note("--", format_args!("{ailment:?}"));
        self.world.traffic.ailments = ailment.into_iter().collect();
    }

    fn bootstrap(&mut self) {
        if self.world.machine.state.is_none_or(|state| state.intent == Intent::Aborted) {
            self.world.machine.defect = Defect::VARIANTS.get(self.number(24)).copied().unwrap_or_default();
            self.conditions
                .note("--", format_args!("{:?}, {:?}", self.world.machine.defect, self.world.machine.flaws));
        }
        let hold = if self.number(3) == 1 { "hold" } else { "" };
        self.happen(&format!("bootstrap {hold}"));
    }

    fn misbehave(&mut self) {
        let (node, member) = (self.number(self.nodes.len()), self.number(self.world.legacy.len().max(1)));
        let waiver = WAIVERS.get(self.number(20) - 1).copied().unwrap_or_default();
        let (is_free, phase) = (self.lock_is_free(), self.world.phase());
        let is_under_way = phase.is_some_and(|phase| phase != Phase::Complete);
        let node_is_free = self.nodes[node - 1].command.is_none();
        let own_serves = self.world.own().is_some_and(|own| own.up && !own.member.is_learner)
            && self.world.machine.node_registered;
        let event = match self.number(76) {
            1..=8 if is_free => format!("finish {waiver}"),
            9..=10 if is_free || self.here().command.is_some() && self.remote.is_none() => {
                format!("abort {waiver}")
            }
            11..=12 if self.remote.is_none() => format!("abort-from-legacy {waiver}"),
            13..=17 if is_free && self.here().bootstrap.is_none() => return self.bootstrap(),
            18..=21 => "kill".into(),
            22..=24 => format!("elect {}", self.number(6)),
            25..=28 if !self.world.legacy.is_empty() => format!("cut {member}"),
            29..=34 => "heal".into(),
            35..=36 => "cut new".into(),
            37..=38 => "reboot".into(),
            39 => "destroy".into(),
            40..=41 if own_serves && !self.world.legacy.is_empty() => format!("remove {member}"),
            42 if is_under_way && !self.world.legacy.is_empty() && self.here().command.is_none() => {
                "remove new".into()
            }
            43..=44 if node_is_free => format!("arm {node}"),
            45..=48 if node_is_free => format!("undo {node}"),
            49 if node_is_free => format!("retire {node}"),
            50 if self.nodes.iter().all(|it| it.command.is_none()) => "retire all".into(),
            51..=52 => format!("node {node} crashes"),
            53 => format!("node {node} agent-dies"),
            54..=55 => format!("node {node} loses-its-lease"),
            56 => format!("node {node} fills-its-disk"),
            57 if is_under_way && own_serves => "flaw over-quota".into(),
            58 if is_under_way && !self.world.legacy.is_empty() => format!("alarm {member}"),
            59 => "flaw api-server-down".into(),
            60 => "fix api-server-down".into(),
            63 if self.may_replace_a_member() => format!("replace {member}"),
            66..=72 if is_free => format!("switch {waiver}"),
            73..=75 if self.remote.is_none() => "switch-undo".into(),
            76 => "ail worker-down".into(),
            61..=62 => {
                self.happen("reboot");
                "sleep 1day".into()
            }
            _ => return,
        };
        self.happen(&event);
    }

    /// A recorded member stays, or the handoff would take the legacy side for gone.
    pub fn may_replace_a_member(&self) -> bool {
        matches!(self.world.phase(), Some(Phase::Verified | Phase::Retiring | Phase::Switched))
            && self.world.legacy.len() > 1
    }

    /// A dead agent's status stands until its lease runs out. Chance alone would seldom hit that moment.
    fn cancel_after_confirming(&mut self) {
        let node = self.number(self.nodes.len());
        let status = self.world.nodes[node - 1].status.as_ref();
        let has_confirmed = status.is_some_and(|(status, _)| status.retired_for.is_some());
        let may_cancel = matches!(self.world.phase(), Some(Phase::Retiring | Phase::Switched))
            && self.nodes[node - 1].command.is_none();
        if has_confirmed && may_cancel && self.number(60) == 1 {
            self.happen(&format!("node {node} agent-dies"));
            self.happen(&format!("undo {node}"));
        }
    }

    /// The operator fixes what only an operator can, then tries each way to an end.
    fn calm(&mut self) -> Verdict {
        self.conditions.has_faults = false;
        self.happen("heal");
        self.happen("fix api-server-down");
        self.nodes.iter_mut().for_each(|node| node.agent_is_dead = false);
        self.settle(None)?;
        self.happen("fix over-quota");
        self.happen("disarm");
        self.undo_what_was_done_by_hand();
        if self.number(2) == 1 {
            self.happen("cure");
        }
        let skipped = usize::from(self.number(3) == 1);
        for command in ["finish", "abort", "finish"].into_iter().skip(skipped) {
            self.settle(None)?;
            let is_unclaimed = self.world.machine.state.is_some_and(|state| state.intent == Intent::Join);
            match (command, self.world.machine.destroyed) {
                ("abort", true) => self.happen("abort-from-legacy take-as-legacy"),
                (_, true) => {}
                ("finish", _) if is_unclaimed => self.happen("postkubeadm take-as-legacy"),
                _ => self.happen(&format!("{command} take-as-legacy")),
            }
        }
        self.settle(None)?;
        // In `removing` that was refused.
        self.undo_what_was_done_by_hand();
        self.settle(None)
    }

    pub fn undo_what_was_done_by_hand(&mut self) {
        for node in 1..=self.nodes.len() {
            if self.world.nodes[node - 1].set_aside && !self.world.nodes[node - 1].agent_installed
                || self.world.nodes[node - 1].by_hand
            {
                self.happen(&format!("undo {node}"));
            }
        }
    }

    fn ending(&self) -> Result<&'static str, Violation> {
        let (world, machine) = (&self.world, &self.world.machine);
        let tidied = machine.destroyed || machine.state.is_none_or(|state| state.intent.has_ended());
        Ok(match world.phase() {
            _ if !world.etcd.has_quorum() && machine.destroyed => {
                "waits: the lost machine is needed for quorum"
            }
            None if tidied => invariants::as_found(world).map(|()| "aborted")?,
            Some(Phase::Complete) if machine.destroyed => "waits: the machine was lost afterwards",
            Some(Phase::Complete) if tidied => invariants::handed_over(world).map(|()| "complete")?,
            Some(Phase::Removing) if machine.destroyed => "waits: the machine was lost while removing",
            Some(_) if !world.has_legacy_members() && machine.defect != Defect::None => {
                "refused: no way back, and no way on"
            }
            phase => {
                return Err(Violation { invariant: Invariant::Ends, detail: format!("stuck in {phase:?}") });
            }
        })
    }
}
