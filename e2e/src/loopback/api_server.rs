//! A kube-apiserver on loopback, without controllers or nodes.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clients::kube::{Access, Client, Request, Resource};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Etcd;
use crate::pki::{Pair, PairFiles};
use crate::process::{self, Daemon, Ran};
use crate::{scratch, tools};

#[derive(Debug, Clone)]
pub struct ApiServerSpec {
    pub version: &'static str,
    /// These come last, so they override the lab's own single-valued ones.
    pub flags: Vec<String>,
    pub address: Ipv4Addr,
}

impl Default for ApiServerSpec {
    fn default() -> Self {
        Self { version: tools::KUBERNETES, flags: Vec::new(), address: super::fresh_address() }
    }
}

pub struct ApiServer {
    process: Option<Daemon>,
    pub url: String,
    /// For a member of `system:masters`.
    pub kubeconfig: PathBuf,
    pub client: Client,
    pub authority: Pair,
    pub ca: PairFiles,
    /// What the next start uses.
    pub flags: Vec<String>,
    tools: PathBuf,
    directory: TempDir,
}

impl ApiServer {
    /// Returns when it is ready.
    pub async fn start(etcd: &Etcd, spec: ApiServerSpec) -> Result<Self> {
        let directory = scratch::directory()?;
        let (home, address) = (directory.path(), spec.address.to_string());
        let url = format!("https://{address}:6443");
        let authority = Pair::authority("kubernetes")?;
        let ca = authority.save(home, "ca")?;
        let serving = authority.issue("kube-apiserver", None, &[&address])?.save(home, "apiserver")?;
        let admin = authority.issue("admin", Some("system:masters"), &[])?.save(home, "admin")?;
        // API servers on one etcd must accept each other's tokens.
        let signer = etcd.directory().join("sa.key");
        if !signer.exists() {
            Pair::authority("service-accounts")?.save(etcd.directory(), "sa")?;
        }

        let kubeconfig = home.join("kubeconfig");
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": url, "certificate-authority": ca.certificate}}],
            "users": [{"name": "admin", "user": {"client-certificate": admin.certificate, "client-key": admin.key}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        });
        fs::write(&kubeconfig, clients::yaml::to_string(&config))?;
        let mut access = Access::from_files(std::slice::from_ref(&kubeconfig), None)?;
        access.direct = true;

        let mut flags = vec![
            format!("--bind-address={address}"),
            format!("--advertise-address={address}"),
            // Endpoints may not hold a loopback address.
            "--endpoint-reconciler-type=none".into(),
            format!("--etcd-servers={}", etcd.client_urls().join(",")),
            format!("--client-ca-file={}", ca.certificate.display()),
            format!("--tls-cert-file={}", serving.certificate.display()),
            format!("--tls-private-key-file={}", serving.key.display()),
            format!("--service-account-signing-key-file={}", signer.display()),
            format!("--service-account-key-file={}", signer.with_extension("crt").display()),
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local".into(),
            "--service-cluster-ip-range=10.96.0.0/12".into(),
            "--authorization-mode=Node,RBAC".into(),
        ];
        flags.extend(etcd.tls_flags(["etcd-cafile", "etcd-certfile", "etcd-keyfile"]));
        flags.extend(spec.flags);

        let (client, tools) = (Client::new(access), tools::kubernetes(spec.version)?);
        let mut server =
            Self { process: None, url, kubeconfig, client, authority, ca, flags, tools, directory };
        server.restart().await?;
        Ok(server)
    }

    /// One that runs elsewhere, and that this neither starts nor stops.
    pub(crate) fn existing(admin_kubeconfig: &str, url: String, authority: Pair) -> Result<Self> {
        let directory = scratch::directory()?;
        let (ca, kubeconfig) = (authority.save(directory.path(), "ca")?, directory.path().join("kubeconfig"));
        let mut config: Value = serde_yaml::from_str(admin_kubeconfig)?;
        config["clusters"][0]["cluster"]["server"] = json!(url);
        fs::write(&kubeconfig, config.to_string())?;
        let client =
            Client::new(Access { direct: true, ..Access::from_yaml(config.to_string().as_bytes())? });
        let (flags, tools) = (Vec::new(), tools::kubernetes(tools::KUBERNETES)?);
        Ok(Self { process: None, url, kubeconfig, client, authority, ca, flags, tools, directory })
    }

    /// Kills it if it runs, starts it with `flags`, and waits until it is ready.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill();
        let mut command = process::command(self.tools.join("kube-apiserver"));
        command.args(&self.flags);
        let process =
            self.process.insert(Daemon::start(command, &scratch::logs()?.join("kube-apiserver.log"))?);
        process.until("the API server is ready", async || is_ready(&self.client).await).await
    }

    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Daemon::pid)
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Runs kubectl with `input` on its standard input.
    pub async fn kubectl(&self, arguments: &[&str], input: &str) -> Result<Ran> {
        let mut command = process::command(self.tools.join("kubectl"));
        command.env("HOME", self.directory()).env("KUBECONFIG", &self.kubeconfig).args(arguments);
        process::run_with_input(command, input.as_bytes()).await
    }
}

/// `/readyz` can pass a moment before the `default` namespace exists.
pub async fn is_ready(client: &Client) -> Result<()> {
    for path in ["/readyz", "/api/v1/namespaces/default"] {
        client.send(Request::get(&Resource::path(path))).await?;
    }
    Ok(())
}
