//! What an API server needs beyond etcd: those who sign users in, and the kubelets.

use anyhow::Result;
use clients::kube::{Request, Resource};
use lab::cluster::{Layout, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use lab::scenario::{Bootstrap, arm_retirement};
use serde_json::json;

use super::*;
use crate::scenarios::in_both_labs;

in_both_labs!(what_only_the_legacy_side_reaches_holds_the_handoff);

const DISCOVERY: u16 = 8441;
const KEYS: u16 = 8442;
const AUTHORIZATION: u16 = 8443;
const AUTHENTICATION: u16 = 8444;
const KUBELET: u16 = 10250;
const REJECT: &str = "REJECT --reject-with tcp-reset";

/// Answers each of `pages`, a port, a path and a body, over TLS. It replaces what an earlier call served.
async fn serve(machine: &Machine, ca: &Pair, pages: &[(u16, &str, String)]) -> Result<()> {
    let pair = ca.issue("pages", None, &[&machine.address().to_string()])?;
    machine.write("/etc/lab/server.pem", pair.certificate + &pair.key)?;
    let mut config = "defaults\n mode http\n timeout client 30s\nfrontend pages\n".to_owned();
    let mut ports: Vec<_> = pages.iter().map(|(port, ..)| *port).collect();
    ports.dedup();
    for port in &ports {
        config += &format!(" bind :{port} ssl crt /etc/lab/server.pem\n");
    }
    for (_, path, body) in pages {
        config += &format!(
            " http-request return status 200 content-type application/json string '{body}' if {{ path {path} }}\n"
        );
    }
    let file = format!("/etc/lab/pages-{}.cfg", fastrand::u32(..));
    machine.write(&file, config)?;
    let command = ["haproxy", "-db", "-n", "200", "-f", &file];
    let pod = json!({"metadata": {"name": "pages"}, "spec": {"containers": [{"command": command}]}});
    machine.write("/etc/kubernetes/manifests/pages.yaml", pod.to_string())?;
    wait::until("haproxy", async || {
        ensure!(
            machine.processes(&command)?.len() == machine.processes(&["haproxy"])?.len(),
            "the old one runs"
        );
        clients::network::knock((machine.address(), ports[0]).into()).await
    })
    .await
}

/// Starts an OIDC issuer and two webhooks that know nobody. Gives the settings of a cluster that uses them.
async fn start_sign_in(server: &Machine, ca: &Pair) -> Result<Settings> {
    let url = |port: u16, path: &str| format!("https://{}:{port}{path}", server.address());
    let review = |group: &str, kind: &str, status| {
        json!({"apiVersion": format!("{group}.k8s.io/v1beta1"), "kind": kind, "status": status}).to_string()
    };
    let discovery = json!({"issuer": url(DISCOVERY, ""), "jwks_uri": url(KEYS, "/keys")});
    let pages = [
        (DISCOVERY, "/.well-known/openid-configuration", discovery.to_string()),
        (KEYS, "/keys", json!({"keys": []}).to_string()),
        (
            AUTHORIZATION,
            "/authorize",
            review("authorization", "SubjectAccessReview", json!({"allowed": false})),
        ),
        (AUTHENTICATION, "/authenticate", review("authentication", "TokenReview", json!({"error": "who?"}))),
    ];
    serve(server, ca, &pages).await?;

    let [ca_file, authorization, authentication] =
        ["sign-in.crt", "authorization.conf", "authentication.conf"]
            .map(|it| format!("/etc/kubernetes/pki/{it}"));
    let kubeconfig = |server: String| {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "hook",
            "clusters": [{"name": "hook", "cluster": {"server": server, "certificate-authority": ca_file}}],
            "contexts": [{"name": "hook", "context": {"cluster": "hook"}}],
        });
        config.to_string()
    };
    Ok(Settings {
        api_server_flags: flags([
            ("oidc-issuer-url", &url(DISCOVERY, "")),
            ("oidc-client-id", "lab"),
            ("oidc-signing-algs", "ES256"),
            ("oidc-ca-file", &ca_file),
            ("authorization-mode", "Node,RBAC,Webhook"),
            ("authorization-webhook-config-file", &authorization),
            ("authentication-token-webhook-config-file", &authentication),
        ]),
        files: vec![
            (authorization, kubeconfig(url(AUTHORIZATION, "/authorize"))),
            (authentication, kubeconfig(url(AUTHENTICATION, "/authenticate"))),
            (ca_file.clone(), ca.certificate.clone()),
        ],
        ..Settings::default()
    })
}

/// The same settings, with an `--authentication-config` in place of the OIDC flags.
fn with_issuer_in_a_file(settings: &Settings, server: &Machine, ca: &Pair) -> Settings {
    const FILE: &str = "/etc/kubernetes/pki/issuers.yaml";
    let url = format!("https://{}:{DISCOVERY}", server.address());
    let authenticator = json!({
        "issuer": {"url": url, "audiences": ["lab"], "certificateAuthority": ca.certificate},
        "claimMappings": {"username": {"claim": "sub", "prefix": "lab:"}},
    });
    let config = json!({"apiVersion": "apiserver.config.k8s.io/v1beta1", "kind": "AuthenticationConfiguration", "jwt": [authenticator]});
    let mut settings = settings.clone();
    settings.api_server_flags.retain(|(name, _)| !name.starts_with("oidc-"));
    settings.api_server_flags.extend(flags([("authentication-config", FILE)]));
    settings.files.push((FILE.into(), config.to_string()));
    settings
}

