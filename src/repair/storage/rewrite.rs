//! Rewrites objects by sending each an empty patch.
//!
//! The API server then stores the object anew only if its bytes or its encryption key are out of
//! date. A patch cannot undo another client's write or bring back a deleted object, and since only
//! metadata is asked for, no Secret's data leaves the server.

use std::cell::RefCell;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};

use super::pace::Pace;
use crate::kube::discovery::ApiResource;
use crate::kube::{ApiError, Client};
use crate::progress::Progress;
use crate::{crash_point, text};

const PAGE_SIZE: &str = "500";
const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
/// So many failures have one cause, such as a missing permission, and more would say nothing new.
const MAX_FAILURES: usize = 20;
const MAX_LIST_RESTARTS: u32 = 3;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    /// Stored anew during the run, by us or by another client.
    pub rewritten: u64,
    pub already_current: u64,
    pub deleted_meanwhile: u64,
    #[serde(skip)]
    failures: Vec<String>,
}

impl std::fmt::Display for Tally {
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

/// Of an object or of a list.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    namespace: Option<String>,
    resource_version: String,
    r#continue: String,
    remaining_item_count: u64,
}

pub struct Rewriter<'a> {
    pub client: &'a Client,
    pub pace: Pace,
}

impl Rewriter<'_> {
    pub async fn rewrite_all(&self, resource: &ApiResource) -> Result<Tally> {
        let progress = Progress::items(format!("rewriting {resource}"));
        let tally = RefCell::new(Tally::default());
        let rewrite = async |object: Object| {
            self.rewrite(resource, &object.metadata, &tally).await;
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
            let healthy = |_: &Object| std::future::ready(tally.borrow().failures.len() < MAX_FAILURES);
            let work = stream::iter(objects).take_while(healthy).map(Ok);
            let next = async {
                match metadata.r#continue.as_str() {
                    "" => Ok(None),
                    token => self.page(resource, token).await.map(Some),
                }
            };
            (page, ()) =
                tokio::try_join!(next, work.try_for_each_concurrent(self.pace.concurrency(), &rewrite))?;
            page = page.filter(|_| tally.borrow().failures.len() < MAX_FAILURES);
        }
        let tally = tally.into_inner();
        if !tally.failures.is_empty() {
            let stopped =
                if tally.failures.len() >= MAX_FAILURES { ", so the rest was not tried" } else { "" };
            bail!(
                "{} could not be rewritten{stopped} ({tally}):\n  {}",
                text::count(tally.failures.len(), "object"),
                text::joined(&tally.failures, "\n  ")
            );
        }
        Ok(tally)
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

    /// An expired token's error carries another that goes on from the same key at a newer revision.
    /// That is good enough, since whatever was created in between is current already.
    async fn page(&self, resource: &ApiResource, token: &str) -> Result<Page> {
        let (mut token, mut expiries) = (token.to_owned(), 0);
        loop {
            let answer = self.pace.send(async || {
                let request = self.client.request(Method::GET, &resource.collection()).await?;
                let request = request
                    .header(ACCEPT, METADATA_LIST)
                    .query(&[("limit", PAGE_SIZE), ("continue", &token)]);
                Ok(self
                    .client
                    .send(request)
                    .await?
                    .json::<Page>()
                    .await
                    .map_err(reqwest::Error::without_url)?)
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

    async fn rewrite(&self, resource: &ApiResource, listed: &Metadata, tally: &RefCell<Tally>) {
        let collection = resource.collection();
        let namespace = listed.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let address = namespace
            .map_or(collection.clone(), |namespace| collection.within(namespace))
            .named(&listed.name);
        let answer = self.pace.send(async || {
            let request = self.client.request(Method::PATCH, &address).await?.header(ACCEPT, METADATA);
            let request = request.header(CONTENT_TYPE, "application/merge-patch+json").body("{}");
            Ok(self
                .client
                .send(request)
                .await?
                .json::<Object>()
                .await
                .map_err(reqwest::Error::without_url)?)
        });
        let answer = answer.await;
        let mut tally = tally.borrow_mut();
        match answer {
            Ok(now) if now.metadata.resource_version == listed.resource_version => tally.already_current += 1,
            Ok(_) => tally.rewritten += 1,
            Err(error) if is_gone(&error, &listed.name) => tally.deleted_meanwhile += 1,
            Err(error) => tally.failures.push(format!("{error:#}")),
        }
    }
}

/// A 404 that does not name the object is about its namespace or its API version, and the object
/// may still be stored.
fn is_gone(error: &anyhow::Error, name: &str) -> bool {
    let error = error.downcast_ref::<ApiError>();
    error.is_some_and(|error| error.status == StatusCode::NOT_FOUND && error.body["details"]["name"] == name)
}
