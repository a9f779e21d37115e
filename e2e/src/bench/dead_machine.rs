//! Where the stall comes from when a new machine dies without closing its connections.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::{Samples, Table};
use crate::cluster::{Layout, Legacy};
use crate::machine::Machine;
use crate::scenario::{Traffic, arm_retirement, reach_the_hold};
use crate::wait;
use crate::writer::{Connections, Writer};

/// Longer than a writer waits for an answer.
const SILENCE: Duration = Duration::from_secs(12);
const BEFORE: Duration = Duration::from_millis(500);

pub async fn measure(runs: usize) -> Result<String> {
    let legacy = Legacy::bare(Layout::Stacked(3)).await?;
    let new = legacy.new_machines(3).await?;
    arm_retirement(&legacy).await?;
    reach_the_hold(&legacy, &new).await?;
    let backends = Vec::from_iter(legacy.control_planes.iter().chain([&*new[0], &*new[1]]));

    let mut table = Table::new(&[
        "haproxy, and the dead member",
        "At a legacy API server",
        "New connections",
        "Kept connections",
    ]);
    for (setting, closes) in [("Default", false), ("`on-marked-down shutdown-sessions`", true)] {
        if closes {
            legacy.balancer.close_connections_when_down(backends.iter().copied()).await?;
        }
        for (role, leader) in [("follower", &legacy.etcd[0]), ("leader", &*new[1])] {
            let mut results = Vec::new();
            for _ in 0..runs {
                wait::until("leadership to move", async || make_leader(&legacy, leader).await).await?;
                results.push(stalls_without(&new[1], &legacy, backends.len()).await?);
            }
            let cells = [0, 1, 2].map(|at| Samples::seconds(&results, |stalls| stalls[at]).show(1, "s"));
            table.row(&format!("{setting}; a {role}"), cells);
        }
    }
    // A retiring API server is marked down too.
    let traffic = Traffic::start(&legacy, BEFORE).await?;
    new[0].handoff(&["switch"]).await?.ok()?;
    let switch = traffic.stop(&legacy).await?;
    Ok(format!(
        "The longest stall in a hold at 3+2: {runs} runs, on bare machines.\n\n{table}\nA switch with that setting: {switch}\n"
    ))
}

async fn make_leader(legacy: &Legacy, machine: &Machine) -> Result<()> {
    let (leader, members) = (legacy.leader(machine).await?, legacy.members(machine).await?);
    let member = members.iter().find(|it| it.name == machine.name()).context("it is no member")?;
    Ok(legacy.etcd_at(&leader).await?.move_leader(member.id).await?)
}

async fn stalls_without(victim: &Machine, legacy: &Legacy, backends: usize) -> Result<[Duration; 3]> {
    // With nothing else connecting, round robin gives each backend one of these.
    let kept = (0..backends).map(|_| Writer::to_api(legacy.admin()?, Connections::Kept));
    let kept = kept.collect::<Result<Vec<_>>>()?;
    sleep(BEFORE).await;
    let direct =
        Writer::to_api(legacy.api_at(&legacy.control_planes[1])?.access().clone(), Connections::Kept)?;
    let writers = [vec![direct], vec![legacy.api_writer()?], kept];
    sleep(BEFORE).await;
    victim.cut_off().await?;
    sleep(SILENCE).await;
    let mut longest = [Duration::ZERO; 3];
    for (longest, writers) in longest.iter_mut().zip(writers) {
        for writer in writers {
            *longest = writer.stop()?.longest_stall().max(*longest);
        }
    }
    victim.reconnect().await?;
    legacy.balancer.wait_until_it_uses(victim).await.map(|()| longest)
}
