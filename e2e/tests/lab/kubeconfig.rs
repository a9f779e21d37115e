//! Kubeconfigs on a real API server. Whoever kubectl signs in as with one, the product must too.

mod servers;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{Access, Client, Resource};
use lab::loopback::{ApiServer, ApiServerSpec, Etcd, EtcdSpec};
use lab::{process, product, scratch};
use serde_json::{Value, json};

/// The API server takes it as a static token of `alice`. To a client it is a JWT that expires in 2286.
const TOKEN: &str = "e30.eyJleHAiOjk5OTk5OTk5OTl9.c2ln";
/// Only a proxy that ignores it can lead there.
const BEHIND_PROXY: &str = "api.invalid:6443";

struct Cluster {
    _etcd: Etcd,
    server: ApiServer,
    /// `IP:PORT`
    address: String,
}

impl Cluster {
    async fn start() -> Result<Self> {
        let etcd = Etcd::start(EtcdSpec::default()).await?;
        let tokens = etcd.directory().join("tokens.csv");
        fs::write(&tokens, format!("{TOKEN},alice,1\n"))?;
        let flags = vec![format!("--token-auth-file={}", tokens.display())];
        let server = ApiServer::start(&etcd, ApiServerSpec { flags, ..Default::default() }).await?;
        Ok(Self { _etcd: etcd, address: server.url.replace("https://", ""), server })
    }

    fn host(&self) -> &str {
        self.address.trim_end_matches(":6443")
    }

    /// `cluster` adds to the right server and CA, or replaces them.
    fn config(&self, cluster: Value, user: Value) -> Value {
        let mut fields = json!({"server": self.server.url, "certificate-authority": "ca.crt"});
        for (name, value) in cluster.as_object().into_iter().flatten() {
            fields[name] = value.clone();
        }
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "a",
            "clusters": [{"name": "a", "cluster": fields}],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}, {"name": "b", "context": {}}],
        })
    }

    /// Beside the API server's `ca.crt`, `admin.crt` and `admin.key`.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.server.directory().join(name);
        fs::write(&path, contents)?;
        Ok(path)
    }

    /// Gives the API server's account of the user, which must be the same for kubectl and for the product.
    async fn user_of(&self, kubeconfig: impl AsRef<[u8]>) -> Result<Value> {
        let path = self.write("case", kubeconfig)?;
        let flag = format!("--kubeconfig={}", path.display());
        let theirs = self.server.kubectl(&["auth", "whoami", "-o", "json", &flag], "").await?.ok()?.json();
        let reviews = Resource::new("authentication.k8s.io/v1", "selfsubjectreviews");
        let ours = Client::new(Access::from_files(&[path], None)?).create(&reviews, &json!({})).await?;
        assert_eq!(ours["status"], theirs["status"]);
        Ok(ours["status"]["userInfo"].clone())
    }

    async fn name_of(&self, cluster: Value, user: Value) -> Result<Value> {
        Ok(self.user_of(self.config(cluster, user).to_string()).await?["username"].clone())
    }
}

/// What the product prints. Only a user who has signed in can find out that Cluster API is missing.
async fn open_gate(variables: &[(&str, &str)]) -> Result<String> {
    let (mut command, home) = (product::command(["open-gate", "prod", "--verbose"])?, scratch::directory()?);
    command.env("HOME", home.path()).envs(variables.iter().copied());
    let said = process::run(command).await?.exited(1)?.stderr;
    assert!(!said.contains(TOKEN) && !said.contains(servers::PASSWORD), "{said}");
    Ok(said)
}

async fn assert_signs_in(variables: &[(&str, &str)]) -> Result<()> {
    let said = open_gate(variables).await?;
    assert!(said.contains("does not serve Cluster API"), "{said}");
    Ok(())
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap_or_default()
}

#[tokio::test]
async fn each_kind_of_user_is_who_it_is_for_kubectl() -> Result<()> {
    let cluster = Cluster::start().await?;
    let impersonating = json!({
        "client-certificate": "admin.crt", "client-key": "admin.key",
        "as": "bob", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"example.com/team": ["x", "y"]},
    });
    assert_eq!(
        cluster.user_of(cluster.config(json!({}), impersonating).to_string()).await?,
        json!({
            "username": "bob", "uid": "7", "groups": ["a", "b", "system:authenticated"],
            "extra": {"example.com/team": ["x", "y"]},
        })
    );

    cluster.write("token", format!("{TOKEN}\n"))?;
    let script = r#"#!/bin/sh
        case $KUBERNETES_EXEC_INFO in *certificate-authority-data*) ;; *) exit 1;; esac
        echo "$1" >&2
        printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": %s}' "$STATUS""#;
    fs::set_permissions(cluster.write("plugin", script)?, fs::Permissions::from_mode(0o755))?;
    let plugin = |status: Value| {
        json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "args": ["a prompt"],
            "interactiveMode": "Never", "provideClusterInfo": true,
            "env": [{"name": "STATUS", "value": status.to_string()}, {"name": "EMPTY", "value": ""}],
        })
    };
    let carol = cluster.server.authority.issue("carol", None, &[])?;
    let of_carol = plugin(json!({"clientCertificateData": carol.certificate, "clientKeyData": carol.key}));
    let of_alice = plugin(json!({"token": TOKEN}));
    let oidc = json!({"id-token": TOKEN, "client-id": "a", "idp-issuer-url": "https://127.0.0.1"});
    let wrapped = |pem: &str| BASE64_STANDARD.encode(&pem[..48]) + "\n" + &BASE64_STANDARD.encode(&pem[48..]);
    for (user, expected) in [
        (json!({"token": TOKEN, "client-certificate": "", "client-key-data": "", "as": ""}), "alice"),
        (json!({"tokenFile": "token", "token": "stale"}), "alice"),
        (
            json!({"client-certificate-data": wrapped(&carol.certificate), "client-key-data": wrapped(&carol.key)}),
            "carol",
        ),
        (json!({"exec": of_alice}), "alice"),
        (json!({"exec": of_carol}), "carol"),
        (json!({"exec": of_carol, "client-certificate": "admin.crt", "client-key": "admin.key"}), "admin"),
        (json!({"auth-provider": {"name": "oidc", "config": oidc}}), "alice"),
    ] {
        assert_eq!(cluster.name_of(json!({}), user.clone()).await?, expected, "{user}");
    }

    let path = cluster.write("prompts", cluster.config(json!({}), json!({"exec": of_alice})).to_string())?;
    assert!(open_gate(&[("KUBECONFIG", text(&path))]).await?.contains("a prompt"));
    // Nobody is asked again after a failed sign-in.
    let failing = json!({"exec": plugin(json!({}))});
    let path = cluster.write("prompts", cluster.config(json!({}), failing).to_string())?;
    assert_eq!(open_gate(&[("KUBECONFIG", text(&path))]).await?.matches("a prompt").count(), 1);
    Ok(())
}

