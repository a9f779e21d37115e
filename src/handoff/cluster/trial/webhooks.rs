//! Makes an API server dial every webhook and aggregated API, by its own routes, proxies and credentials.
//!
//! No request is sure to call a given webhook. So for a moment there is a webhook configuration of ours,
//! which matches only our own dry-run requests, and names each server at a path that none serves.
//! Its last webhook always fails, so that those requests go no further.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::handoff::model::trial::{Failure, LegacyOutcome};
use crate::kube::{Client, Request, Resource, items, name_of};
use crate::progress::Wait;
use crate::{crash_point, random};

/// An API server calls mutating webhooks in the order of their configurations' names.
const NAME: &str = "0-etcd-handoff-trial";
const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const MUTATING: &str = "mutatingwebhookconfigurations";
const PATH: &str = "/etcd-handoff-trial";
const LAST: &str = "last";
const DIAL_SECONDS: u32 = 3;
/// Until the API server has loaded ours, a request may hang on a real webhook.
const LOAD_TIMEOUT: Duration = Duration::from_secs(25);
const AT_ONCE: usize = 16;

struct Target {
    /// Such as "the webhook a.example.com".
    name: String,
    client_config: Value,
    is_optional: bool,
    /// The aggregator has a trust of its own, so here a TLS error is an answer too.
    is_aggregated: bool,
}

pub fn key_in_etcd() -> String {
    format!("{MUTATING}/{NAME}")
}

pub fn address() -> Resource {
    Resource::new(API_VERSION, MUTATING).named(NAME)
}

pub async fn tidy(api: &Client) -> Result<()> {
    api.delete(&address(), None).await.map(drop)
}

pub async fn failures(new: &Client, legacy: Option<&Client>, aggregated: &[Value]) -> Result<Vec<Failure>> {
    // A run that was killed may have left one.
    tidy(new).await?;
    let targets = targets(new, aggregated).await?;
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let trial =
        Dialer { targets, label: format!("etcd-handoff-trial-{}", hex::encode(random::bytes::<4>()?)) };
    let failures = trial.compare(new, legacy).await;
    tidy(new).await.and(failures)
}

/// Each server once. One is optional only if every webhook on it is.
async fn targets(api: &Client, aggregated: &[Value]) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    let mut add = |name, client_config: &Value, is_optional, is_aggregated| {
        targets.extend(at_our_path(client_config).map(|client_config| Target {
            name,
            client_config,
            is_optional,
            is_aggregated,
        }));
    };
    for plural in [MUTATING, "validatingwebhookconfigurations"] {
        for configuration in api.list(&Resource::new(API_VERSION, plural), &[]).await? {
            for hook in
                items(&configuration["webhooks"]).iter().filter(|hook| !items(&hook["rules"]).is_empty())
            {
                let name = format!("the webhook {}", hook["name"].as_str().unwrap_or_default());
                add(name, &hook["clientConfig"], hook["failurePolicy"] == "Ignore", false);
            }
        }
    }
    // Their schemas are large, so the pages are small.
    let definitions = Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions");
    let webhook_of =
        |it: Value| (name_of(&it).to_owned(), it["spec"]["conversion"]["webhook"]["clientConfig"].clone());
    for (name, client_config) in api.list_only(&definitions, &[("limit", "10")], webhook_of).await? {
        add(format!("the conversion webhook of {name}"), &client_config, false, false);
    }
    for api in aggregated {
        add(
            format!("the aggregated API {}", name_of(api)),
            &json!({"service": api["spec"]["service"]}),
            false,
            true,
        );
    }
    targets.sort_by_cached_key(|target| (target.client_config.to_string(), target.is_optional));
    targets.dedup_by(|a, b| a.client_config == b.client_config);
    Ok(targets)
}

fn at_our_path(client_config: &Value) -> Option<Value> {
    let mut ours = client_config.clone();
    match client_config["url"].as_str() {
        Some(url) => ours["url"] = url::Url::parse(url).and_then(|url| url.join(PATH)).ok()?.as_str().into(),
        None => _ = ours.get_mut("service")?.as_object_mut()?.insert("path".into(), PATH.into()),
    }
    Some(ours)
}

