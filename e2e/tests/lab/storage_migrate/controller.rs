//! With the storage version migrator of a real kube-controller-manager.

use MigrationApi::{V1, V1alpha1, V1beta1};
use anyhow::Result;
use clients::kube::{self, Resource};
use lab::loopback::ApiServerSpec;
use lab::process::{self, Daemon};
use lab::repair::objects;
use lab::{scratch, tools, wait};
use serde_json::json;

use super::Cluster;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum MigrationApi {
    V1,
    V1beta1,
    V1alpha1,
}

fn gates(api: MigrationApi) -> Option<String> {
    match api {
        V1alpha1 => Some("--feature-gates=StorageVersionMigrator=true,InformerResourceVersion=true".into()),
        V1beta1 => Some("--feature-gates=StorageVersionMigrator=true".into()),
        V1 => None,
    }
}

pub(super) async fn serving(api: MigrationApi, version: &'static str) -> Result<Cluster> {
    let flags =
        gates(api).into_iter().chain([format!("--runtime-config=storagemigration.k8s.io/{api}=true")]);
    Cluster::of(ApiServerSpec { version, flags: flags.collect(), ..ApiServerSpec::default() }).await
}

fn start_controller(cluster: &Cluster, api: MigrationApi, version: &str) -> Result<Daemon> {
    let mut command = process::command(tools::kubernetes(version)?.join("kube-controller-manager"));
    command.arg("--kubeconfig").arg(&cluster.server.kubeconfig);
    command.args(gates(api)).args(["--leader-elect=false", "--secure-port=0"]);
    command.arg("--controllers=garbage-collector-controller,storage-version-migrator-controller");
    Daemon::start(command, &scratch::logs()?.join("kube-controller-manager.log"))
}

fn migrations(api: MigrationApi) -> Resource {
    Resource::new(&format!("storagemigration.k8s.io/{api}"), "storageversionmigrations")
}

/// The controller waits until its cache has seen a newer revision, which takes minutes if
/// nothing of that resource changes.
async fn keep_caches_moving(client: kube::Client, widgets: Resource) -> Result<()> {
    let [config_maps, secrets] =
        ["configmaps", "secrets"].map(|plural| Resource::new("v1", plural).within("default"));
    client.create(&config_maps, &json!({"metadata": {"name": "clock"}})).await?;
    for tick in 0..600 {
        for object in [config_maps.named("clock"), secrets.named("secret-0"), widgets.named("widget-0")] {
            client.patch(&object, &json!({"metadata": {"labels": {"tick": tick.to_string()}}})).await?;
        }
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    Ok(())
}

async fn migrates_through_the_controller(api: MigrationApi, version: &'static str) -> Result<()> {
    let mut cluster = serving(api, version).await?;
    let widgets = cluster.old_widgets("widgets", 20).await?;
    objects::create_secrets(&cluster.server.client, 20).await?;
    cluster.encrypt_with(&[("secretbox", "one")]).await?;
    let _controller = start_controller(&cluster, api, version)?;
    tokio::spawn(keep_caches_moving(cluster.server.client.clone(), widgets.collection("v1")));

    let printed = process::run(cluster.command("configmaps --print-manifest")?).await?.ok()?;
    cluster.server.kubectl(&["create", "-f", "-"], &printed.stdout).await?.ok()?;
    wait::until("the printed migration succeeds", async || {
        let migration =
            cluster.server.client.get(&migrations(api).named("configmaps")).await?.unwrap_or_default();
        anyhow::ensure!(kube::has_condition(&migration, "Succeeded"), "{migration}");
        Ok(())
    })
    .await?;

    let mut doomed = cluster.command("widgets")?;
    doomed.env("ETCD_HANDOFF_CRASH_AFTER", "create-migration");
    process::run(doomed).await?.exited(process::KILLED)?;
    for flags in ["widgets PROOF", "secrets PROOF --expect-key one"] {
        assert_eq!(cluster.account(flags).await?["method"], "controller", "{flags}");
    }
    assert_eq!(cluster.stored_as("widgets", "v1").await?, (20, 20));
    assert_eq!(cluster.stored("secrets", "k8s:enc:secretbox:v1:one:").await?, (20, 20));
    assert_eq!(widgets.stored_versions().await?, json!(["v1"]));
    assert!(!kube::has_condition(&widgets.definition().await?, "StorageMigrating"));
    let left = cluster.server.client.list(&migrations(api), &[]).await?;
    assert_eq!(left.iter().map(kube::name_of).collect::<Vec<_>>(), ["configmaps"]);
    Ok(())
}

#[tokio::test]
async fn the_built_in_controller_does_the_work() -> Result<()> {
    migrates_through_the_controller(V1alpha1, tools::KUBERNETES).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios older_releases"]
async fn the_built_in_controller_does_the_work_in_older_releases() -> Result<()> {
    for version in
        tools::KUBERNETES_VERSIONS.into_iter().filter(|version| ("1.30"..tools::KUBERNETES).contains(version))
    {
        migrates_through_the_controller(V1alpha1, version).await.map_err(|error| error.context(version))?;
    }
    Ok(())
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios newer_api"]
async fn the_built_in_controller_does_the_work_in_the_newer_api_v1() -> Result<()> {
    migrates_through_the_controller(V1, tools::KUBERNETES_1_37).await
}

#[tokio::test]
#[ignore = "slow: e2e/run scenarios newer_api"]
async fn the_built_in_controller_does_the_work_in_the_newer_api_v1beta1() -> Result<()> {
    for version in [tools::KUBERNETES_1_35, tools::KUBERNETES_1_36] {
        migrates_through_the_controller(V1beta1, version).await.map_err(|error| error.context(version))?;
    }
    Ok(())
}

#[tokio::test]
async fn a_failed_migration_fails_the_run_and_a_missing_controller_does_not() -> Result<()> {
    let cluster = serving(V1alpha1, tools::KUBERNETES).await?;
    let widgets = cluster.old_widgets("widgets", 5).await?;
    // The test stands in for a controller that gives up.
    let give_up = wait::until("the migration exists", async || {
        let all = cluster.server.client.list(&migrations(V1alpha1), &[]).await?;
        let address = migrations(V1alpha1).named(all.first().map_or("", kube::name_of)).named("status");
        let failed = json!({"type": "Failed", "status": "True", "lastUpdateTime": "2026-01-01T00:00:00Z", "reason": "Failed", "message": "webhook is down"});
        cluster
            .server
            .client
            .patch(&address, &json!({"status": {"resourceVersion": "1", "conditions": [failed]}}))
            .await
    });
    let (ran, _) = tokio::try_join!(cluster.migrate("widgets"), give_up)?;
    assert!(ran.exited(1)?.stderr.contains("failed (webhook is down)"));
    assert_eq!(widgets.stored_versions().await?, json!(["v1alpha1", "v1"]));

    let ran = cluster.migrate("widgets").await?.ok()?;
    assert!(ran.stderr.contains("no controller took up"), "{ran}");
    assert_eq!(cluster.stored_as("widgets", "v1").await?, (5, 5));
    assert!(cluster.server.client.list(&migrations(V1alpha1), &[]).await?.is_empty());
    Ok(())
}
