//! Writes and deletes signed ConfigMaps, whatever someone else has put under their names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clients::kube::{ApiError, Client, Request, is_deleting, items, name_of, uid_of};
use clients::kubeadm::static_pod::Component;
use clients::kubeadm::this_node;
use clients::pki::{Authority, Certificate};
use http::StatusCode;
use serde_json::{Value, json};

use crate::handoff::cluster::config_map::{self, Document, NAMESPACE};

/// How often a write is tried when it races with another writer of the same ConfigMap.
const TRIES: usize = 10;

/// The CA with which this node signs.
pub fn own_ca(pki: &Path) -> Result<Authority> {
    let key = ca_file(pki, "ca.key", "cluster-signing-key-file");
    Authority::load(&ca_file(pki, "ca.crt", "root-ca-file"), &key)
        .context("cannot sign with the cluster's CA")
}

/// The CAs with which this node verifies. It needs no key for that.
pub fn trusted_cas(pki: &Path) -> Result<Vec<Certificate>> {
    Certificate::load_bundle(&ca_file(pki, "ca.crt", "root-ca-file"))
}

/// A file of the cluster's CA. An installer may keep it outside `pki`; the controller manager's `flag` then names
/// it.
fn ca_file(pki: &Path, name: &str, flag: &str) -> PathBuf {
    let usual = pki.join(name);
    let named = || this_node::manifest(Component::KubeControllerManager).ok()??.file(flag);
    if usual.exists() { usual } else { named().unwrap_or(usual) }
}

fn is_lost_race(error: &anyhow::Error) -> bool {
    matches!(ApiError::status_of(error), Some(StatusCode::CONFLICT | StatusCode::NOT_FOUND))
}

/// As [`write`], and a round trip sooner if the name is not taken.
pub async fn write_new(api: &Client, ca: &Authority, document: &Document<'_>) -> Result<Value> {
    match write_over(api, ca, document, None).await {
        Err(error) if is_lost_race(&error) => write(api, ca, document).await,
        outcome => outcome,
    }
}

/// Writes the document, and returns the ConfigMap. It is safe to repeat.
pub async fn write(api: &Client, ca: &Authority, document: &Document<'_>) -> Result<Value> {
    let attempt = async || write_over(api, ca, document, api.get(&document.id.address()).await?).await;
    for _ in 1..TRIES {
        match attempt().await {
            Err(error) if is_lost_race(&error) => tracing::debug!("writing again: {error:#}"),
            outcome => return outcome,
        }
    }
    attempt().await
}

/// Writes the document, unless the ConfigMap has changed since it was read as `current`.
pub async fn write_over(
    api: &Client,
    ca: &Authority,
    document: &Document<'_>,
    current: Option<Value>,
) -> Result<Value> {
    // The signature covers the UID, so an empty ConfigMap comes first.
    let create = async || api.create(&config_map::collection(), &empty(document)).await;
    let current = match current {
        Some(current) if document.is_in(&current, ca.bundle()) => return Ok(current),
        Some(current) if current["immutable"] == true || is_deleting(&current) => {
            remove(api, &current).await?;
            create().await?
        }
        Some(current) => current,
        None => create().await?,
    };
    // Other metadata is dropped: a foreign owner reference could get the ConfigMap garbage-collected.
    let mut wanted = empty(document);
    wanted["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"].clone();
    wanted["data"] = document.signed_for(uid_of(&current), ca)?;
    api.replace(&document.id.address(), &wanted).await
}

/// Fails unless the API server would admit the document. Nothing is stored.
pub async fn try_writing(api: &Client, ca: &Authority, document: &Document<'_>) -> Result<()> {
    let mut wanted = empty(document);
    wanted["data"] = document.signed_for("", ca)?;
    match api.send(Request::post(&config_map::collection(), &wanted).dry_run()).await {
        // The name is checked after admission, so a conflict means that the document was admitted.
        Err(error) if ApiError::status_of(&error) == Some(StatusCode::CONFLICT) => Ok(()),
        outcome => outcome.map(drop),
    }
}

/// Deletes the ConfigMap, even if someone has given it a finalizer since it was read.
pub async fn remove(api: &Client, config_map: &Value) -> Result<()> {
    let (address, uid) = (config_map::collection().named(name_of(config_map)), uid_of(config_map));
    let remove = async {
        // The answer is the object itself if a finalizer keeps it.
        let kept: Value =
            api.json(Request::delete(&address, &json!({"preconditions": {"uid": uid}}))).await?;
        if !items(&kept["metadata"]["finalizers"]).is_empty() {
            api.patch(&address, &json!({"metadata": {"uid": uid, "finalizers": null}})).await?;
        }
        Ok(())
    };
    match remove.await {
        // It is gone, and another may have its name.
        Err(error) if is_lost_race(&error) => Ok(()),
        outcome => outcome,
    }
}

fn empty(document: &Document<'_>) -> Value {
    let metadata = json!({"name": document.id.name, "namespace": NAMESPACE, "labels": document.labels});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
}
