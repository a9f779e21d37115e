//! Asks an API server about a made-up user or token. None of its own authorizers and authenticators knows
//! those, so it must call its webhooks.

use std::time::Duration;

use anyhow::{Result, bail};
use clients::kube::{Client, Resource};
use clients::random;
use planner::handoff::model::Failure;
use serde_json::{Value, json};

use super::compare;

/// An API server waits 30 s for a webhook whose packets are dropped.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How Go's HTTP client begins an error when no answer came. An answer of any status proves the route.
const TRANSPORT_ERROR: &str = "Post \"";

pub async fn failures(new: &Client, legacy: Option<&Client>) -> Vec<Failure> {
    let (authorization, authentication) = futures::join!(
        compare("consult its authorization webhook", new, legacy, authorize),
        compare("consult its authentication webhook", new, legacy, authenticate)
    );
    authorization.into_iter().chain(authentication).collect()
}

async fn authorize(api: &Client) -> Result<()> {
    let action = json!({"verb": "get", "resource": "pods", "namespace": "kube-system"});
    let spec = json!({"user": made_up_name()?, "resourceAttributes": action});
    let status = review(api, "authorization.k8s.io/v1", "subjectaccessreviews", spec).await?;
    match status["evaluationError"].as_str() {
        None | Some("") => Ok(()),
        Some(error) => bail!("{error}"),
    }
}

async fn authenticate(api: &Client) -> Result<()> {
    match rejection_of(api, &made_up_name()?).await? {
        rejection if rejection.contains(TRANSPORT_ERROR) => bail!(rejection),
        _ => Ok(()),
    }
}

/// What the API server's authenticators have against `token`.
pub async fn rejection_of(api: &Client, token: &str) -> Result<String> {
    // A webhook may quote what it was sent.
    let hidden = |text: &str| text.replace(token, "TOKEN");
    match review(api, "authentication.k8s.io/v1", "tokenreviews", json!({"token": token})).await {
        Ok(status) => Ok(hidden(status["error"].as_str().unwrap_or_default())),
        Err(error) => bail!(hidden(&format!("{error:#}"))),
    }
}

/// New each time, since an API server caches its webhooks' answers.
pub fn made_up_name() -> Result<String> {
    Ok(format!("etcd-handoff-trial-{}", hex::encode(random::bytes::<16>()?)))
}

/// Gives the review's status. Nothing is stored.
async fn review(api: &Client, api_version: &str, plural: &str, spec: Value) -> Result<Value> {
    let api = api.clone().with_timeout(TIMEOUT);
    let answer = api.create(&Resource::new(api_version, plural), &json!({"spec": spec})).await?;
    Ok(answer["status"].clone())
}
