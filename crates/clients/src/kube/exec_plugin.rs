//! Runs a kubeconfig's credential plugin.
//!
//! The kube crate's runner cannot stop a plugin that hangs, quotes the plugin's output in its errors,
//! and hides the sign-in prompt of a plugin that is not interactive.

use std::io::IsTerminal;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::config::{ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

use crate::pki::Identity;

/// Long enough for a person to sign in through a browser.
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct Credential {
    pub token: Option<String>,
    pub identity: Option<Identity>,
    pub expires: Option<SystemTime>,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Time>,
}

pub(super) async fn run(plugin: &ExecConfig) -> Result<Credential> {
    let command = plugin.command.as_deref().context("the kubeconfig's exec plugin has no command")?;
    let hint = plugin.install_hint.as_ref().map(|hint| format!(" ({})", hint.trim())).unwrap_or_default();
    let credential = output_of(command, plugin, TIMEOUT).await.and_then(|output| credential_in(&output));
    credential.with_context(|| format!("the credential plugin {command} failed{hint}"))
}

async fn output_of(command: &str, plugin: &ExecConfig, timeout: Duration) -> Result<Vec<u8>> {
    let interactive =
        plugin.interactive_mode != Some(ExecInteractiveMode::Never) && std::io::stdin().is_terminal();
    let mut spec = json!({"interactive": interactive});
    if let Some(cluster) = &plugin.cluster {
        spec["cluster"] = json!(cluster);
    }
    let request = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let variables = plugin.env.iter().flatten().filter_map(|it| it.get("name").zip(it.get("value")));
    let child = tokio::process::Command::new(command)
        .args(plugin.args.iter().flatten())
        .envs(variables)
        .env("KUBERNETES_EXEC_INFO", request.to_string())
        .stdin(if interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let output =
        tokio::time::timeout(timeout, child.wait_with_output()).await.ok().context("it did not end")??;
    ensure!(output.status.success(), "{}", output.status);
    Ok(output.stdout)
}

fn credential_in(output: &[u8]) -> Result<Credential> {
    // A parser's error could quote the token.
    let answer = crate::yaml::parse_mapping(output).ok().and_then(|it| serde_json::from_value(it.value).ok());
    let ExecCredential { status } = answer.context("it printed no ExecCredential")?;
    let set = |field: Option<String>| field.filter(|text| !text.is_empty());
    let pair = set(status.client_certificate_data).zip(set(status.client_key_data));
    let identity = pair.map(|(certificate, key)| Identity::from_pem(certificate.as_bytes(), key.as_bytes()));
    let (token, identity) = (set(status.token), identity.transpose()?);
    ensure!(token.is_some() || identity.is_some(), "it gave neither a token nor a certificate");
    Ok(Credential { token, identity, expires: status.expiration_timestamp.map(|time| time.0.into()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_plugin_that_hangs_is_killed() {
        let directory = tempfile::tempdir().unwrap();
        let survived = directory.path().join("survived");
        let script = format!("sleep 1; touch {}", survived.display());
        let plugin = ExecConfig { args: Some(vec!["-c".into(), script]), ..ExecConfig::default() };
        let error = output_of("sh", &plugin, Duration::from_millis(50)).await.unwrap_err();
        assert_eq!(error.to_string(), "it did not end");
        tokio::time::sleep(Duration::from_millis(1500)).await;
        assert!(!survived.exists());
    }
}
