//! Kills the command after each step, under writes. The guardian dies with it, and is started again.

use anyhow::Result;
use lab::cluster::Layout;
use lab::scenario::hold_alone;

use super::states::{await_switched, ensure_held, ensure_no_probes, switch};
use crate::handoff::{await_phase, start_guardian};
use crate::several::stage::{Stage, kill_after, status};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn the_guardian_or_a_rerun_goes_on_after_each_step() -> Result<()> {
    let stage = Stage::set(Layout::External(1)).await?;
    let (legacy, new) = (&stage.legacy, hold_alone(&stage.legacy).await?);
    let kill = async |command, point| {
        kill_after(&new, command, point).await?;
        start_guardian(&new).await
    };
    let holds = async || {
        await_phase(&new, "verified").await?;
        ensure_held(legacy, &new).await?;
        ensure_no_probes(legacy).await
    };

    for point in ["state-goal", "take-lead"] {
        kill("switch", point).await?;
        holds().await?;
    }
    for point in ["enter-retiring", "create-probes"] {
        kill("switch", point).await?;
        holds().await?;
        assert_eq!(status(&new).await?.json()["setback"]["name"], "interrupted", "after {point}");
    }
    // Here the rerun comes at once, and must wait for the guardian to go back.
    kill("switch", "delete-probes").await?;
    kill("switch", "enter-switched").await?;
    new.handoff(&["switch"]).await?.ok()?;
    await_switched(legacy, &new).await?;

    for point in ["undo", "enter-verified"] {
        kill("switch --undo", point).await?;
        holds().await?;
        switch(legacy, &new).await?;
    }

    kill("finish", "enter-removing").await?;
    await_phase(&new, "complete").await?;
    assert_eq!(legacy.member_names(&new).await?, [new.name()]);
    ensure_no_probes(legacy).await?;
    stage.end().await.map(drop)
}
