//! Runs a kubeconfig's credential plugin.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use serde_json::{Value, json};

use super::items;
use crate::pki::Identity;

/// Long enough for a person to sign in through a browser.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(super) struct ExecPlugin {
    command: PathBuf,
    config: Value,
    request: Value,
}

pub(super) struct Credential {
    pub token: Option<String>,
    pub identity: Option<Identity>,
    pub expires: Option<SystemTime>,
}

impl ExecPlugin {
    pub fn new(config: &Value, directory: &Path, cluster: &Value, ca: Option<Vec<u8>>) -> Result<Self> {
        let command = config["command"].as_str().context("its exec plugin has no command")?;
        let command = if command.contains('/') { directory.join(command) } else { command.into() };
        let interactive = config["interactiveMode"] != "Never" && std::io::stdin().is_terminal();
        let mut spec = json!({"interactive": interactive});
        if config["provideClusterInfo"] == true {
            let extension = items(&cluster["extensions"])
                .iter()
                .find(|e| e["name"] == "client.authentication.k8s.io/exec");
            spec["cluster"] = json!({
                "server": cluster["server"],
                "tls-server-name": cluster["tls-server-name"],
                "insecure-skip-tls-verify": cluster["insecure-skip-tls-verify"],
                "certificate-authority-data": ca.map(|ca| base64::prelude::BASE64_STANDARD.encode(ca)),
                "proxy-url": cluster["proxy-url"],
                "config": extension.map(|extension| &extension["extension"]),
            });
        }
        let request = json!({"apiVersion": config["apiVersion"], "kind": "ExecCredential", "spec": spec});
        Ok(Self { command, config: config.clone(), request })
    }

    pub async fn run(&self) -> Result<Credential> {
        let hint =
            self.config["installHint"].as_str().map(|hint| format!(" ({})", hint.trim())).unwrap_or_default();
        self.try_run()
            .await
            .with_context(|| format!("the credential plugin {} failed{hint}", self.command.display()))
    }

    async fn try_run(&self) -> Result<Credential> {
        let variables =
            items(&self.config["env"]).iter().filter_map(|v| v["name"].as_str().zip(v["value"].as_str()));
        let child = tokio::process::Command::new(&self.command)
            .args(items(&self.config["args"]).iter().filter_map(Value::as_str))
            .envs(variables)
            .env("KUBERNETES_EXEC_INFO", self.request.to_string())
            .stdin(if self.request["spec"]["interactive"] == true { Stdio::inherit() } else { Stdio::null() })
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let output = tokio::time::timeout(TIMEOUT, child.wait_with_output())
            .await
            .ok()
            .context("it did not end")??;
        ensure!(output.status.success(), "{}", output.status);

        let answer: Value = serde_json::from_slice(&output.stdout).ok().context("it printed no JSON")?;
        let field = |name: &str| answer["status"][name].as_str().filter(|text| !text.is_empty());
        let pair = field("clientCertificateData").zip(field("clientKeyData"));
        let identity =
            pair.map(|(certificate, key)| Identity::from_pem(certificate.as_bytes(), key.as_bytes()));
        let expires = field("expirationTimestamp").and_then(|text| {
            time::OffsetDateTime::parse(text, &time::format_description::well_known::Rfc3339).ok()
        });
        let (token, identity) = (field("token").map(String::from), identity.transpose()?);
        ensure!(token.is_some() || identity.is_some(), "it gave neither a token nor a certificate");
        Ok(Credential { token, identity, expires: expires.map(Into::into) })
    }
}
