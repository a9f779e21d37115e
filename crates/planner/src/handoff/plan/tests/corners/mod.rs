//! Single decisions, on observations that the model reaches rarely or never. Each test plays some events,
//! and then alters what the planner sees.

mod cluster;
mod legacy_node;
mod machine;
mod several;
mod start;

use super::actor::Actor;
use super::world::{World, time};
use crate::handoff::model::{
    Command, EtcdState, Intent, Local, Next, Observation, Phase, Probe, Record, RunOptions, RunState,
};
use crate::handoff::plan::context::{Context, Handoff, Rule};
use crate::handoff::plan::plan;

const HOLD: &str = "cluster 1; given bootstrap hold";
const TWO_OF_THREE: &str =
    "cluster 3 members=3; given arm all; given on 1 bootstrap hold; given on 2 bootstrap hold";

/// `events` are those of the examples, with `; ` between them.
fn after(events: &str) -> World {
    let mut scheduler = None;
    super::examples::play(&format!("{}\nticks 0", events.replace("; ", "\n")), &mut scheduler).unwrap();
    scheduler.unwrap().world
}

fn seen(world: &World) -> EtcdState {
    world.etcd_state(world.etcd.view()).unwrap()
}

fn record(shared: &mut EtcdState) -> &mut Record {
    shared.keys.record.as_mut().unwrap()
}

/// What the planner is handed on the machine that acted last.
struct Case {
    world: World,
    shared: EtcdState,
    local: Local,
    /// The world answers the other probes.
    failing: Option<Probe>,
    run: RunState,
    options: RunOptions,
}

impl Case {
    fn after(events: &str) -> Self {
        let world = after(events);
        let (shared, local) = (seen(&world), world.local().unwrap());
        let options = Actor::new(Command::Finish, true, &[], &world, &mut 100).options;
        Self { world, shared, local, failing: None, run: RunState::default(), options }
    }

    fn aborting(events: &str) -> Self {
        let mut case = Self::after(events);
        (record(&mut case.shared).phase, case.local.intent) = (Phase::Aborting, Intent::Abort);
        case
    }

    fn observation(&self) -> Observation {
        Observation {
            now: time(self.world.etcd.now),
            etcd: Ok(self.shared.clone()),
            local: Some(self.local.clone()),
            answers: self.failing.map(|probe| (probe, Err("no".into()))).into_iter().collect(),
        }
    }

    /// Asks one rule, as `finish` would.
    fn ask(&self, rule: impl Fn(&Handoff) -> Rule) -> Rule {
        rule(&Context::new(&self.observation(), &self.run, &self.options).unwrap().handoff().unwrap())
    }

    fn plan(&self, command: Command) -> Next {
        let mut observation = self.observation();
        loop {
            match plan(&observation, &self.run, &RunOptions { command, ..self.options.clone() }) {
                Next::Ask(probe) => {
                    let earlier = observation.answers.insert(probe, self.world.answer(probe));
                    assert_eq!(earlier, None, "it asks twice");
                }
                plan => return plan,
            }
        }
    }
}
