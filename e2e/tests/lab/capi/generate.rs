//! `generate secrets` and `generate template` on a control plane that real kubeadm built.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use etcd_handoff::kube::{items, name_of};
use lab::capi::Management;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::process::Ran;
use serde_json::{Value, json};

use super::templates::{assert_valid, filled_in};

const ENCRYPTION_KEY: &str = "c2l4dGVlbi1ieXRlLWtleQ==";
pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/settings/encryption.yaml";

/// A cluster with encrypted Secrets, an audit log and other settings that a move must keep.
pub fn customised() -> Settings {
    let encryption = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": [{"name": "k1", "secret": ENCRYPTION_KEY}]}}]}],
    });
    let policy = "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules:\n- level: None\n";
    let volume = json!({"name": "settings", "hostPath": "/etc/kubernetes/settings", "mountPath": "/etc/kubernetes/settings", "readOnly": true});
    Settings {
        etcd_flags: flags([("quota-backend-bytes", "4294967296")]),
        api_server_flags: flags([
            ("encryption-provider-config", ENCRYPTION_CONFIG),
            ("audit-policy-file", "/etc/kubernetes/settings/audit.yaml"),
            ("audit-log-path", "-"),
            ("service-account-issuer", "https://issuer.example"),
        ]),
        cluster_patch: json!({"apiServer": {"certSANs": ["api.example"], "extraVolumes": [volume]}}),
        files: vec![
            (ENCRYPTION_CONFIG.into(), encryption.to_string()),
            ("/etc/kubernetes/settings/audit.yaml".into(), policy.into()),
        ],
        ..Settings::default()
    }
}

fn object(printed: &Ran, kind: &str, name: &str) -> Value {
    let all = printed.json();
    let found = items(&all["items"]).iter().find(|it| it["kind"] == kind && name_of(it) == name);
    found.unwrap_or_else(|| panic!("no {kind} {name} in {printed}")).clone()
}

fn decoded(secret: &Value, key: &str) -> Result<String> {
    Ok(String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap_or_default())?)?)
}

fn has_argument(arguments: &Value, name: &str, value: &str) -> bool {
    items(arguments).contains(&json!({"name": name, "value": value}))
}

