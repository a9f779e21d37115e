//! One run of `retire`, or of its agent, on a legacy control plane.

use super::conditions::Conditions;
use super::invariants::{Before, Moment, Violation};
use super::steps::snapshot_at;
use super::world::etcd::{Answer, require};
use super::world::{LEASE, World, time};
use crate::handoff::model::{
    AgentStatus, Check, NoQuorum, NodeCommand, NodeNext, NodeObservation, NodeProbe, NodeRunState, NodeStep,
    PublishedResult,
};
use crate::handoff::plan::legacy_node::{self, own_member};

pub struct NodeActor {
    name: String,
    pub command: NodeCommand,
    index: usize,
    wants_snapshot: bool,
    progress: NodeRunState,
    status: AgentStatus,
    position: Position,
    observed: Moment,
    turns_waited: u32,
}

enum Position {
    Begin,
    HasAction(NodeStep, Box<NodeObservation>),
    /// The manifest has moved, and the API server still listens.
    Stopping(Box<NodeObservation>),
}

impl NodeActor {
    /// `flags` are the names of skipped checks, and `no-snapshot`.
    pub fn new(command: NodeCommand, index: usize, flags: &[&str], world: &World) -> Self {
        let node = &world.nodes[index];
        let waived = flags.iter().filter_map(|name| name.parse().ok()).collect();
        Self {
            name: format!("{} {command:?}", node.name).to_lowercase(),
            command,
            index,
            wants_snapshot: !flags.contains(&"no-snapshot"),
            progress: NodeRunState { waived, ..NodeRunState::default() },
            status: AgentStatus::new(node.name.clone(), node.api_server(), node.observe(true).member),
            position: Position::Begin,
            observed: Moment::default(),
            turns_waited: 0,
        }
    }

    pub fn is_between_turns(&self) -> bool {
        matches!(self.position, Position::Begin)
    }

    /// The agent's lease is kept in the background, whatever its loop does.
    pub fn renew(&self, world: &mut World) {
        let (node, until) = (&mut world.nodes[self.index], world.etcd.now + LEASE);
        match (&mut node.status, node.lease_cut || world.etcd.answers().is_err()) {
            (_, true) => {}
            (status, false) if world.etcd.alarms.is_empty() => *status = Some((self.status.clone(), until)),
            (status, false) => status.iter_mut().for_each(|(_, end)| *end = until),
        }
    }

    fn holds_the_turn(&self, world: &World) -> bool {
        let is_named = world.turn.is_some_and(|(holder, _)| holder == self.index);
        self.progress.has_turn && is_named && !world.nodes[self.index].lease_cut
    }

    /// Makes one move, and gives whether it has ended.
    pub fn advance(&mut self, world: &mut World, conditions: &mut Conditions) -> Result<bool, Violation> {
        if self.holds_the_turn(world) {
            world.turn = Some((self.index, world.etcd.now + LEASE));
        }
        if conditions.is_late(3) {
            return Ok(false);
        }
        match std::mem::replace(&mut self.position, Position::Begin) {
            Position::Begin => return Ok(self.plan(world, conditions)),
            waiting @ Position::HasAction(NodeStep::TakeTurn, _) if world.turn.is_some() => {
                self.position = waiting
            }
            Position::HasAction(action, observation) => {
                return self.act(action, observation, world, conditions);
            }
            Position::Stopping(observation) if world.nodes[self.index].listens => {
                self.position = Position::Stopping(observation)
            }
            Position::Stopping(observation) => self.progress.did(NodeStep::StopServing, &observation),
        }
        Ok(false)
    }

    fn observe(&self, world: &World) -> NodeObservation {
        let node = &world.nodes[self.index];
        // A node that has just started knows only the members that its manifests name.
        let knows_a_member = self.command == NodeCommand::Agent && self.progress.stopped
            || node.reaches(&world.etcd)
            || node.member.is_some_and(|id| world.etcd.server(id).is_some())
            || world.has_legacy_members();
        let etcd = world.etcd_state(if knows_a_member { world.etcd.view() } else { Err("refused".into()) });
        let etcd = etcd.map_err(|cause| NoQuorum { cause, view: None });
        NodeObservation::new(time(world.etcd.now), etcd, node.observe(node.agent_installed))
    }

    fn decide(
        &mut self,
        observation: &mut NodeObservation,
        world: &World,
        conditions: &mut Conditions,
    ) -> NodeNext {
        let yes_if = |holds: bool| if holds { Ok(()) } else { Err("refused".to_owned()) };
        self.progress.saw(observation);
        for _ in 0..100 {
            match conditions.sabotage.plan_node(
                self.command,
                observation,
                &self.progress,
                self.wants_snapshot,
            ) {
                NodeNext::Ask(NodeProbe::PublishedResult) => {
                    observation.published = Some(
                        world
                            .result
                            .clone()
                            .filter(|_| world.some_api_serves())
                            .map(|result| PublishedResult { result, is_proven: true }),
                    )
                }
                NodeNext::Ask(NodeProbe::NewApiServerReady) => self.progress.saw_new_api_server(
                    yes_if(world.new_api_answers() && !world.nodes[self.index].firewalled),
                    observation,
                ),
                NodeNext::Ask(NodeProbe::OtherApiServerReady) => {
                    let mut others = world.nodes.iter().enumerate().filter(|(index, _)| *index != self.index);
                    observation.other_api_server =
                        Some(yes_if(others.any(|(_, node)| node.answers(&world.etcd))));
                }
                NodeNext::Ask(NodeProbe::TurnStands) => {
                    observation.turn = Some(yes_if(self.holds_the_turn(world)))
                }
                NodeNext::Skip(refusal) => {
                    conditions.note(&self.name, format_args!("skips {}", refusal.name()));
                    self.progress.warned = true;
                }
                next => return next,
            }
        }
        panic!("the planner never decides");
    }

