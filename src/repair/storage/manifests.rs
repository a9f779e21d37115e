//! `--print-manifest`: the StorageVersionMigrations, for someone else to apply.

use anyhow::Result;
use clients::kube::discovery::Discovery;
use clients::kube::{Access, Client, KubeconfigFlags};
use clients::yaml;
use planner::text;
use serde_json::Value;

use super::controller::{MigrationApi, no_migration_api};
use super::selection::select;
use crate::output::report::{Outcome, Report, UsageError};

/// With v1 or v1beta1 and named resources no cluster is needed, so that it works in a CRD's build.
pub async fn print(
    names: &[String],
    api: Option<MigrationApi>,
    access: &KubeconfigFlags,
    report: &Report,
) -> Result<Outcome> {
    let manifests: Vec<Value> = match api {
        Some(api) if api != MigrationApi::V1alpha1 && !names.is_empty() => {
            names.iter().map(|name| from_name(api, name)).collect::<Result<_, _>>()?
        }
        _ => {
            let discovery = Discovery::read(&Client::new(Access::find(access)?)).await?;
            let api = api.or(MigrationApi::served(&discovery));
            let api =
                api.ok_or_else(|| no_migration_api("name the version to print, as in --print-manifest=v1"))?;
            let resources = select(&discovery, names)?;
            resources
                .iter()
                .map(|resource| api.manifest(&resource.group, &resource.version, &resource.plural))
                .collect()
        }
    };
    report.say(text::joined(manifests.iter().map(yaml::to_string), "---\n").trim_end());
    report.set("manifests", manifests);
    Ok(Outcome::Done)
}

fn from_name(api: MigrationApi, name: &str) -> Result<Value, UsageError> {
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    if !name.split('.').all(is_label) {
        return Err(UsageError(format!(
            "without a cluster to ask, write {name:?} as PLURAL or PLURAL.GROUP"
        )));
    }
    let (plural, group) = name.split_once('.').unwrap_or((name, ""));
    Ok(api.manifest(group, "", plural))
}