/// A bare machine's kubelet serves nothing, so there haproxy says what a real one would.
async fn point_kubelet_at(server: &str, worker: &Machine, legacy: &Legacy, ca: &Pair) -> Result<()> {
    let series = format!(r#"rest_client_requests_total{{code="200",host="{server}",method="GET"}}"#);
    if worker.is_bare() {
        let pages = [(KUBELET, "/healthz", "ok".into()), (KUBELET, "/metrics", format!("{series} 7"))];
        serve(worker, ca, &pages).await?;
    } else {
        let edit = format!("sed -i 's|server: .*|server: https://{server}|' /etc/kubernetes/kubelet.conf");
        worker.sh(&format!("{edit}; systemctl restart kubelet")).await?;
    }
    let metrics = Request::get(&Resource::path(&format!("/api/v1/nodes/{}/proxy/metrics", worker.name())));
    wait::until_true("the kubelet to use that server", async || {
        Ok(String::from_utf8(legacy.api()?.send(metrics.clone()).await?)?.contains(&series))
    })
    .await
}

async fn what_only_the_legacy_side_reaches_holds_the_handoff(lab: Lab) -> Result<()> {
    let (server, ca) = (lab.host("sign-in", lab::tools::KUBERNETES).await?, Pair::authority("sign-in")?);
    let legacy = Legacy::start(&lab, Layout::Stacked(1), start_sign_in(&server, &ca).await?).await?;
    let (old, worker) = (&legacy.control_planes[0], legacy.join_worker("worker").await?);
    let first =
        legacy.first_machine_with("capi-1", with_issuer_in_a_file(&legacy.settings, &server, &ca)).await?;

    let own_address = format!("{}:6443", old.address());
    point_kubelet_at(&own_address, &worker, &legacy, &ca).await?;
    for ran in [old.handoff(&["check"]).await?, first.prekubeadm(&[]).await?] {
        let fix = format!("etcd-handoff endpoint set {}", legacy.endpoint);
        assert_says(&refused(ran, &["shared-endpoint"])?, &["kubelet of worker", &own_address, &fix]);
    }
    point_kubelet_at(&legacy.endpoint, &worker, &legacy, &ca).await?;

    let shut_out = async |machine: &Machine, verb: &str, port: u16, how: &str| {
        machine
            .sh(&format!("iptables {verb} INPUT -s {} -p tcp --dport {port} -j {how}", first.address()))
            .await
    };
    let at_first =
        [(&server, DISCOVERY), (&server, AUTHORIZATION), (&server, AUTHENTICATION), (&worker, KUBELET)];
    for (machine, port) in at_first {
        shut_out(machine, "-A", port, REJECT).await?;
    }
    arm_retirement(&legacy).await?;
    let api_server = old.processes(&["kube-apiserver"])?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;

    let finish = async |patience| first.handoff(&["finish", "--endpoint-timeout", patience]).await;
    let issuer = format!("OIDC issuer https://{}:{DISCOVERY} (a legacy API server can)", server.address());
    let authorization = "authorization webhook (a legacy API server can)";
    assert_says(
        &refused(finish("1s").await?, &["new-api-server"])?,
        &[
            &issuer,
            "authenticator not initialized",
            authorization,
            "authentication webhook (a legacy API server can)",
            "reach the kubelets (a legacy API server can): on worker:",
        ],
    );

    // Now the issuer's keys alone are out of reach, and one webhook is silent.
    shut_out(&server, "-A", KEYS, REJECT).await?;
    shut_out(&server, "-A", AUTHORIZATION, "DROP").await?;
    for (machine, port) in at_first {
        shut_out(machine, "-D", port, REJECT).await?;
    }
    // The API server tries discovery every ten seconds.
    let said = wait::until("the API server to do discovery", async || {
        let said = refused(finish("1s").await?, &["new-api-server"])?;
        ensure!(said.contains("fetching keys"), "{said}");
        Ok(said)
    })
    .await?;
    assert_says(&said, &[&issuer, authorization, "timed out"]);
    assert!(!said.contains("authentication webhook") && !said.contains("reach the kubelets"), "{said}");
    assert_eq!(
        said.lines().rfind(|line| line.contains(&issuer)).map(|line| line.matches(&issuer).count()),
        Some(1)
    );
    assert_eq!(legacy.member_names(old).await?, ["capi-1", "legacy-1"]);
    assert_eq!(old.processes(&["kube-apiserver"])?, api_server);

    shut_out(&server, "-D", KEYS, REJECT).await?;
    shut_out(&server, "-D", AUTHORIZATION, "DROP").await?;
    assert_eq!(finish("60s").await?.ok()?.json()["phase"], "complete");
    assert_eq!(legacy.member_names(&first).await?, ["capi-1"]);
    Ok(())
}