struct Dialer {
    targets: Vec<Target>,
    /// New each time, so that no earlier configuration can answer.
    label: String,
}

impl Dialer {
    async fn compare(&self, new: &Client, legacy: Option<&Client>) -> Result<Vec<Failure>> {
        new.create(&Resource::new(API_VERSION, MUTATING), &self.configuration()).await?;
        crash_point::after("create-trial-webhooks");
        let compare = async |(index, target): (usize, &Target)| {
            let Err(cause) = self.dial(new, index).await? else { return Ok(None) };
            let before = async { self.dial(legacy?, index).await.ok() }.await;
            let legacy = before.as_ref().map_or(LegacyOutcome::Unknown, LegacyOutcome::of);
            anyhow::Ok(Some(Failure {
                task: format!("reach {}", target.name),
                cause,
                is_optional: target.is_optional,
                legacy,
            }))
        };
        let outcomes = stream::iter(self.targets.iter().enumerate()).map(compare).buffered(AT_ONCE);
        Ok(outcomes.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    fn hook_name(&self, key: impl std::fmt::Display) -> String {
        format!("{key}.{}.invalid", self.label)
    }

    fn configuration(&self) -> Value {
        let hook = |name: String, client_config: &Value, selector: Value| {
            json!({
                "name": name, "clientConfig": client_config, "objectSelector": selector,
                "rules": [{"apiGroups": ["coordination.k8s.io"], "apiVersions": ["v1"], "resources": ["leases"], "operations": ["CREATE"]}],
                "failurePolicy": "Fail", "sideEffects": "None", "timeoutSeconds": DIAL_SECONDS, "admissionReviewVersions": ["v1"],
            })
        };
        let dials = self.targets.iter().enumerate().map(|(index, target)| {
            hook(
                self.hook_name(index),
                &target.client_config,
                json!({"matchLabels": {&self.label: index.to_string()}}),
            )
        });
        let nowhere = json!({"service": {"namespace": "kube-system", "name": self.label}});
        let last = hook(
            self.hook_name(LAST),
            &nowhere,
            json!({"matchExpressions": [{"key": self.label, "operator": "Exists"}]}),
        );
        json!({"metadata": {"name": NAME}, "webhooks": dials.chain([last]).collect::<Vec<_>>()})
    }

    /// Why this API server cannot reach the target, if it cannot.
    async fn dial(&self, api: &Client, index: usize) -> Result<Result<(), String>> {
        let leases = Resource::new("coordination.k8s.io/v1", "leases").within("kube-system");
        let lease = json!({"metadata": {"name": self.label, "labels": {&self.label: index.to_string()}}});
        let mut wait = Wait::up_to(LOAD_TIMEOUT);
        loop {
            let request = Request::post(&leases, &lease).dry_run();
            let said = api.send(request).await.err().map(|error| format!("{error:#}")).unwrap_or_default();
            if said.contains(&self.hook_name(LAST)) {
                return Ok(Ok(()));
            }
            if let Some((_, answer)) = said.split_once(&self.hook_name(index)) {
                return Ok(obstacle(answer, self.targets[index].is_aggregated)
                    .map_or(Ok(()), |cause| Err(cause.into())));
            }
            wait.pause(format_args!("the API server to call the webhooks of {NAME}")).await.context(said)?;
        }
    }
}

/// Any answer from the server itself will do, but for one that asks who is calling.
fn obstacle(said: &str, is_aggregated: bool) -> Option<&str> {
    const NO_CREDENTIALS: &str = "the server has asked for the client to provide credentials";
    match said.split_once(&format!("{PATH}?timeout={DIAL_SECONDS}s\": ")) {
        Some((_, cause)) => Some(cause).filter(|cause| !(is_aggregated && cause.contains("tls: "))),
        None => Some(NO_CREDENTIALS).filter(|text| said.contains(text) && !is_aggregated),
    }
}
