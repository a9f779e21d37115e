//! Rewrites objects by sending each an empty patch.
//!
//! The API server then stores the object anew only if its bytes or its encryption key are out of
//! date. A patch cannot undo another client's write or bring back a deleted object, and since only
//! metadata is asked for, no Secret's data leaves the server.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use clients::crash_point;
use clients::kube::discovery::ApiResource;
use clients::kube::{ApiError, Client, METADATA, Request, Resource};
use clients::progress::Progress;
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use planner::text;
use serde::{Deserialize, Serialize};

use super::rate_limit::RateLimiter;

const PAGE_SIZE: &str = "500";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// The run stops after so many failures, which then have one cause, such as a missing permission.
const MAX_FAILURES: usize = 20;
const MAX_LIST_RESTARTS: u32 = 3;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RewriteCounts {
    /// Stored anew during the run, by us or by another client.
    pub rewritten: u64,
    pub already_current: u64,
    pub deleted_meanwhile: u64,
    #[serde(skip)]
    failures: Vec<String>,
}

impl std::fmt::Display for RewriteCounts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} rewritten, {} already current", self.rewritten, self.already_current)?;
        match self.deleted_meanwhile {
            0 => Ok(()),
            deleted => write!(f, ", {deleted} deleted meanwhile"),
        }
    }
}

#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: Metadata,
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

/// The metadata of an object or of a list.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: Option<String>,
    uid: String,
    resource_version: String,
    r#continue: String,
    remaining_item_count: u64,
}

impl Metadata {
    fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|namespace| !namespace.is_empty())
    }

    fn collection(&self, resource: &ApiResource) -> Resource {
        let all = resource.collection();
        self.namespace().map_or(all.clone(), |namespace| all.within(namespace))
    }

    fn as_orphan(&self) -> String {
        let (namespace, name) = (self.namespace().unwrap_or_default(), &self.name);
        format!(
            "{namespace}/{name} is still stored, but its Namespace is gone; create the Namespace again, or delete the object"
        )
    }
}

#[derive(PartialEq, Eq)]
enum Patched {
    /// The object's resource version afterwards.
    At(String),
    Deleted,
    /// It is still stored, and the API server rejects writes because its Namespace is gone.
    Orphan,
}

pub struct Rewriter<'a> {
    pub client: &'a Client,
    pub limiter: RateLimiter,
}

