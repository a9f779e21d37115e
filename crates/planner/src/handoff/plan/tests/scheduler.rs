//! Who is running, on which machine, and whose turn it is.

use std::collections::BTreeMap;

use super::actor::Actor;
use super::conditions::Conditions;
use super::invariants::{self, Invariant, Verdict, Violation, demand};
use super::node_actor::NodeActor;
use super::sabotage::Sabotage;
use super::world::World;
use super::world::machine::Defect;
use crate::handoff::model::{AttemptId, Command, Ending, Next, NodeCommand};
use crate::handoff::plan::start;

const LONGEST_RUN: u32 = 5000;
/// Longer than any wait of an agent, or than its lease.
const QUIET_TICKS: u32 = 25;
const KUBEADM_TIMEOUT: u32 = 25;
/// After a failure, a guardian signs out for longer than its lease.
const GUARDIAN_REST: u64 = 18;

#[derive(Default)]
pub struct NodeActors {
    pub agent: Option<NodeActor>,
    pub command: Option<NodeActor>,
    /// The agent has died, and nothing starts it again.
    pub agent_is_dead: bool,
    pub saves_no_snapshot: bool,
}

#[derive(Default)]
pub struct MachineActors {
    /// It holds the machine's lock.
    pub command: Option<Actor>,
    pub guardian: Option<Actor>,
    /// The `postkubeadm` that cloud-init runs after `prekubeadm` and kubeadm, whatever became of them.
    pub bootstrap: Option<Command>,
    /// `prekubeadm` waits for its turn in this handoff, until this tick.
    pub queued: Option<(AttemptId, u64)>,
}

pub struct Scheduler {
    pub world: World,
    pub conditions: Conditions,
    /// By the last byte of each machine's address.
    pub machines: BTreeMap<u8, MachineActors>,
    /// An `abort` without a new machine's lock.
    pub remote: Option<Actor>,
    pending_abort: Option<Actor>,
    pub nodes: Vec<NodeActors>,
    /// How many attempts, claims and runs have been given a number.
    pub numbered: u32,
}

impl Scheduler {
    pub fn new(world: World, conditions: Conditions) -> Self {
        let nodes = world.nodes.iter().map(|_| NodeActors::default()).collect();
        Self {
            world,
            conditions,
            machines: BTreeMap::new(),
            remote: None,
            pending_abort: None,
            nodes,
            numbered: 0,
        }
    }

    pub fn grow(&mut self, joiners: u8) {
        self.world.grow(joiners);
        self.nodes = self.world.nodes.iter().map(|_| NodeActors::default()).collect();
        self.machines.clear();
    }

    /// Those on the machine that the world has turned to.
    pub fn here(&mut self) -> &mut MachineActors {
        self.machines.entry(self.world.machine.host).or_default()
    }

    pub fn is_busy(&self) -> bool {
        let is_at_work =
            |it: &MachineActors| it.command.is_some() || it.bootstrap.is_some() || it.queued.is_some();
        self.remote.is_some()
            || self.machines.values().any(is_at_work)
            || self.nodes.iter().any(|node| node.command.is_some())
            || self.world.machines().any(|machine| machine.kubeadm.is_some())
    }

    /// Runs until no command is left and nobody acts any more, or else until an action of that name.
    pub fn settle(&mut self, until: Option<&str>) -> Verdict {
        let mut quiet = 0;
        for _ in 0..LONGEST_RUN {
            self.conditions.actions.clear();
            self.tick()?;
            // Guardians take turns at a refusal that only the operator can lift.
            let has_acted = self.conditions.actions.iter().any(|action| action != "take-lead");
            // The vital signs take longer than that.
            let is_driven = self.world.keys.driver.is_some() && self.world.etcd.has_quorum();
            let is_watching = self.world.traffic.probes.is_some() && is_driven;
            quiet = if has_acted || is_watching || self.is_busy() { 0 } else { quiet + 1 };
            match until {
                Some(name) if self.conditions.actions.iter().any(|action| action == name) => return Ok(()),
                None if quiet > QUIET_TICKS && (self.lock_is_free() || self.world.machine.destroyed) => {
                    return Ok(());
                }
                _ => {}
            }
        }
        demand(false, Invariant::Ends, "a command never ends")
    }

    pub fn tick(&mut self) -> Verdict {
        let (kubelets_act, acting) = (!self.conditions.is_late(2), self.world.machine.host);
        self.world.tick(&mut self.conditions.random, kubelets_act);
        for host in self.world.hosts() {
            self.world.turn_to(host);
            self.go_on_booting();
        }
        (0..self.nodes.len()).try_for_each(|index| self.tick_node(index))?;
        advance(&mut self.remote, &mut self.world, &mut self.conditions)?;
        self.tick_pending_abort()?;
        for host in self.world.hosts() {
            self.world.turn_to(host);
            self.tick_machine()?;
        }
        self.world.turn_to(acting);
        invariants::is_no_weaker(&self.world)
    }

