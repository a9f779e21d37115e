//! Control planes that were edited by hand: all of it is carried over, and a template that lacks it is refused.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::yaml;
use lab::cluster::config::merge;
use lab::cluster::{CONFIG, FirstMachine, Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use lab::scenario::{Bootstrap, arm_retirement};
use lab::wait;
use serde_json::json;

use super::*;
use crate::capi::operator::patched;
use crate::handoff::{assert_says, refused};

const SETTINGS: &str = "/etc/kubernetes/settings";
const PATCHES: &str = "/etc/lab/patches";
const SIGNER: &str = "/etc/kubernetes/pki/signer.crt";
const POLICY: &str =
    "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: Metadata\n  verbs: [delete]\n";

/// A bundle as `ca.crt`, a file behind a relative path, repeated flags, and fields that no config can set.
fn edited() -> Result<Settings> {
    let (own, other) = (Pair::authority("kubernetes")?, Pair::authority("earlier")?);
    let admission = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "path": "admission/security.yaml"}],
    });
    let security =
        json!({"apiVersion": "pod-security.admission.config.k8s.io/v1", "kind": "PodSecurityConfiguration"});
    let issuers = ["--service-account-issuer=https://an-earlier.example"];
    let claims = ["--oidc-required-claim=b=2", "--oidc-required-claim=a=1"];
    let api_server = json!({"spec": {
        "hostAliases": [{"ip": "10.77.0.99", "hostnames": ["id.example"]}],
        "containers": [{
            "name": "kube-apiserver",
            "args": ([&issuers[..], &claims].concat()),
            "resources": {"limits": {"memory": "3Gi"}},
            "livenessProbe": {"timeoutSeconds": 45},
        }],
    }});
    let scheduler = json!({"spec": {
        "containers": [
            {"name": "kube-scheduler", "env": [{"name": "DB_PASSWD", "value": "hunter2"}]},
            {"name": "shipper", "image": "shipper:1", "imagePullPolicy": "Never", "volumeMounts": [{"name": "spool", "mountPath": "/spool"}]},
        ],
        "volumes": [{"name": "spool", "emptyDir": {}}],
    }});
    let ports = json!([{"name": "probe-port", "containerPort": 2382}, {"$patch": "replace"}]);
    let etcd = json!({"spec": {"containers": [{"name": "etcd", "ports": ports, "resources": {"requests": {"cpu": "1"}}}]}});
    let files = [
        ("/etc/kubernetes/pki/ca.crt".into(), own.certificate.clone() + &other.certificate),
        ("/etc/kubernetes/pki/ca.key".into(), own.key),
        (SIGNER.into(), own.certificate),
        ("/etc/kubernetes/pki/admission.yaml".into(), admission.to_string()),
        ("/etc/kubernetes/pki/admission/security.yaml".into(), security.to_string()),
        (format!("{SETTINGS}/audit.yaml"), POLICY.into()),
        (format!("{PATCHES}/kube-apiserver.json"), api_server.to_string()),
        (format!("{PATCHES}/kube-scheduler.json"), scheduler.to_string()),
        (format!("{PATCHES}/etcd.json"), etcd.to_string()),
    ];
    let argument = |name: &str, value: &str| json!({"extraArgs": [{"name": name, "value": value}]});
    Ok(Settings {
        api_server_flags: flags([
            ("admission-control-config-file", "/etc/kubernetes/pki/admission.yaml"),
            ("audit-policy-file", &format!("{SETTINGS}/audit.yaml")),
            ("audit-log-path", "-"),
            ("oidc-issuer-url", "https://id.example"),
            ("oidc-client-id", "lab"),
        ]),
        etcd_flags: flags([("election-timeout", "2000"), ("heartbeat-interval", "200")]),
        cluster_patch: json!({
            "apiServer": {"extraVolumes": [{"name": "settings", "hostPath": SETTINGS, "mountPath": SETTINGS, "readOnly": true}]},
            "controllerManager": argument("cluster-signing-cert-file", SIGNER),
            "scheduler": argument("bind-address", "0.0.0.0"),
        }),
        init_patch: json!({"patches": {"directory": PATCHES}}),
        files: files.into(),
        ..Settings::default()
    })
}