impl Rewriter<'_> {
    pub async fn rewrite_all(&self, resource: &ApiResource) -> Result<RewriteCounts> {
        let progress = Progress::items(format!("rewriting {resource}"));
        let counts = RefCell::new(RewriteCounts::default());
        let rewrite = async |object: Object| {
            self.rewrite(resource, &object.metadata, &counts).await;
            progress.advance(1);
            crash_point::after("rewrite");
            anyhow::Ok(())
        };
        let mut listed = 0;
        let mut page = Some(self.page(resource, "").await?);
        while let Some(Page { metadata, items }) = page {
            let objects = items.unwrap_or_default();
            listed += objects.len() as u64;
            progress.set_total(listed + metadata.remaining_item_count);
            let goes_on = |_: &Object| std::future::ready(counts.borrow().failures.len() < MAX_FAILURES);
            let work = stream::iter(objects).take_while(goes_on).map(Ok);
            let next = async {
                match metadata.r#continue.as_str() {
                    "" => Ok(None),
                    token => self.page(resource, token).await.map(Some),
                }
            };
            (page, ()) =
                tokio::try_join!(next, work.try_for_each_concurrent(self.limiter.concurrency(), &rewrite))?;
            page = page.filter(|_| counts.borrow().failures.len() < MAX_FAILURES);
        }
        let counts = counts.into_inner();
        if !counts.failures.is_empty() {
            let stopped =
                if counts.failures.len() >= MAX_FAILURES { ", so the rest was not tried" } else { "" };
            bail!(
                "{} could not be rewritten{stopped} ({counts}):\n  {}",
                text::count(counts.failures.len(), "object"),
                text::joined(&counts.failures, "\n  ")
            );
        }
        Ok(counts)
    }

    pub async fn count(&self, resource: &ApiResource) -> Result<u64> {
        let mut page = self.page(resource, "").await?;
        let mut count = 0;
        loop {
            count += page.items.map_or(0, |items| items.len() as u64);
            if page.metadata.r#continue.is_empty() || page.metadata.remaining_item_count > 0 {
                return Ok(count + page.metadata.remaining_item_count);
            }
            page = self.page(resource, &page.metadata.r#continue).await?;
        }
    }

    /// The error for an expired token carries a new one, which goes on from the same key at a newer revision.
    /// That is good enough, since whatever was created in between is current already.
    async fn page(&self, resource: &ApiResource, token: &str) -> Result<Page> {
        let (mut token, mut expiries) = (token.to_owned(), 0);
        loop {
            let answer = self.limiter.send(async || {
                let request = Request::get(&resource.collection())
                    .accept(METADATA_LIST)
                    .query(&[("limit", PAGE_SIZE), ("continue", &token)]);
                self.client.json::<Page>(request).await
            });
            let answer = answer.await;
            match answer.as_ref().err().and_then(|error| error.downcast_ref::<ApiError>()) {
                Some(error) if error.status == StatusCode::GONE && expiries < MAX_LIST_RESTARTS => {
                    tracing::info!("the list of {resource} has expired; going on with a newer one");
                    token = error.body["metadata"]["continue"].as_str().unwrap_or_default().into();
                    expiries += 1;
                }
                _ => return answer,
            }
        }
    }

    async fn rewrite(&self, resource: &ApiResource, listed: &Metadata, counts: &RefCell<RewriteCounts>) {
        let outcome = self.patch(resource, listed, &[]).await;
        let mut counts = counts.borrow_mut();
        match outcome {
            Ok(Patched::At(version)) if version == listed.resource_version => counts.already_current += 1,
            Ok(Patched::At(_)) => counts.rewritten += 1,
            Ok(Patched::Deleted) => counts.deleted_meanwhile += 1,
            Ok(Patched::Orphan) => counts.failures.push(listed.as_orphan()),
            Err(error) => counts.failures.push(format!("{error:#}")),
        }
    }

    /// A line for each object that cannot be written because its Namespace is gone. Changes nothing.
    pub async fn orphans(&self, resource: &ApiResource) -> Result<Vec<String>> {
        let (mut orphans, mut is_missing, mut token) = (Vec::new(), HashMap::new(), String::new());
        loop {
            let page = self.page(resource, &token).await?;
            for object in page.items.iter().flatten().map(|object| &object.metadata) {
                let Some(namespace) = object.namespace() else { return Ok(orphans) };
                if !is_missing.contains_key(namespace)
                    && let Some(is_gone) = self.is_orphan(resource, object, namespace).await?
                {
                    is_missing.insert(namespace.to_owned(), is_gone);
                }
                if is_missing.get(namespace) == Some(&true) && orphans.len() < MAX_FAILURES {
                    orphans.push(object.as_orphan());
                }
            }
            token = page.metadata.r#continue;
            if token.is_empty() {
                return Ok(orphans);
            }
        }
    }

    /// `None` if the object has been deleted. A trial patch comes first, since it needs no permission
    /// on Namespaces.
    async fn is_orphan(
        &self,
        resource: &ApiResource,
        object: &Metadata,
        namespace: &str,
    ) -> Result<Option<bool>> {
        match self.patch(resource, object, &[("dryRun", "All")]).await {
            Ok(Patched::Deleted) => Ok(None),
            Ok(outcome) => Ok(Some(outcome == Patched::Orphan)),
            Err(rejection) => {
                let address = Resource::new("v1", "namespaces").named(namespace);
                let found = self.limiter.send(async || self.client.get(&address).await).await;
                let failed =
                    || format!("cannot tell whether the Namespace {namespace} exists, after {rejection:#}");
                Ok(Some(found.with_context(failed)?.is_none()))
            }
        }
    }

    async fn patch(
        &self,
        resource: &ApiResource,
        listed: &Metadata,
        query: &[(&str, &str)],
    ) -> Result<Patched> {
        let address = listed.collection(resource).named(&listed.name);
        let answer = self.limiter.send(async || {
            let request = Request::merge_patch(&address, &serde_json::json!({})).accept(METADATA);
            self.client.json::<Object>(request.query(query)).await
        });
        let error = match answer.await {
            Ok(now) => return Ok(Patched::At(now.metadata.resource_version)),
            Err(error) => error,
        };
        // A 404 may also be about the Namespace or the API version, or come from a webhook.
        match error.downcast_ref::<ApiError>().filter(|error| error.status == StatusCode::NOT_FOUND) {
            Some(_) if !self.is_still_listed(resource, listed).await? => Ok(Patched::Deleted),
            Some(missing) if missing.body["details"]["kind"] == "namespaces" => Ok(Patched::Orphan),
            _ => Err(error),
        }
    }

    /// A list needs no further permission, and passes no admission. A new object of that name is current.
    async fn is_still_listed(&self, resource: &ApiResource, listed: &Metadata) -> Result<bool> {
        let name = listed.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        let answer = self.limiter.send(async || {
            let request = Request::get(&listed.collection(resource));
            let request = request.query(&[("fieldSelector", &format!("metadata.name={name}"))]);
            self.client.json::<Page>(request.accept(METADATA_LIST)).await
        });
        let page =
            answer.await.with_context(|| format!("cannot tell whether {} was deleted", listed.name))?;
        Ok(page.items.iter().flatten().any(|now| now.metadata.uid == listed.uid))
    }
}
