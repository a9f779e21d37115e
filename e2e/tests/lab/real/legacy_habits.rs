//! What real clusters have and the lab's own lack, as `check` and `generate` see it on a legacy control plane.

use anyhow::Result;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use lab::wait;
use serde_json::json;

use super::*;
use crate::handoff::{assert_says, refused};

const CLIENT_CAS: &str = "/etc/kubernetes/pki/clients.pem";
const AUTHENTICATION: &str = "/etc/kubernetes/pki/authentication.yaml";

async fn plain_check(node: &Machine) -> Result<Ran> {
    node.handoff(&["check"]).await
}

#[tokio::test]
async fn what_would_break_is_refused_and_what_would_be_lost_is_named() -> Result<()> {
    let (own, staff) = (Pair::authority("kubernetes")?, Pair::authority("staff")?);
    let open = ["/livez", "/readyz", "/healthz", "/api/v1/namespaces/kube-public/configmaps/cluster-info"];
    let authentication = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthenticationConfiguration",
        "anonymous": {"enabled": true, "conditions": open.map(|path| json!({"path": path}))},
    });
    let trust_store = json!({"name": "etc-pki-tls", "hostPath": "/etc/pki/tls", "mountPath": "/etc/pki/tls"});
    let files = [
        ("/etc/kubernetes/pki/ca.crt", own.certificate.clone()),
        ("/etc/kubernetes/pki/ca.key", own.key.clone()),
        (CLIENT_CAS, own.certificate.clone() + &staff.certificate),
        (AUTHENTICATION, authentication.to_string()),
        ("/etc/pki/tls/private/localhost.key", staff.key.clone()),
    ];
    let settings = Settings {
        api_server_flags: flags([("client-ca-file", CLIENT_CAS), ("authentication-config", AUTHENTICATION)]),
        cluster_patch: json!({"apiServer": {"extraVolumes": [trust_store]}}),
        files: files.map(|(path, contents)| (path.into(), contents)).into(),
        ..Settings::default()
    };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(2), settings).await?;
    let node = &legacy.control_planes[0];
    assert_eq!(plain_check(node).await?.ok()?.json()["warnings"], json!([]));

    let template = generate(node, "", &[]).await?.ok()?.stdout;
    let carried: Vec<_> =
        items(&config_spec(&template)["files"]).iter().map(|file| file["path"].clone()).collect();
    assert_eq!(carried, [AUTHENTICATION, CLIENT_CAS]);
    assert_eq!(check(node, &template).await?.ok()?.json()["warnings"], json!([]));
    let without = check(node, &template.replace("name: client-ca-file", "name: oidc-ca-file")).await?;
    assert_says(&refused(without, &["harmful-change"])?, &["CN=staff", CLIENT_CAS]);
    let mut settings = legacy.settings.clone();
    settings.api_server_flags.remove(0);
    let at_boot = legacy.first_machine_with("forgetful", settings).await?.prekubeadm(&[]).await?;
    assert_says(&refused(at_boot, &["harmful-change"])?, &["CN=staff"]);

    what_runs_is_believed(&legacy).await?;
    stored_settings_must_fit(&legacy, &template).await?;
    every_client_must_use_the_endpoint(&legacy).await
}

async fn what_runs_is_believed(legacy: &Legacy) -> Result<()> {
    let (node, other) = (&legacy.control_planes[0], &legacy.control_planes[1]);
    let manifest = "/etc/kubernetes/manifests/kube-scheduler.yaml";
    let add = |flag: &str| format!("sed -i 's/^    - kube-scheduler$/&\\n    - {flag}/' {manifest}");
    other.sh(&add("--v=4")).await?;
    wait::until_true("the other's mirror pod", async || {
        Ok(plain_check(node).await?.stderr.contains("kube-scheduler --v is unset on legacy-1, 4 on legacy-2"))
    })
    .await?;

    node.freeze_kubelet()?;
    node.sh(&format!("sleep 0.3; {}; touch -d yesterday {manifest}", add("--profiling=false"))).await?;
    let believed = generate(node, "", &[]).await?.ok()?;
    assert!(!believed.stdout.contains("profiling"), "{believed}");
    assert_says(&believed.stderr, &["--profiling is unset in the process, and false in the file"]);
    node.thaw_kubelet()?;

    node.write(
        "/etc/kubernetes/kubelet.env",
        "KUBE_LOG_LEVEL=\"--v=2\"\r\nKUBELET_ARGS=\"--config=/run/own.yaml \\\r\n--max-open-files=7\"\r\n",
    )?;
    node.write(
        "/run/own.yaml",
        node.read("/var/lib/kubelet/config.yaml")?.replace("maxPods: 77", "maxPods: 250"),
    )?;
    let of_kubespray = generate(node, "", &[]).await?.ok()?;
    let expected = json!([{"name": "max-open-files", "value": "7"}, {"name": "v", "value": "2"}]);
    assert_eq!(
        config_spec(&of_kubespray.stdout)["joinConfiguration"]["nodeRegistration"]["kubeletExtraArgs"],
        expected
    );
    assert_says(&of_kubespray.stderr, &["the kubelet's maxPods changes from 250 to 77"]);
    node.sh("rm /etc/kubernetes/kubelet.env").await.map(drop)
}

