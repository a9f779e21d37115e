//! What needs another kernel than the host's: `e2e/run guest`.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings};
use lab::guest;
use lab::network::{Lab, isolated};
use serde_json::json;

#[tokio::test]
#[ignore = "slow: e2e/run guest"]
async fn a_debian_13_guest_runs_kind_nodes() -> Result<()> {
    // The guest would take an hour to build the images.
    isolated("guest-images", async || Lab::kind().await.map(drop))?;
    guest::run_test("guest::with_cgroup_v2_a_kind_node_runs_a_control_plane").await
}

#[tokio::test]
#[ignore = "needs cgroup v2: e2e/run guest"]
async fn with_cgroup_v2_a_kind_node_runs_a_control_plane() -> Result<()> {
    let timeouts = ["controlPlaneComponentHealthCheck", "kubeletHealthCheck", "kubernetesAPICall"];
    let init_patch = json!({"timeouts": serde_json::Value::from_iter(timeouts.map(|name| (name, "20m")))});
    let settings = Settings { init_patch, ..Settings::default() };
    let legacy = Legacy::start(&Lab::kind().await?, Layout::Stacked(1), settings).await?;
    let node = &legacy.control_planes[0];
    assert_eq!(node.sh("stat --file-system --format=%T /sys/fs/cgroup").await?, "cgroup2fs\n");
    lab::wait::until("check to pass", async || node.handoff(&["check"]).await?.ok()).await?;
    // This starts a unit, which must stay alive in its cgroup.
    node.handoff(&["retire", "--on-handoff"]).await?.ok()?;
    assert_eq!(node.sh("systemctl is-active etcd-handoff-retire").await?, "active\n");
    Ok(())
}
