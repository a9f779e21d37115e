//! The path where all goes well, on which the cluster is never weaker than at the start.

use std::time::Duration;

use anyhow::Result;
use lab::cluster::{FirstMachine, Layout, Legacy, Settings, VirtualIp};
use lab::network::Lab;
use lab::scenario::{Controller, HandoffToSeveral};
use serde_json::json;

use crate::handoff::assert_says;

#[tokio::test]
async fn from_three_stacked_control_planes() -> Result<()> {
    hand_over(&Legacy::bare(Layout::Stacked(3)).await?, 3).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn from_three_external_members_unnoticed_by_client_go() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(3)).await?;
    let controller = Controller::start(&legacy).await?;
    let _machines = hand_over(&legacy, 3).await?;
    controller.stop().await?.ensure_nothing()
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn from_one_stacked_control_plane() -> Result<()> {
    hand_over(&Legacy::bare(Layout::Stacked(1)).await?, 3).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn from_three_stacked_control_planes_to_five() -> Result<()> {
    hand_over(&Legacy::bare(Layout::Stacked(3)).await?, 5).await.map(drop)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn from_five_external_members_to_five() -> Result<()> {
    hand_over(&Legacy::bare(Layout::External(5)).await?, 5).await.map(drop)
}

async fn hand_over(legacy: &Legacy, count: usize) -> Result<Vec<FirstMachine>> {
    let machines = legacy.new_machines(count).await?;
    let handoff = HandoffToSeveral::run(legacy, &machines, Duration::ZERO).await?;
    println!("{}; {}", handoff.observed, handoff.margins);
    assert_eq!(handoff.margins.voters.iter().max(), Some(&(legacy.etcd.len() + count)));
    for machine in &machines {
        let log = machine.read("/var/lib/etcd-handoff/guardian.log")?;
        assert_says(&log, &["was paused while leadership moved"]);
    }
    for retired in &legacy.control_planes {
        assert_eq!(retired.processes(&["kube-apiserver"])?, [0; 0], "on {}", retired.name());
    }
    handoff.ensure_never_weaker(legacy)?;
    handoff.observed.ensure_no_outage().map(|()| machines)
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios"]
async fn behind_a_virtual_ip() -> Result<()> {
    let lab = Lab::bare()?;
    let vip = VirtualIp::start(&lab);
    let cluster_patch = json!({"controlPlaneEndpoint": format!("{}:6443", vip.address)});
    let settings = Settings { cluster_patch, files: vec![vip.manifest()], ..Settings::default() };
    let legacy = Legacy::start(&lab, Layout::Stacked(1), settings).await?;
    let machines = legacy.new_machines(3).await?;
    let handoff = HandoffToSeveral::run(&legacy, &machines, Duration::ZERO).await?;
    println!("{}; {}", handoff.observed, handoff.margins);
    // It lands on the first machine, while the last one drives.
    assert_eq!(vip.holder().as_deref(), Some("capi-1"));
    handoff.ensure_never_weaker(&legacy)?;
    // While the address moves, new connections are refused.
    handoff.observed.ensure_no_relist()
}
