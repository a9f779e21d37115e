//! The place that ends the legacy members' quorum opens only when nothing else stands in the way.

use anyhow::Result;
use lab::cluster::Layout;

use super::stage::{Stage, open_the_last_place, places, status};
use crate::handoff::{assert_says, refused};

const CLOSED: [&str; 3] = ["capi-1 verified", "capi-2 verified", "closed"];

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn stays_closed_for_a_missing_backend_and_for_an_unarmed_node() -> Result<()> {
    let stage = Stage::set(Layout::External(3)).await?;
    let (first, second) = (stage.join().await?, stage.join().await?);

    stage.legacy.balancer.remove(&first).await?;
    let said = refused(second.handoff(&["finish", "--endpoint-timeout", "3s"]).await?, &["endpoint"])?;
    assert_says(&said, &["does not lead to capi-1", "load balancer"]);
    let seen = status(stage.old()).await?;
    assert_eq!(places(&seen), CLOSED);
    assert_eq!(seen.json()["setback"]["name"], "endpoint");
    stage.legacy.balancer.add(&first).await?;

    stage.old().handoff(&["retire", "--undo"]).await?.ok()?;
    let said = refused(first.handoff(&["finish"]).await?, &["retirement"])?;
    assert_says(&said, &["does not run on legacy-1"]);
    assert_eq!(places(&status(&second).await?), CLOSED);

    stage.old().handoff(&["retire", "--on-handoff"]).await?.ok()?;
    open_the_last_place(&second, &[]).await?;
    stage.abort_from(stage.old()).await?;
    stage.end().await.map(drop)
}
