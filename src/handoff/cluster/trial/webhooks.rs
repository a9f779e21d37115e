//! Makes an API server dial every webhook and aggregated API, by its own routes, proxies and credentials.
//!
//! No request is sure to call a given webhook. So for a moment there is a webhook configuration of ours,
//! which matches only our own dry-run requests, and names each server at a path that none serves.
//! Its last webhook always fails, so that those requests go no further.

use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{self, Client, Request, Resource, name_of};
use clients::progress::Wait;
use clients::{crash_point, random};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::admissionregistration::v1::{ValidatingWebhook, WebhookClientConfig};
use planner::handoff::model::{Failure, LegacyOutcome};
use serde::Deserialize;
use serde_json::{Value, json};

use super::AggregatedApi;

/// An API server calls mutating webhooks in the order of their configurations' names.
const NAME: &str = "0-etcd-handoff-trial";
const API_VERSION: &str = "admissionregistration.k8s.io/v1";
const MUTATING: &str = "mutatingwebhookconfigurations";
const PATH: &str = "/etcd-handoff-trial";
const LAST: &str = "last";
const DIAL_SECONDS: u32 = 3;
/// Until the API server has loaded our configuration, a request may hang on a real webhook.
const LOAD_TIMEOUT: Duration = Duration::from_secs(25);
const AT_ONCE: usize = 16;

struct Target {
    /// Such as "the webhook a.example.com".
    name: String,
    client_config: WebhookClientConfig,
    is_optional: bool,
    /// The aggregator verifies this server with its own CA bundle, so a TLS error still proves the route.
    is_aggregated: bool,
}

pub fn key_in_etcd() -> String {
    format!("{MUTATING}/{NAME}")
}

pub fn address() -> Resource {
    Resource::new(API_VERSION, MUTATING).named(NAME)
}

pub async fn remove_configuration(api: &Client) -> Result<()> {
    api.delete(&address(), None).await.map(drop)
}

pub async fn failures(
    new: &Client,
    legacy: Option<&Client>,
    aggregated: &[AggregatedApi],
) -> Result<Vec<Failure>> {
    // A run that was killed may have left its configuration.
    remove_configuration(new).await?;
    let targets = targets(new, aggregated).await?;
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let trial =
        Dialer { targets, label: format!("etcd-handoff-trial-{}", hex::encode(random::bytes::<4>()?)) };
    let failures = trial.compare(new, legacy).await;
    remove_configuration(new).await.and(failures)
}

/// A mutating or validating webhook configuration. The fields that are read are the same in both.
#[derive(Deserialize)]
struct Configuration {
    webhooks: Option<Vec<ValidatingWebhook>>,
}

/// The servers to dial, each once. A server is optional only if every webhook on it is.
async fn targets(api: &Client, aggregated: &[AggregatedApi]) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for plural in [MUTATING, "validatingwebhookconfigurations"] {
        let configurations: Vec<Configuration> =
            api.list_as(&Resource::new(API_VERSION, plural), &[]).await?;
        let hooks = configurations.into_iter().flat_map(|it| it.webhooks).flatten();
        for hook in hooks.filter(|hook| hook.rules.as_ref().is_some_and(|rules| !rules.is_empty())) {
            let target = Target::new(format!("the webhook {}", hook.name), hook.client_config);
            targets.extend(
                target
                    .map(|it| Target { is_optional: hook.failure_policy.as_deref() == Some("Ignore"), ..it }),
            );
        }
    }
    // The schemas are large, so the pages are small, and only the webhook is kept.
    let definitions = Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions");
    let target_of = |definition: Value| {
        let client_config = kube::read(definition.pointer("/spec/conversion/webhook/clientConfig")?);
        let name = format!("the conversion webhook of {}", name_of(&definition));
        client_config.map(|client_config| Target::new(name, client_config)).transpose()
    };
    for target in api.list_only(&definitions, &[("limit", "10")], target_of).await? {
        targets.extend(target.transpose()?);
    }
    for AggregatedApi { group, version, service } in aggregated {
        let client_config = kube::read(&json!({"service": service}))?;
        let target = Target::new(format!("the aggregated API {version}.{group}"), client_config);
        targets.extend(target.map(|it| Target { is_aggregated: true, ..it }));
    }
    targets.sort_by_cached_key(|target| (json!(target.client_config).to_string(), target.is_optional));
    targets.dedup_by(|a, b| a.client_config == b.client_config);
    Ok(targets)
}

impl Target {
    /// A target on the same server as `client_config`, but at [`PATH`].
    fn new(name: String, mut client_config: WebhookClientConfig) -> Option<Self> {
        match &mut client_config.url {
            Some(url) => *url = url::Url::parse(url).and_then(|url| url.join(PATH)).ok()?.into(),
            None => client_config.service.as_mut()?.path = Some(PATH.into()),
        }
        Some(Self { name, client_config, is_optional: false, is_aggregated: false })
    }
}

struct Dialer {
    targets: Vec<Target>,
    /// Random for each trial, so that the configuration of an earlier one cannot match.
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
                &json!(target.client_config),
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
            let message = api.send(request).await.err().map(|error| format!("{error:#}")).unwrap_or_default();
            if message.contains(&self.hook_name(LAST)) {
                return Ok(Ok(()));
            }
            if let Some((_, answer)) = message.split_once(&self.hook_name(index)) {
                return Ok(connection_error(answer, self.targets[index].is_aggregated)
                    .map_or(Ok(()), |cause| Err(cause.into())));
            }
            wait.pause(format_args!("the API server to call the webhooks of {NAME}"))
                .await
                .context(message)?;
        }
    }
}

/// What in the API server's `message` shows that it did not reach the webhook's server.
/// Any HTTP status from that server proves the route, except 401: it lacks the API server's credentials.
fn connection_error(message: &str, is_aggregated: bool) -> Option<&str> {
    const NO_CREDENTIALS: &str = "the server has asked for the client to provide credentials";
    match message.split_once(&format!("{PATH}?timeout={DIAL_SECONDS}s\": ")) {
        Some((_, cause)) => Some(cause).filter(|cause| !(is_aggregated && cause.contains("tls: "))),
        None => Some(NO_CREDENTIALS).filter(|text| message.contains(text) && !is_aggregated),
    }
}