/// A machine with nothing but what Cluster API would give it from the template and from `generate secrets`.
async fn machine_from(legacy: &Legacy, name: &str, template: &str) -> Result<FirstMachine> {
    let secrets = legacy.control_planes[0].handoff(&["generate", "secrets", "prod"]).await?.ok()?.json();
    let carrier = items(&secrets["items"]).iter().find(|it| it["metadata"]["name"] == "prod-files");
    let carrier = carrier.cloned().unwrap_or_default();
    let decoded = |text: &str| anyhow::Ok(String::from_utf8(BASE64_STANDARD.decode(text)?)?);
    let (spec, mut files) = (config_spec(template), Vec::new());
    for file in items(&spec["files"]) {
        let payload = match file["contentFrom"]["secret"]["key"].as_str() {
            Some(key) => decoded(carrier["data"][key].as_str().context("the Secret lacks a file")?)?,
            None => file["content"].as_str().context("a file has no content")?.into(),
        };
        let content = if file["encoding"] == "base64" { decoded(&payload)? } else { payload };
        files.push((file["path"].as_str().context("a file has no path")?.into(), content));
    }
    let (cluster_patch, init_patch) =
        (spec["clusterConfiguration"].clone(), spec["initConfiguration"].clone());
    legacy
        .first_machine_with(
            name,
            Settings {
                kubernetes: legacy.settings.kubernetes,
                cluster_patch,
                init_patch,
                files,
                ..Settings::default()
            },
        )
        .await
}

/// The warnings, other than those of a single voter and of an unarmed node.
fn noise(ran: &Ran) -> Vec<String> {
    let warnings = items(&ran.json()["warnings"]).to_vec().into_iter().map(|it| it.to_string());
    warnings
        .filter(|it| ["one voter", "one member", "--on-handoff"].iter().all(|known| !it.contains(known)))
        .collect()
}

#[tokio::test]
async fn every_edit_is_carried_and_a_template_without_it_is_refused() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), edited()?).await?;
    let node = &legacy.control_planes[0];
    let generated = generate(node, "", &[]).await?.ok()?;
    assert!(generated.stderr.is_empty() && !generated.stdout.contains("hunter2"), "{generated}");
    let template = generated.stdout;
    assert_says(&template, &["3Gi", "id.example", "an-earlier.example", "admission/security.yaml", SIGNER]);
    let plan = check(node, &template).await?.ok()?;
    assert!(noise(&plan).is_empty() && items(&plan.json()["changes"]).len() == 1, "{plan}");

    a_template_that_lacks_an_edit(node, &template).await?;
    a_config_with_none_of_them(&legacy).await?;
    a_pod_that_the_api_server_calls(node).await?;

    let first = machine_from(&legacy, "capi-1", &template).await?;
    let at_boot = first.prekubeadm(&["--dry-run"]).await?.ok()?;
    assert!(noise(&at_boot).is_empty(), "{at_boot}");
    Ok(())
}

/// The vital signs need the new controller manager to lead and to work, which it could not with the bundle.
#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn an_edited_cluster_runs_on_the_machine_of_its_template() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), edited()?).await?;
    let node = &legacy.control_planes[0];
    let first = machine_from(&legacy, "capi-1", &generate(node, "", &[]).await?.ok()?.stdout).await?;
    let before = node.read("/etc/kubernetes/manifests/kube-scheduler.yaml")?;
    arm_retirement(&legacy).await?;
    assert_eq!(Bootstrap::run(&first, &[], &[]).await?.post.json()["phase"], "complete");
    assert_eq!(first.read("/etc/kubernetes/manifests/kube-scheduler.yaml")?, before);
    let api_server = first.read("/etc/kubernetes/manifests/kube-apiserver.yaml")?;
    assert_says(&api_server, &["claim=a=1", "claim=b=2", "an-earlier.example", "timeoutSeconds: 45"]);
    Ok(())
}

