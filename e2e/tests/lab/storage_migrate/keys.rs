//! A run succeeds only if the objects are proven to be under the key that is meant.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use lab::cluster::{Layout, Legacy, Settings};
use lab::network::Lab;
use lab::repair::objects;
use lab::wait;
use nix::sys::signal::Signal;
use serde_json::json;

use super::Cluster;

const CONFIG: &str = "/etc/kubernetes/pki/encryption.yaml";

/// Each key is a name and a letter that fills its secret.
fn config(resources: &[&str], keys: &[(&str, &str)]) -> String {
    let key = |(name, letter): &(&str, &str)| json!({"name": name, "secret": BASE64_STANDARD.encode(letter.repeat(32))});
    let providers = json!([{"aescbc": {"keys": Vec::from_iter(keys.iter().map(key))}}, {"identity": {}}]);
    json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
           "resources": [{"resources": resources, "providers": providers}]})
    .to_string()
}

#[tokio::test]
async fn a_control_plane_expects_the_key_that_its_config_names_first() -> Result<()> {
    let mut settings = Settings::default();
    settings.files.push((CONFIG.into(), config(&["secrets"], &[("old", "a")])));
    settings.api_server_flags.extend([("encryption-provider-config".into(), CONFIG.into())]);
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    let (node, api) = (&legacy.control_planes[0], legacy.api()?);
    objects::create_secrets(&api, 20).await?;
    let migrate = async |flags: &str| {
        node.run(&Vec::from_iter(["etcd-handoff", "storage", "migrate"].into_iter().chain(flags.split(' '))))
            .await
    };
    migrate("secrets").await?.ok()?;

    // The API server loads none of these.
    node.write(CONFIG, config(&["secrets"], &[("old", "b")]))?;
    migrate("secrets").await?.exited(1)?;
    node.write(CONFIG, config(&["secrets", "configmaps"], &[("old", "a")]))?;
    migrate("configmaps").await?.exited(1)?;
    node.write(CONFIG, "a: [")?;
    assert_eq!(migrate("secrets -o json").await?.exited(3)?.refusals(), ["key-unproven"]);
    node.write(CONFIG, config(&["secrets"], &[("new", "b"), ("old", "a")]))?;
    for flags in ["secrets", "secrets --kubeconfig /etc/kubernetes/admin.conf", "--all"] {
        let ran = migrate(flags).await?.exited(1)?;
        assert!(
            ran.stderr.contains(&format!("not under the aescbc key new, which {CONFIG} names first")),
            "{ran}"
        );
    }

    node.signal(&["kube-apiserver"], Signal::SIGKILL).await?;
    let ran = wait::until("the restarted API server", async || migrate("secrets -o json").await?.ok())
        .await?
        .json();
    let account = &ran["resources"][0];
    assert_eq!(account["after"]["byKey"], json!({"aescbc:v1:new": account["objects"]}));
    assert_eq!(ran["warnings"], json!([]));
    Ok(())
}

#[tokio::test]
async fn elsewhere_what_may_be_encrypted_needs_etcd_and_the_keys_name() -> Result<()> {
    let mut cluster = Cluster::start(&[]).await?;
    objects::create_secrets(&cluster.server.client, 3).await?;
    let (apples, pears) = (cluster.old_widgets("apples", 3).await?, cluster.old_widgets("pears", 3).await?);
    assert_eq!(cluster.migrate("secrets").await?.exited(3)?.refusals(), ["key-unproven"]);

    let path = cluster.etcd.directory().join("encryption.yaml");
    std::fs::write(&path, config(&["secrets", "apples.example.com"], &[("one", "a")]))?;
    cluster.server.flags.push(format!("--encryption-provider-config={}", path.display()));
    cluster.server.restart().await?;
    assert_eq!(cluster.migrate("secrets apples pears").await?.exited(3)?.refusals(), ["key-unproven"; 2]);
    assert_eq!(apples.stored_versions().await?, json!(["v1alpha1", "v1"]));
    assert_eq!(pears.stored_versions().await?, json!(["v1"]));

    assert_eq!(cluster.account("apples --skip-check key-unproven").await?["rewritten"], 3);
    for flags in ["apples", "apples PROOF", "apples PROOF --dry-run", "secrets PROOF", "--all PROOF"] {
        assert!(
            cluster.migrate(flags).await?.exited(3)?.refusals().contains(&"key-unproven".into()),
            "{flags}"
        );
    }
    cluster.migrate("--all PROOF --expect-key one").await?.ok()?;
    assert_eq!(cluster.stored("secrets", "k8s:enc:aescbc:v1:one:").await?, (3, 3));
    cluster.migrate("--all PROOF --expect-key two").await?.exited(1).map(drop)
}
