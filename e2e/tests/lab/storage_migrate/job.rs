//! The permissions in `jobs/storage-migrate.yaml`.

use anyhow::Result;
use lab::repair::job;
use lab::{process, product};
use serde_json::json;

use super::Cluster;

const JOB: &str = include_str!("../../../../jobs/storage-migrate.yaml");

#[tokio::test]
async fn the_job_migrates_its_resource_and_may_touch_no_other() -> Result<()> {
    let cluster = Cluster::start(&[]).await?;
    let (server, widgets) = (&cluster.server, cluster.old_widgets("widgets", 3).await?);
    cluster.old_widgets("pears", 0).await?;
    server.kubectl(&["create", "-f", "-"], JOB).await?.ok()?;

    let mut command = product::command(job::arguments(JOB)?)?;
    command.env("KUBECONFIG", job::kubeconfig(server, "kube-system", "storage-migrate").await?);
    process::run(command).await?.ok()?;
    assert_eq!(cluster.stored_as("widgets", "v1").await?, (3, 3));
    assert_eq!(widgets.stored_versions().await?, json!(["v1"]));

    for request in [
        "list secrets",
        "patch clusterrolebindings",
        "patch pears",
        "patch customresourcedefinitions/widgets.example.com",
        "patch customresourcedefinitions/pears.example.com --subresource=status",
        "delete widgets",
    ] {
        assert!(!job::may(server, "kube-system", "storage-migrate", request).await?, "{request}");
    }
    Ok(())
}
