//! A load balancer that cannot route the only new machine to itself.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use lab::scenario::arm_retirement;

use crate::handoff::{assert_says, refused};

#[tokio::test]
#[ignore = "slow: e2e/run scenarios switch::"]
async fn only_a_switch_can_prove_that_the_endpoint_leads_there() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let first = legacy.first_machine().await?;
    first.prekubeadm(&[]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    first.postkubeadm(&["--hold"]).await?.ok()?;
    legacy.balancer.wait_until_it_uses(&first).await?;
    legacy.balancer.never_route_back_to(&first).await?;

    let unarmed = first.handoff(&["finish", "--endpoint-timeout=1s"]).await?;
    assert_says(
        &refused(unarmed, &["endpoint"])?,
        &["cannot route a machine to itself", "retire --on-handoff"],
    );

    arm_retirement(&legacy).await?;
    // Its own kubelet has no way to the API either.
    let finished = first.handoff(&["finish", "--skip-node", first.name()]).await?.ok()?.json();
    assert_says(&finished["warnings"].to_string(), &["cannot route a machine to itself"]);
    assert_eq!(finished["vitalSignsProven"], true);
    Ok(())
}
