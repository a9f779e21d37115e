//! Commands that contradict each other run at once, under writes. Any may win, but the end must be one state.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::cluster::Layout;
use lab::machine::Machine;
use lab::process::Ran;
use lab::scenario::{a_deployment_works, hold_alone};
use lab::wait;

use super::states::{await_either, ensure_no_probes, switch};
use crate::handoff::{api_serves, await_phase, phase};
use crate::several::stage::Stage;

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn at_one_and_one_where_finish_can_win() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(1)).await?;
    let new = hold_alone(&stage.legacy).await?;
    race(stage, [&new, &new]).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn at_three_and_two_from_different_machines() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(3)).await?;
    let (first, second) = (stage.join().await?, stage.join().await?);
    race(stage, [&first, &second]).await
}

async fn race(stage: Stage, [first, second]: [&Machine; 2]) -> Result<()> {
    let (legacy, old) = (&stage.legacy, stage.old());
    let late = async {
        wait::until_true("the switch to begin", async || Ok(phase(old).await? != "verified")).await?;
        at_once(&[(old, "switch --undo"), (second, "switch")]).await
    };
    let early = [(first, "switch")];
    tokio::try_join!(at_once(&early), late)?;
    if !await_either(legacy, first).await? {
        switch(legacy, first).await?;
    }

    let other = legacy.control_planes.last().unwrap_or(old);
    // At 3+2 it waits for a machine that never comes.
    let finish = (first, "finish --timeout 60s");
    let ran = at_once(&[finish, (other, "abort"), (old, "switch --undo"), (second, "switch")]).await?;
    match [&ran[0], &ran[1]].map(|ran| ran.status == 0 && ran.json()["outcome"] == "done") {
        [true, true] => panic!("both finish and abort claim success:\n{}\n{}", ran[0], ran[1]),
        [true, false] => {
            await_phase(first, "complete").await?;
            assert_eq!(legacy.member_names(first).await?, [first.name()]);
            stage.legacy_api_servers_have_stopped().await?;
        }
        [false, true] => {
            try_join_all(legacy.control_planes.iter().map(|machine| api_serves(legacy, machine))).await?;
            stage.found.verify(legacy).await?;
        }
        [false, false] => await_either(legacy, first).await.map(drop)?,
    }
    stage.serves().await?;
    a_deployment_works(&legacy.api()?).await?;
    ensure_no_probes(legacy).await?;
    stage.end().await.map(drop)
}

/// A loser may refuse or fail, but not crash.
async fn at_once(commands: &[(&Machine, &str)]) -> Result<Vec<Ran>> {
    try_join_all(commands.iter().map(async |(machine, command)| {
        let ran = machine.handoff(&Vec::from_iter(command.split(' '))).await?;
        ensure!([0, 1, 3].contains(&ran.status), "{ran}");
        Ok(ran)
    }))
    .await
}