/// Its kubeadm reads v1beta3, which has no `extraEnvs`, and the manifest was saved on Windows.
#[tokio::test]
#[ignore = "slow: e2e/run capi"]
async fn the_oldest_kubeadm_renders_and_patches_too() -> Result<()> {
    let variable = json!({"spec": {"containers": [{"name": "kube-scheduler", "env": [{"name": "GOGC", "value": "70"}]}]}});
    let settings = Settings {
        kubernetes: "1.29.4",
        init_patch: json!({"patches": {"directory": PATCHES}}),
        files: vec![(format!("{PATCHES}/kube-scheduler.json"), variable.to_string())],
        ..Settings::default()
    };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let (node, manifest) = (&legacy.control_planes[0], "/etc/kubernetes/manifests/kube-scheduler.yaml");
    let template = generate(node, "", &["--api-version=v1beta1"]).await?.ok()?;
    assert!(template.stderr.is_empty() && !template.stdout.contains("extraEnvs"), "{template}");
    assert_says(&template.stdout, &["kube-scheduler-legacy.yaml", "GOGC"]);
    let first = machine_from(&legacy, "capi-1", &template.stdout).await?;
    for ran in [check(node, &template.stdout).await?.ok()?, first.prekubeadm(&["--dry-run"]).await?.ok()?] {
        assert!(noise(&ran).is_empty(), "{ran}");
    }
    let newer = check(node, &template.stdout.replace("version: v1.29.4", "version: v1.30.3")).await?.ok()?;
    assert_says(&newer.stderr, &["as this node's kubeadm 1.29.4 writes them"]);

    node.freeze_kubelet()?;
    node.write(manifest, format!("\u{feff}{}", node.read(manifest)?.replace('\n', "\r\n")))?;
    assert_eq!(generate(node, "", &["--api-version=v1beta1"]).await?.ok()?.stdout, template.stdout);
    Ok(())
}

async fn a_template_that_lacks_an_edit(node: &Machine, template: &str) -> Result<()> {
    let with =
        |spec: Value| patched(template, "KubeadmControlPlane", &json!({"spec": {"kubeadmConfigSpec": spec}}));
    let without_file = |ending: &str| {
        let mut files = items(&config_spec(template)["files"]).to_vec();
        files.retain(|file| !file["path"].as_str().is_some_and(|path| path.ends_with(ending)));
        with(json!({"files": files}))
    };
    let with_flag = |name: &str, value: &str| {
        let scheduler = json!({"extraArgs": [{"name": name, "value": value}]});
        with(json!({"clusterConfiguration": {"scheduler": scheduler}}))
    };
    for (template, names, says) in [
        (
            template.replace("name: cluster-signing-cert-file", "name: tls-cert-file"),
            &["cluster-ca"][..],
            "holds 2 certificates",
        ),
        (
            without_file("security.yaml")?,
            &["missing-file"],
            "admission/security.yaml, which the template does not",
        ),
        (
            without_file("kube-apiserver-legacy.yaml")?,
            &["harmful-change", "service-account-issuer"],
            "b=2 and a=1 to a=1",
        ),
        (template.replace("level: Metadata", "level: None"), &["harmful-change"], "audit.yaml changes"),
        (with_flag("bind-address", &node.address().to_string())?, &["harmful-change"], "would not start"),
    ] {
        assert_says(&refused(check(node, &template).await?, names)?, &[says]);
    }
    let lesser = check(node, &without_file("kube-scheduler-legacy.yaml")?).await?.ok()?;
    assert_says(
        &lesser.stderr,
        &["kube-scheduler's variable DB_PASSWD is not carried", "kube-scheduler's spec.containers"],
    );
    assert!(!lesser.to_string().contains("hunter2"), "{lesser}");

    let patches = json!({"patches": {"directory": "/etc/provider/"}});
    let provider = with(json!({"initConfiguration": patches, "joinConfiguration": patches, "files": null}))?;
    assert_says(
        &generate(node, &provider, &[]).await?.ok()?.stdout,
        &["path: /etc/provider/etcd-legacy.yaml"],
    );
    Ok(())
}

