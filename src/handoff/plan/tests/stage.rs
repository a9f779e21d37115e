//! Who is running, on which machine, and whose turn it is.

use super::actor::Actor;
use super::conditions::Conditions;
use super::invariants::{Invariant, Verdict, Violation, demand};
use super::node_actor::NodeActor;
use super::world::World;
use super::world::machine::{Defect, State};
use crate::handoff::model::facts::Command;
use crate::handoff::model::legacy_node::NodeCommand;
use crate::handoff::model::next::Next;
use crate::handoff::model::observation::Intent;
use crate::handoff::model::record::AttemptId;
use crate::handoff::model::step::Ending;
use crate::handoff::plan::opening::{self, Aborting, Finishing, Joining};

const LONGEST_RUN: u32 = 5000;
/// Longer than any wait of an agent, or than its lease.
const QUIET_TICKS: u32 = 25;
const KUBEADM_PATIENCE: u32 = 25;

#[derive(Default)]
pub struct NodeActors {
    pub agent: Option<NodeActor>,
    pub command: Option<NodeActor>,
    /// The agent has died, and nothing starts it again.
    pub agent_is_dead: bool,
    pub saves_no_snapshot: bool,
}

pub struct Stage {
    pub world: World,
    pub conditions: Conditions,
    /// The command that holds the first machine's lock, its guardian, and an `abort` without that lock.
    pub command: Option<Actor>,
    pub guardian: Option<Actor>,
    pub remote: Option<Actor>,
    pub nodes: Vec<NodeActors>,
    /// The `postkubeadm` that cloud-init runs after `prekubeadm` and kubeadm, whatever became of them.
    pub bootstrap: Option<Command>,
    attempts: u32,
}

impl Stage {
    pub fn new(world: World, conditions: Conditions) -> Self {
        let nodes = world.nodes.iter().map(|_| NodeActors::default()).collect();
        Self {
            world,
            conditions,
            command: None,
            guardian: None,
            remote: None,
            nodes,
            bootstrap: None,
            attempts: 0,
        }
    }

    pub fn grow(&mut self, joiners: u8) {
        self.world.grow(joiners);
        self.nodes = self.world.nodes.iter().map(|_| NodeActors::default()).collect();
        self.guardian = None;
    }

    /// Runs until no command is left and nobody acts any more, or else until an action of that name.
    pub fn settle(&mut self, until: Option<&str>) -> Verdict {
        let mut quiet = 0;
        for _ in 0..LONGEST_RUN {
            let actions = self.conditions.actions.0;
            self.tick()?;
            let acted = self.conditions.actions.0 > actions;
            let commands = [&self.command, &self.remote].into_iter().any(Option::is_some)
                || self.nodes.iter().any(|node| node.command.is_some());
            let is_booting = self.bootstrap.is_some() || self.world.machine.kubeadm.is_some();
            quiet = if acted || commands || is_booting { 0 } else { quiet + 1 };
            match until {
                Some(name) if acted && self.conditions.actions.1 == name => return Ok(()),
                None if quiet > QUIET_TICKS && (self.lock_is_free() || self.world.machine.destroyed) => {
                    return Ok(());
                }
                _ => {}
            }
        }
        demand(false, Invariant::Ends, "a command never ends")
    }

    pub fn tick(&mut self) -> Verdict {
        let kubelets_act = !self.conditions.dawdles(2);
        self.world.tick(&mut self.conditions.random, kubelets_act);
        let is_ready = self.world.machine.kubeadm.is_none() && self.lock_is_free();
        if let Some(postkubeadm) = self.bootstrap.take_if(|_| is_ready) {
            self.start(postkubeadm, &[]);
        }
        (0..self.nodes.len()).try_for_each(|index| self.tick_node(index))?;
        let (world, conditions) = (&mut self.world, &mut self.conditions);
        advance(&mut self.remote, world, conditions)?;
        if self.command.is_some() {
            if advance(&mut self.command, world, conditions)? == Some(Ending::Joined.into())
                && self.bootstrap.is_some()
            {
                self.kubeadm_init();
            }
        } else if world.machine.guardian_installed && !world.machine.destroyed {
            let guardian =
                self.guardian.get_or_insert_with(|| Actor::new(Command::Guardian, true, &[], world));
            // After a failure it tries again.
            if guardian.advance(world, conditions)?.is_some() {
                guardian.progress.expired.clear();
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
            world.nodes[index].word = None;
        }
        actors.agent_is_dead &= is_wanted;
        if is_wanted && !actors.agent_is_dead && actors.agent.is_none() {
            let flags: &[_] = if actors.saves_no_snapshot { &["no-snapshot"] } else { &[] };
            actors.agent = Some(NodeActor::new(NodeCommand::Agent, index, flags, world));
        }
        actors.agent.iter().filter(|_| !conditions.dawdles(2)).for_each(|agent| agent.renew(world));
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
        self.command.is_none()
            && self.guardian.as_ref().is_none_or(Actor::is_between_turns)
            && !self.world.machine.destroyed
    }

    pub fn kubeadm_init(&mut self) {
        let machine = &mut self.world.machine;
        if !machine.blocked && machine.defect != Defect::PreflightFails {
            (machine.kubeadm, machine.kubeadm_has_run) = (Some(KUBEADM_PATIENCE), true);
            (machine.etcd_manifest, machine.api_manifest) = (true, true);
        }
    }

    /// Runs a command on the first machine, which opens as the real one does. The lock must be free.
    pub fn start(&mut self, command: Command, flags: &[&str]) {
        let (is_dry, remembered) = (flags.contains(&"dry-run"), self.world.machine.clone());
        match self.open(command) {
            Ok(command) if is_dry => {
                Actor::new(command, true, flags, &self.world).rehearse(&self.world, &mut self.conditions);
                self.world.machine = remembered;
            }
            Ok(command) => {
                (self.command, self.guardian) = (Some(Actor::new(command, true, flags, &self.world)), None)
            }
            Err(end) => self.conditions.note(&format!("{command:?}"), format_args!("{end}")),
        }
    }

    fn open(&mut self, command: Command) -> Result<Command, String> {
        let machine = &mut self.world.machine;
        let refused =
            |refusal: crate::refusal::Refusal| format!("refused ({}): {}", refusal.name(), refusal.observed);
        if command == Command::Prekubeadm {
            let intent = machine.state.map(|state| state.intent);
            return match opening::joining(intent, machine.rebooted, machine.etcd_manifest).map_err(refused)? {
                Joining::Begin => self.begin().map(|()| command),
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
        Ok(command)
    }

    /// Stands for the checks, and for the state that they lead to.
    fn begin(&mut self) -> Result<(), String> {
        let (etcd, machine) = (&self.world.etcd, &mut self.world.machine);
        if !etcd.voters().all(|voter| voter.up) || !etcd.alarms.is_empty() || machine.kubeadm.is_some() {
            return Err("refused by the checks".into());
        }
        let is_recorded = |state: &State| {
            self.world.record.as_ref().is_some_and(|(record, _)| record.attempt == state.attempt)
        };
        let resumed = machine.state.filter(|state| !state.intent.has_ended() && is_recorded(state));
        self.attempts += 1;
        let attempt = resumed.map_or(AttemptId(self.attempts), |state| state.attempt);
        machine.state = Some(State { attempt, intent: Intent::Join, was_recorded: resumed.is_some() });
        (machine.rebooted, machine.config_edited, machine.kubeadm_has_run) = (false, false, false);
        (machine.api_set_aside, machine.blocked) = (false, true);
        machine.snapshot_written = machine.snapshot_written.filter(|_| resumed.is_some());
        Ok(())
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
