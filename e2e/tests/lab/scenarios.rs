//! The path where all goes well, from each legacy layout to three stacked members.

use std::time::Duration;

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings};
use lab::network::Lab;
use lab::scenario::{Handoff, stays_ready};

/// Makes two tests of an `async fn(Lab)`: a quick one on bare machines and a slow one on kind nodes.
macro_rules! in_both_labs {
    ($($scenario:ident),+ $(,)?) => {
        mod bare {$(
            #[tokio::test]
            async fn $scenario() -> anyhow::Result<()> {
                super::$scenario(lab::network::Lab::bare()?).await
            }
        )+}
        mod kind {$(
            #[tokio::test]
            #[ignore = "slow: e2e/run scenarios"]
            async fn $scenario() -> anyhow::Result<()> {
                super::$scenario(lab::network::Lab::kind().await?).await
            }
        )+}
    };
}
pub(crate) use in_both_labs;

in_both_labs!(three_external_members, three_stacked_control_planes, one_stacked_control_plane);

async fn three_external_members(lab: Lab) -> Result<()> {
    hand_over_and_grow(&lab, Layout::External(3)).await
}

async fn three_stacked_control_planes(lab: Lab) -> Result<()> {
    hand_over_and_grow(&lab, Layout::Stacked(3)).await
}

async fn one_stacked_control_plane(lab: Lab) -> Result<()> {
    hand_over_and_grow(&lab, Layout::Stacked(1)).await
}

async fn hand_over_and_grow(lab: &Lab, layout: Layout) -> Result<()> {
    let legacy = Legacy::start(lab, layout, Settings::default()).await?;
    let worker = legacy.join_worker("worker").await?;
    let mut nodes_stay_ready = Vec::new();
    for machine in legacy.control_planes.iter().chain([&worker]) {
        nodes_stay_ready.push(stays_ready(legacy.api()?, machine.name()).await?);
    }
    let first = legacy.first_machine().await?;

    let handoff = Handoff::run(&legacy, &first, Duration::ZERO, &[]).await?;
    println!("{}", handoff.observed);
    handoff.observed.ensure_no_outage()?;
    for retired in &legacy.control_planes {
        assert_eq!(
            retired.processes(&["kube-apiserver"])?,
            [0; 0],
            "it would hold watches open without etcd"
        );
    }
    assert_eq!(first.sh("find /run/etcd-handoff -type f -exec grep -l PRIVATE {} + || true").await?, "");

    if matches!(layout, Layout::External(_)) {
        // They would restart for ever, and slow everything else.
        futures::future::try_join_all(legacy.etcd.iter().map(|host| host.destroy())).await?;
    }
    let writer = legacy.api_writer()?;
    let _second = legacy.join_control_plane("capi-2", &first, &first.settings).await?;
    let third = legacy.join_control_plane("capi-3", &first, &first.settings).await?;
    let members = legacy.members(&third).await?;
    assert!(members.iter().all(|member| !member.is_learner));
    assert_eq!(legacy.member_names(&third).await?, ["capi-1", "capi-2", "capi-3"]);
    assert_eq!(writer.stop()?.lost_at(&legacy.api_at(&third)?).await?, [""; 0]);

    futures::future::try_join_all(nodes_stay_ready).await?;
    for retired in &legacy.control_planes {
        assert_eq!(retired.sh("ls /etc/kubernetes/manifests").await?, "", "on {}", retired.name());
    }
    Ok(())
}