async fn a_config_with_none_of_them(legacy: &Legacy) -> Result<()> {
    let (node, plain) =
        (&legacy.control_planes[0], legacy.first_machine_with("plain", Settings::default()).await?);
    node.write("/run/plain.yaml", plain.read(CONFIG)?)?;
    for ran in [node.handoff(&["check", "--config=/run/plain.yaml"]).await?, plain.prekubeadm(&[]).await?] {
        let said = refused(ran, &["cluster-ca", "harmful-change", "service-account-issuer"])?;
        let named =
            ["--election-timeout is not carried", "resources.limits is not carried", "spec.hostAliases"];
        assert_says(
            &said,
            &[&named[..], &["--audit-policy-file", "weakens the audit log", "--oidc-issuer-url"]].concat(),
        );
        assert!(!said.contains("hunter2"), "{said}");
    }
    assert_eq!(legacy.member_names(node).await?, ["legacy-1"]);
    Ok(())
}

async fn a_pod_that_the_api_server_calls(node: &Machine) -> Result<()> {
    const API_SERVER: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
    const PROXY: &str = "/etc/kubernetes/manifests/konnectivity-server.yaml";
    let socket = json!({"proxyProtocol": "GRPC", "transport": {"uds": {"udsName": format!("{SETTINGS}/proxy.socket")}}});
    let egress = json!({
        "apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": socket}],
    });
    let container = json!({
        "name": "server", "image": "proxy", "command": ["sh", "-c", "sleep 600", "--kubeconfig=/proxy.conf"],
        "volumeMounts": [{"name": "socket", "mountPath": SETTINGS}, {"name": "kubeconfig", "mountPath": "/proxy.conf"}],
    });
    let volumes = [("socket", SETTINGS), ("kubeconfig", "/etc/kubernetes/proxy.conf")]
        .map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
    let metadata = json!({"name": "konnectivity-server", "namespace": "kube-system"});
    let proxy = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container], "volumes": volumes}});
    node.write(&format!("{SETTINGS}/egress.yaml"), egress.to_string())?;
    node.write("/etc/kubernetes/proxy.conf", "kind: Config\n")?;
    node.write(PROXY, proxy.to_string())?;
    let original = node.read(API_SERVER)?;
    let restart_with = async |manifest: &str, is_proxied: bool| {
        node.write(API_SERVER, manifest)?;
        wait::until_true("the API server's new flags", async || {
            let has_flag = kubectl(node, "get pod kube-apiserver-legacy-1 -o yaml").await?.contains("egress");
            Ok(has_flag == is_proxied && node.handoff(&["check"]).await?.ok().is_ok())
        })
        .await
    };
    let mut manifest = yaml::parse_mapping(original.as_bytes())?;
    let container = &mut manifest.value["spec"]["containers"][0];
    let flag = json!(format!("--egress-selector-config-file={SETTINGS}/egress.yaml"));
    merge(container, &json!({"args": ([items(&container["args"]), &[flag]].concat())}));
    restart_with(&manifest.text(), true).await?;

    let template = generate(node, "", &[]).await?.ok()?;
    assert!(template.stderr.is_empty(), "{template}");
    assert_says(&template.stdout, &[PROXY, "/etc/kubernetes/proxy.conf"]);
    let elsewhere = template.stdout.replace(&format!("path: {PROXY}"), "path: /etc/unused.yaml");
    assert_says(
        &refused(check(node, &elsewhere).await?, &["harmful-change"])?,
        &[PROXY, "calls it at the socket"],
    );

    node.sh(&format!("rm {PROXY} {SETTINGS}/egress.yaml")).await?;
    restart_with(&original, false).await
}
