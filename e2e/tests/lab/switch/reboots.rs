//! Each machine of a switched handoff loses power, one at a time, under writes.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings};
use lab::network::Lab;
use lab::scenario::{a_deployment_works, hold_alone};

use super::states::{await_either, await_switched, switch, undo};
use crate::handoff::{api_serves, start_guardian};
use crate::several::stage::{Stage, status};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn it_stays_switched_at_three_and_two() -> Result<()> {
    let stage = Stage::set(Layout::Stacked(3)).await?;
    let (legacy, new) = (&stage.legacy, [stage.join().await?, stage.join().await?]);
    switch(legacy, &new[0]).await?;
    let since = async || anyhow::Ok(status(&new[0]).await?.json()["switch"]["since"].clone());
    let before = since().await?;

    // Without systemd, the test starts each service again.
    for machine in &legacy.control_planes {
        machine.reboot().await?;
        legacy.members(machine).await?;
        machine.handoff(&["retire", "--on-handoff"]).await?.ok()?;
        await_switched(legacy, machine).await?;
    }
    for machine in &new {
        machine.reboot().await?;
        start_guardian(machine).await?;
        api_serves(legacy, machine).await?;
        legacy.balancer.wait_until_it_uses(machine).await?;
        await_switched(legacy, machine).await?;
    }
    a_deployment_works(&legacy.api()?).await?;
    assert_eq!(since().await?, before);
    undo(legacy, stage.old()).await?;
    stage.end().await.map(drop)
}

mod kind {
    use super::*;

    /// At 1+1 a reboot costs the quorum, and no API server serves meanwhile. So going back is right too.
    #[tokio::test]
    #[ignore = "slow: e2e/run scenarios switch::"]
    async fn it_ends_switched_or_returned_at_one_and_one() -> Result<()> {
        let legacy = Legacy::start(&Lab::kind().await?, Layout::Stacked(1), Settings::default()).await?;
        let stage = Stage::around(legacy).await?;
        let (legacy, new) = (&stage.legacy, hold_alone(&stage.legacy).await?);
        let mut is_switched = false;
        for machine in [stage.old(), &new] {
            if !is_switched {
                switch(legacy, &new).await?;
            }
            machine.reboot().await?;
            api_serves(legacy, &new).await?;
            stage.serves().await?;
            a_deployment_works(&legacy.api()?).await?;
            is_switched = await_either(legacy, &new).await?;
        }
        stage.end().await.map(drop)
    }
}
