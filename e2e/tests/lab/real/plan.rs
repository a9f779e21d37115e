//! `check --template`: what it prints, and what it refuses of a template that the operator wrote.

use anyhow::Result;
use lab::cluster::{Layout, Legacy};
use serde_json::json;

use super::*;
use crate::capi::operator::patched;
use crate::handoff::{assert_says, refused};

#[tokio::test]
async fn the_plan_is_quiet_for_our_template_and_names_each_fault_of_another() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let node = &legacy.control_planes[0];
    let generated = generate(node, "", &[]).await?.ok()?;
    assert_eq!(generated.stderr, "");
    let ours = generated.stdout;

    let ran = check(node, &ours).await?.ok()?;
    let plan = ran.json();
    assert_eq!(items(&plan["warnings"]).len(), 1, "only that of the single voter: {ran}");
    assert_eq!(plan["changes"].as_array().map(Vec::len), Some(1), "only etcd's members: {ran}");
    assert_eq!(
        (&plan["endpoint"]["planned"], &plan["nodes"]["newMembers"]),
        (&json!(legacy.endpoint), &json!(3))
    );
    assert_says(
        &plan["tasks"].to_string(),
        &[&format!("https://{}:2380", node.address()), "backend", "finish"],
    );
    for (name, result) in [
        ("pod-cidr", "passed"),
        ("client-ca", "passed"),
        ("kubeadm-preflight", "passed"),
        ("disk-space", "on-new-machine"),
    ] {
        assert_eq!(result_of(&ran, name), result, "{name}");
    }
    assert_eq!(result_of(&node.handoff(&["check"]).await?.ok()?, "pod-cidr"), "needs-template");
    let text = node.sh(&format!("etcd-handoff check --template - <{TEMPLATE}")).await?;
    assert!(text.starts_with("warning (quorum): the legacy etcd has one voter"), "{text}");
    assert_says(&text, &[" passed, ", "Date:", "What will change:", "What you must do", "can be adopted"]);
    assert!(!text.contains("every member answers"), "{text}");
    let saved_on_windows = format!("\u{feff}{}", ours.replace('\n', "\r\n"));
    assert_eq!(check(node, &saved_on_windows).await?.ok()?.json()["checks"], plan["checks"]);

    let with =
        |spec: Value| patched(&ours, "KubeadmControlPlane", &json!({"spec": {"kubeadmConfigSpec": spec}}));
    let flag = |component: &str, name: &str, value: &str| {
        with(json!({"clusterConfiguration": {component: {"extraArgs": [{"name": name, "value": value}]}}}))
    };
    let pods = |cidr: Value| patched(&ours, "Cluster", &json!({"spec": {"clusterNetwork": {"pods": cidr}}}));
    let hook = |command: &str| with(json!({"preKubeadmCommands": [command]}));
    let etcd = node.address();
    for (template, names, says) in [
        (with(json!({"preKubeadmCommands": null}))?, &["hooks"][..], "would found an empty cluster"),
        (hook(&format!("etcd-handoff prekubeadm --membres 3 {etcd} || exit 1"))?, &["hooks"], "--membres"),
        (hook("etcd-handoff prekubeadm 127.0.0.1 || exit 1")?, &["hooks"], "from another machine"),
        (
            hook(&format!("etcd-handoff prekubeadm --members 5 {etcd} || exit 1"))?,
            &["too-few-replicas"],
            "3 replicas",
        ),
        (pods(json!({"cidrBlocks": ["192.168.0.0/16"]}))?, &["pod-cidr"], "is 10.244.0.0/16"),
        (pods(json!({"cidrBlocks": ["10.244.0.0/25"]}))?, &["pod-cidr", "kubeadm-preflight"], "node subnet"),
        (
            flag("apiServer", "service-account-issuer", "https://other")?,
            &["service-account-issuer"],
            "https://other",
        ),
        (flag("apiServer", "anonymous-auth", "False")?, &["anonymous-auth"], "probes"),
        (flag("apiServer", "etcd-servers-overrides", "/pods#https://10.77.0.9")?, &["second-etcd"], "pods"),
        (flag("apiServer", "audit-policy-file", "/etc/kubernetes/a.yaml")?, &["missing-file"], "no volume"),
        (
            flag("apiServer", "oidc-ca-file", "/etc/kubernetes/pki/id.pem")?,
            &["missing-file"],
            "does not provide",
        ),
    ] {
        assert_says(&refused(check(node, &template).await?, names)?, &[says]);
    }
    let waived = flag("apiServer", "anonymous-auth", "false")?
        .replace(" prekubeadm ", " prekubeadm --skip-check anonymous-auth ");
    assert_eq!(result_of(&check(node, &waived).await?.ok()?, "anonymous-auth"), "skipped");

    let verifying = flag("apiServer", "kubelet-certificate-authority", "/etc/kubernetes/pki/ca.crt")?;
    assert_says(&refused(check(node, &verifying).await?, &["kubelet-certificates"])?, &["signs its own"]);

    let odd = [("oidc-username-prefix", "a|b<i>"), ("signing-key", "hunter2")]
        .map(|(name, value)| json!({"name": name, "value": value}));
    let changed = check(node, &with(json!({"clusterConfiguration": {"apiServer": {"extraArgs": odd}}}))?)
        .await?
        .ok()?;
    let change = json!({"area": "control-plane", "setting": "kube-apiserver --oidc-username-prefix", "from": null, "to": "a|b<i>", "note": null});
    assert!(items(&changed.json()["changes"]).contains(&change), "{changed}");
    let markdown =
        node.run(&["etcd-handoff", "check", "--template", TEMPLATE, "-o", "markdown"]).await?.ok()?;
    assert_says(
        &markdown.stdout,
        &["# Plan for moving prod", r"| none | a\|b\<i\> |", "| quota | passed |", "--signing-key"],
    );
    let text = node.run(&["etcd-handoff", "check", "--template", TEMPLATE]).await?.ok()?;
    assert_says(&text.stdout, &[r#"warning (changes): see 2 lines under "What will change""#]);
    assert!(!text.stderr.contains("warning"), "{text}");
    let verbose = node.run(&["etcd-handoff", "check", "--template", TEMPLATE, "--verbose"]).await?.ok()?;
    assert_says(
        &verbose.stdout,
        &["  every member answers", "passes if the endpoint leads to it", "Topology:"],
    );
    assert!(!verbose.stdout.contains("no setting changes"), "{verbose}");
    assert!([changed, markdown, text, verbose].iter().all(|ran| !ran.to_string().contains("hunter2")));

    assert_says(&node.handoff(&["check", "--config", TEMPLATE]).await?.exited(2)?.stderr, &["--template"]);
    assert_says(&check(node, &node.read("/etc/lab/kubeadm.yaml")?).await?.exited(2)?.stderr, &["--config"]);
    assert_says(
        &check(node, &ours.replace("v1.34.3", "${VERSION}")).await?.exited(1)?.stderr,
        &["filled in"],
    );
    assert_says(
        &check(node, &ours.replace("replicas: 3", "replicas: '3'")).await?.exited(1)?.stderr,
        &[TEMPLATE, "in the KubeadmControlPlane prod-control-plane, spec.replicas must be a whole number"],
    );
    assert_says(
        &check(node, &ours.replace("port: 6443", "port: '6443'")).await?.exited(1)?.stderr,
        &["spec.controlPlaneEndpoint.port must be"],
    );
    let floating =
        check(node, &with(json!({"clusterConfiguration": {"etcd": {"local": {"imageTag": "3.5"}}}}))?)
            .await?;
    assert_says(&floating.json()["changes"].to_string(), &["whichever the image tag 3.5 stands for"]);
    assert!(!floating.to_string().contains("3.5.0"), "{floating}");
    node.run(&["etcd-handoff", "status", "-o", "markdown"]).await?.exited(2)?;
    assert_eq!(legacy.member_names(node).await?, ["legacy-1"]);
    Ok(())
}
