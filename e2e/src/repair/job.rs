//! The files in `jobs/`, on an API server that has no nodes to run them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clients::kube::items;
use clients::yaml;
use serde_json::json;

use crate::loopback::ApiServer;

/// The arguments of the Job in `manifests`.
pub fn arguments(manifests: &str) -> Result<Vec<String>> {
    let documents = yaml::parse(manifests.as_bytes())?;
    let job = documents.iter().find(|document| document.kind() == "Job").context("there is no Job")?;
    let words = items(&job.value["spec"]["template"]["spec"]["containers"][0]["args"]);
    Ok(words.iter().filter_map(|word| word.as_str()).map(Into::into).collect())
}

/// A kubeconfig with this service account's token and namespace.
pub async fn kubeconfig(server: &ApiServer, namespace: &str, account: &str) -> Result<PathBuf> {
    let token = server.kubectl(&["-n", namespace, "create", "token", account], "").await?.ok()?;
    let mut config = yaml::load_mapping(&server.kubeconfig)?.value;
    config["users"][0]["user"] = json!({"token": token.stdout.trim()});
    config["contexts"][0]["context"]["namespace"] = namespace.into();
    let path = server.directory().join(format!("{account}.kubeconfig"));
    std::fs::write(&path, config.to_string())?;
    Ok(path)
}

/// Asks the API server's authorizer. `request` is what follows `kubectl auth can-i`.
pub async fn may(server: &ApiServer, namespace: &str, account: &str, request: &str) -> Result<bool> {
    let user = format!("--as=system:serviceaccount:{namespace}:{account}");
    let words =
        Vec::from_iter(["auth", "can-i", &user, "-n", namespace].into_iter().chain(request.split(' ')));
    let ran = server.kubectl(&words, "").await?;
    match ran.stdout.split_whitespace().next() {
        Some("yes") => Ok(true),
        Some("no") => Ok(false),
        _ => anyhow::bail!("{ran}"),
    }
}
