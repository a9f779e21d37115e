//! Reads one object of every resource. That needs its encryption keys, its KMS plugin and its conversion webhook.

use std::time::Duration;

use anyhow::Result;
use clients::kube::discovery::{ApiResource, Discovery};
use clients::kube::{ApiError, Client, Request, Resource, items};
use futures::{StreamExt, stream};
use http::StatusCode;
use planner::handoff::model::{Failure, LegacyOutcome};
use serde_json::Value;

use super::AggregatedApi;

const AT_ONCE: usize = 16;
/// The time that an API server needs to fill the cache of a resource on its first request.
const CACHE_FILL_TIME: Duration = Duration::from_secs(1);

pub async fn failures(
    new: &Client,
    legacy: Option<&Client>,
    aggregated: &[AggregatedApi],
) -> Result<Vec<Failure>> {
    let of_legacy = async { Discovery::read(legacy?).await.ok() };
    let (served, served_before) = futures::join!(Discovery::read(new), of_legacy);
    let served = served?;
    // A list from an aggregated API may be costly. Its discovery document proves the connection just as well.
    let is_stored = |resource: &&ApiResource| aggregated.iter().all(|api| api.group != resource.group);
    let lists = served
        .listable()
        .filter(is_stored)
        .map(|resource| (format!("read {resource}"), resource.collection()));
    let indexes = aggregated.iter().map(|api| {
        let version = format!("{}/{}", api.group, api.version);
        (format!("serve the aggregated API {version}"), Resource::path(&format!("/apis/{version}")))
    });
    let compare = async |(task, address): (String, Resource)| {
        let cause = format!("{:#}", first_page(new, &address).await.err()?);
        let legacy = match legacy {
            Some(legacy) => LegacyOutcome::of(&first_page(legacy, &address).await),
            None => LegacyOutcome::Unknown,
        };
        Some(Failure { task, cause, is_optional: false, legacy })
    };
    let outcomes: Vec<_> = stream::iter(lists.chain(indexes)).map(compare).buffered(AT_ONCE).collect().await;
    let mut failures: Vec<_> = outcomes.into_iter().flatten().collect();

    let Some((legacy, before)) = legacy.zip(served_before) else { return Ok(failures) };
    for lost in before.listable().filter(is_stored).filter(|it| served.get(&it.group, &it.plural).is_none()) {
        if first_page(legacy, &lost.collection()).await.is_ok_and(|page| !items(&page["items"]).is_empty()) {
            failures.push(Failure {
                task: format!("serve {lost}"),
                cause: "the cluster has such objects; compare --runtime-config and --feature-gates".into(),
                is_optional: false,
                legacy: LegacyOutcome::Succeeds,
            });
        }
    }
    Ok(failures)
}

async fn first_page(api: &Client, address: &Resource) -> Result<Value> {
    let ask = async || api.json(Request::get(address).query(&[("limit", "1")])).await;
    match ask().await {
        Err(error) if ApiError::status_of(&error) == Some(StatusCode::TOO_MANY_REQUESTS) => {
            tokio::time::sleep(CACHE_FILL_TIME).await;
            ask().await
        }
        answer => answer,
    }
}