async fn stored_settings_must_fit(legacy: &Legacy, template: &str) -> Result<()> {
    let (node, first) = (&legacy.control_planes[0], legacy.first_machine().await?);
    edit_config_map(node, "kubelet-config", "s,pki/ca.crt,ssl/ca.crt,").await?;
    for ran in [plain_check(node).await?, check(node, template).await?, first.prekubeadm(&[]).await?] {
        assert_says(
            &refused(ran, &["missing-file"])?,
            &["clientCAFile /etc/kubernetes/ssl/ca.crt", "edit configmap"],
        );
    }
    edit_config_map(
        node,
        "kubelet-config",
        r"s,ssl/ca.crt,pki/ca.crt,; s,^    maxPods.*,&\n    tlsCertFile: /srv/a.crt,",
    )
    .await?;
    assert_says(&refused(first.prekubeadm(&[]).await?, &["missing-file"])?, &["tlsCertFile /srv/a.crt"]);
    Ok(())
}

async fn every_client_must_use_the_endpoint(legacy: &Legacy) -> Result<()> {
    let (node, worker) = (&legacy.control_planes[0], legacy.join_worker("worker").await?);
    let role = json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [role]}]}});
    let pinned = json!({"spec": {"template": {"spec": {"affinity": {"nodeAffinity": required}}}}});
    kubectl(node, "set env deployment/coredns KUBERNETES_SERVICE_HOST=127.0.0.1").await?;
    plain_check(node).await?.exited(3)?;
    kubectl(node, &format!("patch deployment coredns -p '{pinned}'")).await?;
    plain_check(node).await?.ok()?;
    edit_config_map(node, "kube-proxy", &format!("s,{},127.0.0.1:6443,", legacy.endpoint)).await?;
    kubectl(
        node,
        "create configmap kubernetes-services-endpoint --from-literal KUBERNETES_SERVICE_HOST=localhost",
    )
    .await?;
    kubectl(
        node,
        &format!(
            "set env daemonset/kube-proxy deployment/coredns KUBERNETES_SERVICE_HOST={}",
            node.address()
        ),
    )
    .await?;
    let container = json!({"name": "proxy", "image": "proxy", "command": ["sleep", "600"]});
    let proxy = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "nginx-proxy"}, "spec": {"containers": [container]}});
    worker.write("/etc/kubernetes/manifests/nginx-proxy.yml", proxy.to_string())?;
    wait::until("the proxy's mirror pod", async || kubectl(node, "get pod nginx-proxy-worker").await).await?;
    let said = refused(plain_check(node).await?, &["shared-endpoint"])?;
    let clients = [
        "kube-proxy reaches",
        "kubernetes-services-endpoint",
        "DaemonSet kube-system/kube-proxy",
        "Deployment kube-system/coredns",
        "nginx-proxy-worker",
    ];
    assert_says(&said, &[&clients[..], &[&legacy.endpoint]].concat());
    Ok(())
}

#[tokio::test]
async fn a_second_etcd_is_dropped_for_events_and_refused_for_anything_else() -> Result<()> {
    let legacy = Legacy::bare(Layout::Stacked(1)).await?;
    let node = &legacy.control_planes[0];
    // The same etcd under another name, which no check can tell from a second one.
    let second = "https://localhost:2379";
    let set = async |resource: &str| {
        let flag = format!("--etcd-servers-overrides={resource}#{second}");
        let edit = format!("/servers-overrides/d; s|^    - kube-apiserver$|&\\n    - {flag}|");
        node.sh(&format!("sed -i '{edit}' /etc/kubernetes/manifests/kube-apiserver.yaml")).await?;
        wait::until_true("the mirror pod", async || {
            Ok(kubectl(node, "get pod kube-apiserver-legacy-1 -o yaml").await?.contains(&flag))
        })
        .await
    };
    set("/events").await?;
    let dropped = generate(node, "", &[]).await?.ok()?;
    assert!(
        !dropped.stdout.contains("overrides") && dropped.stderr.contains("keeps Events in a second etcd"),
        "{dropped}"
    );

    set("coordination.k8s.io/leases").await?;
    assert_says(&refused(plain_check(node).await?, &["second-etcd"])?, &["coordination.k8s.io/leases"]);
    assert_says(&generate(node, "", &[]).await?.exited(3)?.stderr, &["refused (second-etcd)"]);
    assert_says(
        &generate(node, "", &["--skip-check=second-etcd"]).await?.ok()?.stdout,
        &["etcd-servers-overrides"],
    );
    Ok(())
}

#[tokio::test]
async fn an_expired_peer_certificate_is_named_on_both_sides() -> Result<()> {
    // The harder case: with TLS 1.2 a peer port ends the handshake of a client that has no certificate.
    let settings = Settings { etcd_flags: flags([("tls-max-version", "TLS1.2")]), ..Settings::default() };
    let legacy = Legacy::start(&Lab::bare()?, Layout::EtcdOnly(1), settings).await?;
    let (old, first) = (&legacy.etcd[0], legacy.first_machine().await?);
    let sign = "openssl x509 -in peer.crt -x509toreq -key peer.key -copy_extensions copy | \
                openssl x509 -req -copy_extensions copy -CA ca.crt -CAkey ca.key -out new.crt -days";
    let judge = async |days: i8| {
        old.sh(&format!("cd /etc/kubernetes/pki/etcd; {sign} {days}; mv new.crt peer.crt")).await?;
        old.handoff(&["check", "--skip-check=no-cluster"]).await
    };
    assert_says(&judge(2).await?.ok()?.stderr, &["the peer certificate of etcd-1", "expires at"]);
    let expired = judge(-1).await?;
    let at_boot = first.prekubeadm(&["--skip-check=no-cluster"]).await?;
    for (ran, names) in
        [(expired, &["certificate-validity"][..]), (at_boot, &["peer-url", "certificate-validity"])]
    {
        assert_says(&refused(ran, names)?, &["the peer certificate of etcd-1", "expired at"]);
    }
    Ok(())
}