    fn tick_pending_abort(&mut self) -> Verdict {
        let (world, is_forgotten) =
            (&mut self.world, self.conditions.sabotage == Sabotage::ForgetARefusedAbort);
        let Some((attempt, host)) = world.unwritten_abort.filter(|_| !is_forgotten) else { return Ok(()) };
        self.pending_abort.take_if(|it| (it.progress.attempt, it.host) != (Some(attempt), host));
        self.pending_abort
            .get_or_insert_with(|| Actor::pending_abort(attempt, host, world, &mut self.numbered));
        match advance(&mut self.pending_abort, world, &mut self.conditions)? {
            Some(Next::Refuse(refusal)) if start::abort_stays_pending(&refusal) => {}
            Some(Next::Refuse(_) | Next::Done(_)) => world.unwritten_abort = None,
            _ => {}
        }
        Ok(())
    }

    fn go_on_booting(&mut self) {
        if self.here().queued.is_some() && self.lock_is_free() {
            self.start(Command::Prekubeadm, &[]);
        }
        let is_ready =
            self.world.machine.kubeadm.is_none() && self.lock_is_free() && self.here().queued.is_none();
        if let Some(postkubeadm) = self.here().bootstrap.take_if(|_| is_ready) {
            self.start(postkubeadm, &[]);
        }
    }

    fn tick_machine(&mut self) -> Verdict {
        let (world, conditions) = (&mut self.world, &mut self.conditions);
        let actors = self.machines.entry(world.machine.host).or_default();
        if actors.command.is_some() {
            if advance(&mut actors.command, world, conditions)? == Some(Ending::Joined.into())
                && actors.bootstrap.is_some()
            {
                self.kubeadm_init();
            }
        } else if world.machine.guardian_installed
            && !world.machine.destroyed
            && world.machine.guardian_rests_until <= world.etcd.now
        {
            let guardian = actors
                .guardian
                .get_or_insert_with(|| Actor::new(Command::Guardian, true, &[], world, &mut self.numbered));
            // After a failure it tries again.
            if guardian.advance(world, conditions)?.is_some() {
                guardian.progress.expired.clear();
                if world.machine.guardian_installed {
                    (world.machine.guardian_signed_in_until, world.machine.guardian_rests_until) =
                        (0, world.etcd.now + GUARDIAN_REST);
                }
            }
        }
        Ok(())
    }

    fn tick_node(&mut self, index: usize) -> Verdict {
        let (world, conditions, actors) = (&mut self.world, &mut self.conditions, &mut self.nodes[index]);
        let is_wanted = world.nodes[index].agent_installed;
        if actors.agent.take_if(|_| !is_wanted).is_some()
            && world.etcd.answers().is_ok()
            && !world.nodes[index].lease_cut
        {
            world.nodes[index].status = None;
        }
        actors.agent_is_dead &= is_wanted;
        if is_wanted && !actors.agent_is_dead && actors.agent.is_none() {
            let flags: &[_] = if actors.saves_no_snapshot { &["no-snapshot"] } else { &[] };
            actors.agent = Some(NodeActor::new(NodeCommand::Agent, index, flags, world));
        }
        actors.agent.iter().filter(|_| !conditions.is_late(2)).for_each(|agent| agent.renew(world));
        // A command takes the node's lock between two of the agent's turns.
        let has_lock =
            actors.command.is_some() && actors.agent.as_ref().is_none_or(NodeActor::is_between_turns);
        let slot = if has_lock { &mut actors.command } else { &mut actors.agent };
        if let Some(actor) = slot
            && actor.advance(world, conditions)?
        {
            *slot = None;
        }
        Ok(())
    }

    pub fn lock_is_free(&self) -> bool {
        let is_idle = |it: &MachineActors| {
            it.command.is_none() && it.guardian.as_ref().is_none_or(Actor::is_between_turns)
        };
        self.machines.get(&self.world.machine.host).is_none_or(is_idle) && !self.world.machine.destroyed
    }

    pub fn kubeadm_init(&mut self) {
        let machine = &mut self.world.machine;
        if !machine.blocked && machine.defect != Defect::PreflightFails {
            (machine.kubeadm, machine.kubeadm_has_run) = (Some(KUBEADM_TIMEOUT), true);
            (machine.etcd_manifest, machine.api_manifest) = (true, true);
        }
    }
}

/// Empties the slot once its actor has stopped, and gives the answer on which it did.
fn advance(
    slot: &mut Option<Actor>,
    world: &mut World,
    conditions: &mut Conditions,
) -> Result<Option<Next>, Violation> {
    let Some(actor) = slot else { return Ok(None) };
    let end = actor.advance(world, conditions)?;
    slot.take_if(|_| end.is_some());
    Ok(end)
}