#[tokio::test]
async fn a_stacked_clusters_settings_are_kept_and_its_keys_stay_out_of_the_template() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), customised()).await?;
    let node = &legacy.control_planes[0];
    node.sh("sed -i 's/^    - kube-scheduler$/&\\n    - --profiling=false/' /etc/kubernetes/manifests/kube-scheduler.yaml").await?;
    node.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--cloud-provider=external --node-ip=10.77.0.3\n")?;
    // Retired, so that the lab does not try to run it.
    let kube_vip = "kind: Pod\nmetadata: {name: kube-vip}\nspec: {volumes: [{hostPath: {path: /etc/kubernetes/super-admin.conf}}]}\n";
    node.write("/etc/kubernetes/manifests-retired/kube-vip.yaml", kube_vip)?;

    let template = node.handoff(&["generate", "template", "prod"]).await?.ok()?;
    let cluster = object(&template, "Cluster", "prod");
    assert_eq!(
        cluster["spec"]["controlPlaneEndpoint"]["host"],
        legacy.balancer.machine.address().to_string()
    );
    assert_eq!(cluster["spec"]["clusterNetwork"]["services"]["cidrBlocks"], json!(["10.96.0.0/12"]));
    let control_plane = object(&template, "KubeadmControlPlane", "prod-control-plane");
    assert_eq!(control_plane["spec"]["version"], format!("v{}", legacy.settings.kubernetes));
    let spec = &control_plane["spec"]["kubeadmConfigSpec"];
    let configuration = &spec["clusterConfiguration"];
    assert_eq!(
        items(&configuration["apiServer"]["extraArgs"]).len(),
        legacy.settings.api_server_flags.len(),
        "{template}"
    );
    assert_eq!(
        configuration["apiServer"]["certSANs"],
        json!([legacy.balancer.machine.address(), "api.example"])
    );
    assert_eq!(configuration["scheduler"], json!({"extraArgs": [{"name": "profiling", "value": "false"}]}));
    assert!(has_argument(&configuration["controllerManager"]["extraArgs"], "cluster-name", "lab"));
    assert_eq!(
        configuration["etcd"]["local"]["extraArgs"],
        json!([{"name": "quota-backend-bytes", "value": "4294967296"}])
    );
    assert!(has_argument(
        &spec["joinConfiguration"]["nodeRegistration"]["kubeletExtraArgs"],
        "cloud-provider",
        "external"
    ));
    assert!(template.stderr.contains("kubelet --node-ip is not carried over"), "{template}");
    assert!(spec["files"][0]["content"].as_str().is_some_and(|manifest| manifest.contains("/admin.conf")));
    assert!(!template.stdout.contains(ENCRYPTION_KEY) && !template.stdout.contains("PRIVATE KEY"));

    let secrets = node.handoff(&["generate", "secrets", "prod"]).await?.ok()?;
    for (name, public, key) in
        [("ca", "ca.crt", "ca.key"), ("etcd", "etcd/ca.crt", "etcd/ca.key"), ("sa", "sa.pub", "sa.key")]
    {
        let secret = object(&secrets, "Secret", &format!("prod-{name}"));
        assert!(
            decoded(&secret, "tls.crt")? == legacy.secret(public)?
                && decoded(&secret, "tls.key")? == legacy.secret(key)?
        );
    }
    let entry =
        items(&spec["files"]).iter().find(|file| file["path"] == ENCRYPTION_CONFIG).expect("it is carried");
    let carried = decoded(
        &object(&secrets, "Secret", "prod-files"),
        entry["contentFrom"]["secret"]["key"].as_str().unwrap(),
    )?;
    assert_eq!(BASE64_STANDARD.decode(carried)?, node.read(ENCRYPTION_CONFIG)?.as_bytes());

    let management = Management::with_schemas().await?;
    node.write("/run/provider.yaml", filled_in("source/capd.yaml")?)?;
    let sha256 = "0".repeat(64);
    for arguments in [
        &["secrets", "prod", "--namespace", "default"][..],
        &["template", "prod"],
        &["template", "prod", "--api-version", "v1beta1", "--infrastructure", "VSphere", "--hold"],
        &["template", "prod", "--from", "/run/provider.yaml", "--endpoint", "provider"],
        &["template", "prod", "--binary-url", "https://files.example/e?a=1&b", "--binary-sha256", &sha256],
    ] {
        let printed = node.run(&[&["etcd-handoff", "generate"], arguments].concat()).await?.ok()?;
        assert_valid(&management, &printed.stdout).await?;
    }

    node.sh("etcd-handoff generate template prod --from - </run/provider.yaml >/run/once.yaml").await?;
    let twice = node.sh("etcd-handoff generate template prod --from /run/once.yaml").await?;
    assert_eq!(twice, node.read("/run/once.yaml")?, "merging is not repeatable");
    let misnamed =
        node.handoff(&["generate", "template", "other", "--from", "/run/provider.yaml"]).await?.exited(1)?;
    assert!(misnamed.stderr.contains("no Cluster named \"other\""), "{misnamed}");
    Ok(())
}

#[tokio::test]
async fn external_etcd_needs_its_ca_key_and_gives_its_version_and_quota() -> Result<()> {
    let legacy = Legacy::start(&Lab::bare()?, Layout::External(1), customised()).await?;
    let node = &legacy.control_planes[0];
    node.sh("mv /etc/kubernetes/pki/etcd/ca.key /run/etcd-ca.key").await?;

    let without = node.handoff(&["generate", "secrets", "prod"]).await?.exited(3)?;
    assert_eq!(without.refusals(), ["key-missing"]);
    let with_key = async |path| node.handoff(&["generate", "secrets", "prod", "--etcd-ca-key", path]).await;
    assert_eq!(with_key("/etc/kubernetes/pki/ca.key").await?.exited(3)?.refusals(), ["key-mismatch"]);
    with_key("/run/etcd-ca.key").await?.ok()?;

    let template = node.handoff(&["generate", "template", "prod"]).await?.ok()?;
    let spec = &object(&template, "KubeadmControlPlane", "prod-control-plane")["spec"]["kubeadmConfigSpec"];
    let quota = json!([{"name": "quota-backend-bytes", "value": "4294967296"}]);
    let etcd = json!({"local": {"imageTag": format!("{}-0", legacy.settings.etcd), "extraArgs": quota}});
    assert_eq!(spec["clusterConfiguration"]["etcd"], etcd);
    let hook = format!("etcd-handoff prekubeadm 'https://{}:2379' || exit 1", legacy.etcd[0].address());
    assert_eq!(spec["preKubeadmCommands"], json!([hook]));

    let elsewhere = legacy.etcd[0].handoff(&["generate", "secrets", "prod"]).await?.exited(3)?;
    assert_eq!(elsewhere.refusals(), ["not-a-control-plane"]);
    Ok(())
}