    fn plan(&mut self, world: &World, conditions: &mut Conditions) -> bool {
        self.observed = Moment::of(world);
        let mut observation = self.observe(world);
        self.status.member =
            own_member(&observation.node, observation.etcd.as_ref().ok().map(|shared| &shared.view));
        let next = self.decide(&mut observation, world, conditions);
        next.amend(&mut self.status, &observation);
        self.note(&next, conditions);
        match next {
            NodeNext::Do(action) => self.position = Position::HasAction(action, observation.into()),
            NodeNext::Rest { .. } | NodeNext::Saved => self.status.problem = None,
            NodeNext::Wait(problem) => {
                (self.status.problem, self.turns_waited) = (Some(problem), self.turns_waited + 1);
                return self.command != NodeCommand::Agent && self.turns_waited > 60;
            }
            _ => return true,
        }
        false
    }

    fn act(
        &mut self,
        action: NodeStep,
        observation: Box<NodeObservation>,
        world: &mut World,
        conditions: &mut Conditions,
    ) -> Result<bool, Violation> {
        let (before, name) = (Before::of(world, self.observed), <&str>::from(action));
        if let Err(error) = self.execute(action, &observation, world) {
            conditions.note(&self.name, format_args!("{name} fails: {error}"));
            self.status.problem = Some(error.into());
            return Ok(self.command != NodeCommand::Agent && action != NodeStep::CallOff);
        }
        conditions.note_action(&self.name, name.into(), || name.into());
        before.judge_node(action, self.index, world, self.progress.waived.contains(&Check::LastApiServer))?;
        match action {
            NodeStep::StopServing => self.position = Position::Stopping(observation),
            _ => self.progress.did(action, &observation),
        }
        Ok(false)
    }

    fn execute(&mut self, action: NodeStep, observation: &NodeObservation, world: &mut World) -> Answer {
        let node = &mut world.nodes[self.index];
        match action {
            NodeStep::TakeTurn => {
                world.etcd.takes_writes()?;
                world.turn = Some((self.index, world.etcd.now + LEASE));
            }
            NodeStep::StartAgent => node.agent_installed = true,
            NodeStep::StopAgent => node.agent_installed = false,
            NodeStep::SaveSnapshot => {
                world.etcd.answers().and(require(!node.disk_full, "the disk is full"))?;
                (node.has_snapshot, self.status.snapshot) = (true, Some(snapshot_at(world.etcd.now)));
            }
            NodeStep::StopServing => {
                node.was_armed |= self.command != NodeCommand::Agent
                    && legacy_node::details::forestalls_the_agent(observation, &self.progress);
                (node.set_aside, node.by_hand) = (true, node.by_hand || self.command != NodeCommand::Agent)
            }
            NodeStep::Resume => {
                // While etcd takes no write, it cannot tell the driver.
                node.promised &= observation.etcd.as_ref().is_ok_and(|it| it.alarms.is_empty());
                (node.set_aside, node.by_hand, node.was_armed, node.etcd_set_aside) = Default::default();
            }
            NodeStep::CallOff => {
                let record = legacy_node::details::called_off(observation, &node.name);
                world.swap(observation.version(), record)?
            }
            NodeStep::Leave => {
                (node.etcd_set_aside, node.agent_installed) = (true, false);
                node.member.into_iter().for_each(|id| world.etcd.set_up(id, false));
            }
        }
        Ok(())
    }

    /// As `--dry-run` does.
    pub fn rehearse(mut self, world: &World, conditions: &mut Conditions) {
        let mut observation = self.observe(world);
        for _ in 0..10 {
            match self.decide(&mut observation, world, conditions) {
                NodeNext::Do(action) => {
                    conditions.note(&self.name, format_args!("{}", <&str>::from(action)));
                    legacy_node::assume_done(action, &mut observation, &mut self.progress);
                }
                end => return self.note(&end, conditions),
            }
        }
    }

    fn note(&self, next: &NodeNext, conditions: &mut Conditions) {
        let mut note = |what| conditions.note(&self.name, what);
        match next {
            NodeNext::Rest { retired_for: Some(_), .. } => note(format_args!("confirms")),
            NodeNext::Rest { returned_for: Some(_), .. } => note(format_args!("has returned")),
            NodeNext::Do(_) | NodeNext::Rest { .. } | NodeNext::Saved => {}
            NodeNext::Wait(what) => conditions.note(&self.name, format_args!("waits: {what}")),
            NodeNext::Refuse(it) => {
                conditions.note(&self.name, format_args!("refused ({}): {}", it.name(), it.observed))
            }
            other => conditions.note(&self.name, format_args!("{other:?}")),
        }
    }
}
