//! Single decisions, on observations that the model reaches rarely or never. Each test plays some events,
//! and then alters what the planner sees.

mod cluster;
mod legacy_node;
mod machine;

use super::world::World;
use crate::handoff::model::{EtcdState, Record};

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
