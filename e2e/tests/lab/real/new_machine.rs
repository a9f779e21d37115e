//! What only the new machine can find out, before it changes etcd.

use anyhow::Result;
use lab::cluster::config::{Author, render};
use lab::cluster::{CONFIG, Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::pki::Pair;
use lab::scenario::{Bootstrap, arm_retirement};
use serde_json::json;

use crate::handoff::{aborted, assert_says, refused};

const ENCRYPTION: &str = "/etc/kubernetes/pki/encryption.yaml";
const KEY: &str = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
const ANOTHER_KEY: &str = "ZmVkY2JhOTg3NjU0MzIxMGZlZGNiYTk4NzY1NDMyMTA=";
const RULES: [(&str, &str); 3] =
    [("secrets", "secretbox"), ("serviceaccounts", "aesgcm"), ("deployments.apps", "aescbc")];

/// `keys` gives each provider's names and keys.
fn encryption(keys: impl Fn(&str) -> Vec<(&'static str, &'static str)>) -> String {
    let rules = RULES.map(|(resource, provider)| {
        let keys: Vec<_> =
            keys(provider).iter().map(|(name, key)| json!({"name": name, "secret": key})).collect();
        json!({"resources": [resource], "providers": [{provider: {"keys": keys}}]})
    });
    json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": rules})
        .to_string()
}

#[tokio::test]
async fn keys_are_proven_kubeadm_is_asked_and_a_shared_certificate_hides_no_server() -> Result<()> {
    let lab = Lab::bare()?;
    let hosts = format!("127.0.0.1 localhost\n{} api.lab\n", lab::network::address(lab.next_host() + 1));
    let authority = Pair::authority("kubernetes")?;
    let shared = authority.issue("api.lab", None, &["api.lab"])?;
    let pki = [
        ("ca.crt", authority.certificate),
        ("ca.key", authority.key),
        ("sni.crt", shared.certificate),
        ("sni.key", shared.key),
    ];
    let mut files = Vec::from(pki.map(|(name, pem)| (format!("/etc/kubernetes/pki/{name}"), pem)));
    files.extend([
        (ENCRYPTION.into(), encryption(|_| vec![("k1", KEY)])),
        ("/etc/hosts".into(), hosts.clone()),
    ]);
    let settings = Settings {
        api_server_flags: flags([
            ("encryption-provider-config", ENCRYPTION),
            ("tls-sni-cert-key", "/etc/kubernetes/pki/sni.crt,/etc/kubernetes/pki/sni.key:api.lab"),
        ]),
        cluster_patch: json!({"apiServer": {"certSANs": ["api.lab"]}}),
        files,
        ..Settings::default()
    };
    let legacy = Legacy::start(&lab, Layout::Stacked(1), settings).await?;
    let (node, first) = (&legacy.control_planes[0], legacy.first_machine().await?);

    for (resource, wrong) in RULES {
        first.write(
            ENCRYPTION,
            encryption(|provider| vec![("k1", if provider == wrong { ANOTHER_KEY } else { KEY })]),
        )?;
        let said = refused(first.prekubeadm(&[]).await?, &["encryption"])?;
        assert_says(
            &said,
            &[&format!("{wrong}:v1:k1, but it does not decrypt /registry/{}", &resource[..7])],
        );
        assert!(said.matches("refused (").count() == 1 && !said.contains(&ANOTHER_KEY[..8]), "{said}");
    }
    first.write(ENCRYPTION, encryption(|_| vec![("k2", ANOTHER_KEY), ("k1", KEY)]))?;
    assert_says(&refused(first.prekubeadm(&[]).await?, &["encryption"])?, &["with the secretbox key k2"]);
    let fewer = encryption(|_| vec![("k1", KEY)]).replace("deployments.apps", "daemonsets.apps");
    first.write(ENCRYPTION, fewer.replace("serviceaccounts", "ingresses.networking.k8s.io"))?;
    assert_says(
        &first.prekubeadm(&["--dry-run"]).await?.stderr,
        &["etcd holds no ingresses.networking.k8s.io yet"],
    );
    first.write(ENCRYPTION, encryption(|_| vec![("k1", KEY), ("k0", ANOTHER_KEY)]))?;

    // A bare machine has no container runtime, which kubeadm's preflight rejects.
    first.write(CONFIG, first.config.replace("- preflight", "- show-join-command"))?;
    let said = refused(first.prekubeadm(&["--dry-run"]).await?, &["kubeadm-preflight"])?;
    assert_says(&said, &["kubeadm init would stop", "ignorePreflightErrors"]);
    assert_eq!(legacy.member_names(node).await?, ["legacy-1"]);

    let by_name = Author { settings: &first.settings, machine: &first, endpoint: "api.lab:6443" };
    first.write(CONFIG, render(&[by_name.cluster(), by_name.init()]))?;
    arm_retirement(&legacy).await?;
    Bootstrap::run(&first, &[], &["--hold"]).await?;
    first.write("/etc/hosts", "127.0.0.1 localhost api.lab\n")?;
    let unproven = first.handoff(&["finish", "--endpoint-timeout=2s"]).await?;
    assert_says(&refused(unproven, &["endpoint"])?, &["api.lab:6443 is loopback on this machine"]);
    first.write("/etc/hosts", hosts)?;
    assert_eq!(first.handoff(&["finish"]).await?.ok()?.json()["phase"], "complete");
    Ok(())
}

#[tokio::test]
async fn an_abort_gives_kubeadms_own_error() -> Result<()> {
    let legacy = Legacy::bare(Layout::EtcdOnly(1)).await?;
    let first = legacy.first_machine().await?;
    let boot = format!(
        "exec >/var/log/cloud-init-output.log 2>&1
        etcd-handoff prekubeadm --skip-check no-cluster {}
        echo damaged >/etc/kubernetes/pki/front-proxy-ca.key
        kubeadm init --config {CONFIG}
        etcd-handoff postkubeadm",
        first.endpoints[0]
    );
    first.run(&["sh", "-c", &boot]).await?.exited(1)?;
    assert_says(&aborted(&first).await?, &["kubeadm said: ", "front-proxy-ca"]);
    Ok(())
}
