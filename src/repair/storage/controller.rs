//! Hands the work to the storage version migrator in kube-controller-manager.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clients::crash_point;
use clients::kube::discovery::{ApiResource, Discovery};
use clients::kube::{self, Client, Resource};
use clients::progress::Wait;
use planner::refusal::Refusal;
use serde_json::{Value, json};

use super::StorageReason;
use super::rate_limit::RateLimiter;

pub const GROUP: &str = "storagemigration.k8s.io";
const PLURAL: &str = "storageversionmigrations";
const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "etcd-handoff");
/// A running controller writes a status within moments, or after a leader election.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// After `Succeeded`, the controller needs the migration once more, to clear the CRD's `StorageMigrating`.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum MigrationApi {
    V1,
    V1beta1,
    V1alpha1,
}

impl MigrationApi {
    pub fn served(discovery: &Discovery) -> Option<Self> {
        clap::ValueEnum::from_str(&discovery.get(GROUP, PLURAL)?.version, false).ok()
    }

    /// Only v1alpha1 names the resource's `version`.
    pub fn manifest(self, group: &str, version: &str, plural: &str) -> Value {
        let resource = match self {
            Self::V1alpha1 => json!({"group": group, "version": version, "resource": plural}),
            Self::V1 | Self::V1beta1 => json!({"group": group, "resource": plural}),
        };
        json!({
            "apiVersion": format!("{GROUP}/{self}"),
            "kind": "StorageVersionMigration",
            "metadata": {"name": format!("{plural}.{group}").trim_end_matches('.')},
            "spec": {"resource": resource},
        })
    }

    fn collection(self) -> Resource {
        Resource::new(&format!("{GROUP}/{self}"), PLURAL)
    }
}

planner::partial_types! {
    /// What a StorageVersionMigration has in every version of its API.
    struct Migration {
        spec: Spec,
        status: Status,
    }

    struct Spec {
        resource: Target,
    }

    struct Target {
        group: String,
        resource: String,
    }

    struct Status {
        conditions: Vec<Condition>,
        resource_version: String,
    }

    struct Condition {
        r#type: String,
        status: String,
        reason: String,
        message: String,
    }
}

/// The API is served, but its controller has a feature gate of its own.
#[derive(Debug, thiserror::Error)]
#[error(
    "no controller took up the StorageVersionMigration in {}; is the feature gate StorageVersionMigrator on in kube-controller-manager?",
    planner::text::duration(START_TIMEOUT)
)]
pub struct NoController;

pub fn no_migration_api(fix: &str) -> Refusal {
    Refusal::new(StorageReason::NoMigrationApi, format!("the API server does not serve {GROUP}"), fix)
}

/// The controller works from the garbage collector's cache, which leaves these out.
pub fn can_migrate(resource: &ApiResource) -> bool {
    let is_event = resource.plural == "events" && matches!(resource.group.as_str(), "" | "events.k8s.io");
    !is_event && resource.group != GROUP
}

pub async fn migrate(
    client: &Client,
    api: MigrationApi,
    resource: &ApiResource,
    timeout: Duration,
) -> Result<()> {
    let collection = api.collection();
    let mut manifest = api.manifest(&resource.group, &resource.version, &resource.plural);
    // A migration left by an earlier run is replaced: it may have begun before the key or version changed.
    let selector = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
    for earlier in client.list(&collection, &[("labelSelector", &selector)]).await? {
        let target = kube::read::<Migration>(&earlier)?.spec.resource;
        if target.resource == resource.plural && target.group == resource.group {
            client.delete(&collection.named(kube::name_of(&earlier)), None).await?;
        }
    }
    manifest["metadata"] =
        json!({"generateName": format!("{}-", resource.plural), "labels": {MANAGED_BY.0: MANAGED_BY.1}});
    let created = client.create(&collection, &manifest).await?;
    crash_point::after("create-migration");

    let name = kube::name_of(&created);
    tracing::info!("created the StorageVersionMigration {name} for {resource}");
    let result = follow(client, &collection, name, timeout).await;
    // A migration that failed or is still running is kept, for the operator to inspect.
    if result.as_ref().err().is_none_or(|error| error.is::<NoController>()) {
        client.delete(&collection.named(name), None).await?;
    }
    result
}

async fn follow(client: &Client, collection: &Resource, name: &str, timeout: Duration) -> Result<()> {
    let (limiter, address, mut wait) = (RateLimiter::new(0, 1), collection.named(name), Wait::up_to(timeout));
    let mut clean_up = None;
    loop {
        let migration = limiter.send(async || client.get(&address).await).await?;
        let migration =
            migration.with_context(|| format!("someone deleted the StorageVersionMigration {name}"))?;
        let Migration { status, .. } = kube::read(&migration)?;
        let condition =
            |name: &str| status.conditions.iter().find(|it| it.r#type == name && it.status == "True");
        if condition("Succeeded").is_some() {
            let clean_up = clean_up.get_or_insert_with(|| Wait::up_to(CLEAN_UP_TIMEOUT));
            if condition("Running").is_some() && clean_up.pause("the controller to clean up").await.is_ok() {
                continue;
            }
            return Ok(());
        }
        if let Some(Condition { message, reason, .. }) = condition("Failed") {
            let cause = [message, reason, "it gives no reason"].into_iter().find(|text| !text.is_empty());
            bail!(
                "the StorageVersionMigration {name} failed ({}); --method rewrite names each object that fails",
                cause.unwrap_or_default()
            );
        }
        if wait.elapsed() > START_TIMEOUT
            && status.conditions.is_empty()
            && status.resource_version.is_empty()
        {
            bail!(NoController);
        }
        wait.pause(format_args!("the StorageVersionMigration {name}")).await?;
    }
}