#[tokio::test]
async fn files_are_read_and_merged_as_by_kubectl() -> Result<()> {
    let cluster = Cluster::start().await?;
    let config = cluster.config(json!({}), json!({"token": TOKEN}));
    let from_windows = format!("\u{feff}{}", clients::yaml::to_string(&config).replace('\n', "\r\n"));
    let from_powershell = Vec::from_iter(from_windows.encode_utf16().flat_map(u16::to_le_bytes));
    for contents in [from_windows.into_bytes(), from_powershell] {
        assert_eq!(cluster.user_of(contents).await?["username"], "alice");
    }

    // Each file's paths start at its own directory, and the first entry of a name wins.
    let elsewhere = scratch::directory()?;
    let [empty, missing, first] = ["empty", "missing", "first"].map(|name| elsewhere.path().join(name));
    fs::write(&empty, "")?;
    fs::write(elsewhere.path().join("own-token"), TOKEN)?;
    fs::write(
        &first,
        "current-context: ''\nclusters: null\nusers: [{name: a, user: {tokenFile: own-token}}]",
    )?;
    let second = cluster.write("second", cluster.config(json!({}), json!({"token": "wrong"})).to_string())?;
    assert_signs_in(&[(
        "KUBECONFIG",
        &[text(&missing), "", text(&empty), text(&first), text(&second)].join(":"),
    )])
    .await?;
    assert!(open_gate(&[("KUBECONFIG", &[text(&second), text(&first)].join(":"))]).await?.contains("401"));
    Ok(())
}

#[tokio::test]
async fn each_route_leads_to_the_server() -> Result<()> {
    let cluster = Cluster::start().await?;
    let (alice, host) = (json!({"token": TOKEN}), cluster.host());
    let (server, tls) = (format!("https://{BEHIND_PROXY}"), servers::tls(&cluster.server.authority, host)?);
    let http = servers::http_proxy(&cluster.address, None).await?;
    for proxy in [
        http.clone(),
        servers::http_proxy(&cluster.address, Some(tls)).await?,
        servers::socks_proxy(&cluster.address).await?,
    ] {
        let route = json!({"server": server, "proxy-url": proxy, "tls-server-name": host});
        assert_eq!(cluster.name_of(route, alice.clone()).await?, "alice", "{proxy}");
    }
    let unverified = json!({"server": server, "proxy-url": http, "certificate-authority": "", "insecure-skip-tls-verify": true});
    assert_eq!(cluster.name_of(unverified, alice.clone()).await?, "alice");

    let with = |fields| cluster.write("route", cluster.config(fields, alice.clone()).to_string());
    let path = with(json!({"server": server, "tls-server-name": host}))?;
    let (kubeconfig, proxy) = (("KUBECONFIG", text(&path)), ("HTTPS_PROXY", &*http));
    assert_signs_in(&[kubeconfig, proxy, ("NO_PROXY", ",other.invalid,, 10.0.0.0/8,")]).await?;
    with(json!({"server": server}))?;
    assert!(open_gate(&[kubeconfig, proxy]).await?.contains("not valid for name"));
    // NO_PROXY does not apply to a kubeconfig's own proxy.
    with(json!({"server": server, "tls-server-name": host, "proxy-url": http}))?;
    assert_signs_in(&[kubeconfig, ("NO_PROXY", "*")]).await?;
    with(json!({"certificate-authority": null}))?;
    assert_signs_in(&[kubeconfig, ("SSL_CERT_FILE", text(&cluster.server.ca.certificate))]).await?;
    assert!(open_gate(&[kubeconfig]).await?.contains("UnknownIssuer"));
    Ok(())
}

#[tokio::test]
async fn an_oidc_token_is_refreshed() -> Result<()> {
    let cluster = Cluster::start().await?;
    let issuer = servers::oidc_issuer(servers::tls(&cluster.server.authority, "127.0.0.1")?, TOKEN).await?;
    let with = |refresh_token: &str| {
        let settings = json!({"idp-issuer-url": issuer, "client-id": "a", "refresh-token": refresh_token});
        let user = json!({"auth-provider": {"name": "oidc", "config": settings}});
        cluster.write("oidc", cluster.config(json!({}), user).to_string())
    };
    let path = with(servers::PASSWORD)?;
    let variables = [("KUBECONFIG", text(&path)), ("SSL_CERT_FILE", text(&cluster.server.ca.certificate))];
    assert_signs_in(&variables).await?;
    with("revoked")?;
    assert!(open_gate(&variables).await?.contains("refreshing failed"));
    Ok(())
}
