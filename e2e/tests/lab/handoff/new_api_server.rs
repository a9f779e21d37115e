//! What only the legacy API server reaches or reads.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clients::kube::{Client, Resource};
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use lab::scenario::{AsFound, Bootstrap, arm_retirement};
use serde_json::{Value, json};

use super::*;

const ADMISSION: &str = "admissionregistration.k8s.io/v1";
/// Admits everything at `/admit`, and serves an aggregated API with no resources.
const EXTENSIONS: &str = r#"
defaults
  mode http
  timeout client 30s
frontend extensions
  bind :8441-8445 ssl crt /etc/lab/server.pem
  option http-buffer-request
  http-request return status 200 content-type application/json lf-string '{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"allowed": true, "uid": "%[req.body,json_query($.request.uid)]"}}' if { path /admit }
  http-request return status 200 content-type application/json string '{"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": "metrics.example.com/v1", "resources": []}' if { path /apis/metrics.example.com/v1 }
  http-request return status 404
"#;

/// Gives the server, and its CA as a `caBundle`.
async fn start_extensions(legacy: &Legacy) -> Result<(Machine, String)> {
    let (server, ca) =
        (legacy.lab.host("extensions", legacy.settings.kubernetes).await?, Pair::authority("extensions")?);
    let pair = ca.issue("extensions", None, &[&server.address().to_string()])?;
    server.write("/etc/lab/server.pem", pair.certificate + &pair.key)?;
    server.write("/etc/lab/haproxy.cfg", EXTENSIONS)?;
    let container = json!({"command": ["haproxy", "-db", "-n", "200", "-f", "/etc/lab/haproxy.cfg"]});
    let pod = json!({"metadata": {"name": "haproxy"}, "spec": {"containers": [container]}});
    server.write("/etc/kubernetes/manifests/haproxy.yaml", pod.to_string())?;
    wait::until("haproxy", async || clients::network::knock((server.address(), 8441).into()).await).await?;
    Ok((server, BASE64_STANDARD.encode(ca.certificate)))
}

async fn register(api: &Client, server: &Machine, ca: &str) -> Result<()> {
    let at = |port: u16| json!({"url": format!("https://{}:{port}/admit", server.address()), "caBundle": ca});
    let hook = |name: &str, port, (group, resource), policy| {
        let rule = json!({"apiGroups": [group], "apiVersions": ["*"], "resources": [resource], "operations": ["CREATE"]});
        json!({
            "name": format!("{name}.example.com"), "clientConfig": at(port), "rules": [rule],
            "failurePolicy": policy, "sideEffects": "None", "admissionReviewVersions": ["v1"],
        })
    };
    let validating = [
        hook("gatekeeper", 8441, ("", "configmaps"), "Fail"),
        hook("long-dead", 8446, ("batch", "jobs"), "Fail"),
    ];
    let mutating = [
        hook("injector", 8442, ("apps", "deployments"), "Fail"),
        hook("optional", 8443, ("apps", "statefulsets"), "Ignore"),
    ];
    let named = |name: &str, field: &str, value: Value| json!({"metadata": {"name": name}, field: value});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let definition = json!({
        "group": "example.com", "scope": "Cluster", "names": {"plural": "widgets", "kind": "Widget"}, "versions": [version],
        "conversion": {"strategy": "Webhook", "webhook": {"clientConfig": at(8444), "conversionReviewVersions": ["v1"]}},
    });
    let aggregated = json!({
        "group": "metrics.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": "default", "name": "metrics", "port": 8445}, "insecureSkipTLSVerify": true,
    });
    let service = json!({"type": "ExternalName", "externalName": server.address()});
    for (collection, object) in [
        (
            Resource::new(ADMISSION, "validatingwebhookconfigurations"),
            named("ours", "webhooks", json!(validating)),
        ),
        (
            Resource::new(ADMISSION, "mutatingwebhookconfigurations"),
            named("ours", "webhooks", json!(mutating)),
        ),
        (
            Resource::new("apiextensions.k8s.io/v1", "customresourcedefinitions"),
            named("widgets.example.com", "spec", definition),
        ),
        (Resource::new("v1", "services").within("default"), named("metrics", "spec", service)),
        (
            Resource::new("apiregistration.k8s.io/v1", "apiservices"),
            named("v1.metrics.example.com", "spec", aggregated),
        ),
    ] {
        api.create(&collection, &object).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_webhook_or_an_aggregated_api_that_only_the_legacy_api_server_reaches_holds_the_handoff()
-> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let (old, first, api) = (&legacy.control_planes[0], legacy.first_machine().await?, legacy.api()?);
    let (server, ca) = start_extensions(&legacy).await?;
    register(&api, &server, &ca).await?;
    arm_retirement(&legacy).await?;
    let hold = Bootstrap::run(&first, &[], &["--hold"]).await?.post;
    assert_eq!(
        hold.json()["warnings"].as_array().map(Vec::len),
        Some(1),
        "more than that of one voter: {hold}"
    );

    let shut_out = async |verb: &str, ports: &str, how: &str| {
        server
            .sh(&format!("iptables {verb} INPUT -s {} -p tcp --dport {ports} -j {how}", first.address()))
            .await
    };
    let finish = async || first.handoff(&["finish", "--endpoint-timeout", "1s"]).await;
    shut_out("-A", "8441", "REJECT --reject-with tcp-reset").await?;
    let said = refused(finish().await?, &["new-api-server"])?;
    assert_says(
        &said,
        &[
            "reach the webhook gatekeeper.example.com (a legacy API server can)",
            "reject the handoff's result",
        ],
    );
    shut_out("-D", "8441", "REJECT --reject-with tcp-reset").await?;

    shut_out("-A", "8442:8445", "DROP").await?;
    let said = refused(finish().await?, &["new-api-server"])?;
    assert_says(
        &said,
        &[
            "injector.example.com",
            "conversion webhook of widgets.example.com",
            "aggregated API v1.metrics.example.com",
        ],
    );
    assert!(!said.contains("long-dead") && !said.contains("optional.example.com"), "{said}");
    assert_eq!(phase(old).await?, "verified");
    assert!(!old.exists("/etc/kubernetes/manifests-retired"));
    shut_out("-D", "8442:8445", "DROP").await?;

    shut_out("-A", "8443", "REJECT --reject-with tcp-reset").await?;
    let taint = json!({"key": "node.cloudprovider.kubernetes.io/uninitialized", "effect": "NoSchedule"});
    api.patch(&Resource::new("v1", "nodes").named("capi-1"), &json!({"spec": {"taints": [taint]}})).await?;
    crash_after(&first, "create-trial-webhooks", &["finish", "--endpoint-timeout", "1s"]).await?;
    let warnings =
        first.handoff(&["finish", "--endpoint-timeout", "20s"]).await?.ok()?.json()["warnings"].to_string();
    assert_says(&warnings, &["optional.example.com", "no cloud controller has initialized the Node capi-1"]);
    assert_eq!(
        legacy.api()?.list(&Resource::new(ADMISSION, "mutatingwebhookconfigurations"), &[]).await?.len(),
        1
    );
    Ok(())
}

/// The checks compare the keys' names, and only for Secrets. A KMS plugin with another key fails the same way.
#[tokio::test]
async fn a_resource_that_the_new_api_server_cannot_decrypt_holds_the_handoff() -> Result<()> {
    const CONFIG: &str = "/etc/kubernetes/pki/encryption.yaml";
    let encrypting_with = |key: u8| {
        let provider =
            json!({"aesgcm": {"keys": [{"name": "key", "secret": BASE64_STANDARD.encode([key; 32])}]}});
        let rules = json!([{"resources": ["podtemplates"], "providers": [provider]}]);
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": rules});
        Settings {
            api_server_flags: flags([("encryption-provider-config", CONFIG)]),
            files: vec![(CONFIG.into(), config.to_string())],
            ..Settings::default()
        }
    };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), encrypting_with(1)).await?;
    let template = json!({"metadata": {"name": "a"}, "template": {"spec": {"containers": [{"name": "a", "image": "a"}]}}});
    legacy.api()?.create(&Resource::new("v1", "podtemplates").within("default"), &template).await?;
    let (first, found) =
        (legacy.first_machine_with("capi-1", encrypting_with(2)).await?, AsFound::note(&legacy).await?);
    // As with a KMS plugin, whose key cannot be tried beforehand.
    first.prekubeadm(&["--skip-check=encryption"]).await?.ok()?;
    first.kubeadm_init().await?.ok()?;
    legacy.balancer.wait_until_it_uses(&first).await?;

    let said = refused(first.postkubeadm(&["--endpoint-timeout", "1s"]).await?, &["new-api-server"])?;
    assert_says(&said, &["cannot read podtemplates (a legacy API server can)", "the handoff holds"]);
    first.handoff(&["abort"]).await?.ok()?;
    found.verify(&legacy).await
}
