//! Legacy clusters as they really are.

use anyhow::Result;
use clients::pki::Certificate;
use lab::cluster::{Layout, Legacy, Settings, flags};
use lab::network::Lab;
use lab::scenario::{Bootstrap, Evidence, arm_retirement};
use lab::tools;
use serde_json::json;

use super::*;

const PKI: &str = "/etc/kubernetes/pki";

async fn hand_over(legacy: &Legacy, first: &FirstMachine) -> Result<()> {
    let (evidence, writer) = (Evidence::plant(legacy).await?, legacy.api_writer()?);
    arm_retirement(legacy).await?;
    Bootstrap::run(first, &[], &[]).await?;
    assert_eq!(legacy.member_names(first).await?, ["capi-1"]);
    assert_eq!(writer.stop()?.lost_at(&legacy.api()?).await?, [""; 0]);
    evidence.verify(legacy).await
}

#[tokio::test]
async fn five_members_each_with_a_host_name_and_an_ipv6_peer_url() -> Result<()> {
    let hosts: String = (1..=5).map(|number| format!("10.77.0.{} etcd-{number}\n", number + 2)).collect();
    let settings = Settings {
        etcd_flags: flags([
            ("initial-advertise-peer-urls", "https://{name}:2380,https://[{ipv6}]:2380"),
            ("listen-peer-urls", "https://{address}:2380,https://[{ipv6}]:2380"),
        ]),
        cluster_patch: json!({"etcd": {"local": {"peerCertSANs": ["{ipv6}"]}}}),
        files: vec![("/etc/hosts".into(), format!("127.0.0.1 localhost\n{hosts}"))],
        ..Settings::default()
    };
    let legacy = Legacy::start(&Lab::bare()?, Layout::External(5), settings).await?;
    let mut first = legacy
        .first_machine_with(
            "capi-1",
            Settings { files: legacy.settings.files.clone(), ..Settings::default() },
        )
        .await?;
    first.endpoints = vec!["etcd-5".into()];

    assert_says(
        &refused(first.prekubeadm(&[]).await?, &["source-address"])?,
        &[&format!("add {} to", first.ipv6_address())],
    );
    let covered = format!("local:\n    peerCertSANs: [\"{}\"]", first.ipv6_address());
    first.write(lab::cluster::CONFIG, first.config.replace("local:", &covered))?;
    hand_over(&legacy, &first).await
}

#[tokio::test]
async fn etcd_authentication_needs_users_for_the_new_clients() -> Result<()> {
    let legacy = Legacy::bare(Layout::External(1)).await?;
    let mut etcd = legacy.etcd_at(&legacy.etcd[0]).await?.client();
    etcd.role_add("root").await?;
    let mut add_admin = async |name: &str| {
        etcd.user_add(name, "", Some(etcd_client::UserAddOptions::new().with_no_pwd())).await?;
        etcd.user_grant_role(name, "root").await?;
        anyhow::Ok(etcd.clone())
    };
    add_admin("root").await?;
    add_admin("kube-apiserver-etcd-client").await?.auth_enable().await?;

    let first = legacy.first_machine().await?;
    assert_says(&refused(first.prekubeadm(&[]).await?, &["etcd-auth"])?, &["user add cluster-api.x-k8s.io"]);
    add_admin("cluster-api.x-k8s.io").await?;
    hand_over(&legacy, &first).await
}

#[tokio::test]
async fn a_custom_prefix_with_encrypted_secrets_and_config_maps() -> Result<()> {
    let path = format!("{PKI}/encryption.yaml");
    let config = |key: &str| {
        let provider = json!({"aescbc": {"keys": [{"name": key, "secret": "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY="}]}});
        let rule = json!({"resources": ["secrets", "configmaps"], "providers": [provider]});
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [rule]}).to_string()
    };
    let prefix = ("etcd-prefix", "/clusters/one");
    let settings = Settings {
        api_server_flags: flags([prefix, ("encryption-provider-config", &path)]),
        files: vec![(path.clone(), config("key1"))],
        ..Settings::default()
    };
    let legacy = Legacy::start(&Lab::bare()?, Layout::Stacked(1), settings).await?;
    assert_says(&legacy.control_planes[0].handoff(&["check"]).await?.ok()?.stderr, &["aescbc:v1:key1"]);

    let forgetful = legacy.first_machine_with("forgetful", Settings::default()).await?;
    assert_says(
        &refused(forgetful.prekubeadm(&[]).await?, &["no-cluster"])?,
        &["set etcd-prefix to /clusters/one"],
    );
    let plain = Settings { api_server_flags: flags([prefix]), ..Settings::default() };
    refused(legacy.first_machine_with("plain", plain).await?.prekubeadm(&[]).await?, &["encryption"])?;

    let first = legacy.first_machine().await?;
    first.write(&path, config("key2"))?;
    let said = refused(first.prekubeadm(&[]).await?, &["encryption"])?;
    assert!(said.contains("aescbc:v1:key1") && !said.contains("MDEy"), "{said}");
    first.write(&path, config("key1"))?;
    hand_over(&legacy, &first).await
}

/// Makes `ca.crt` and `ca.key` with OpenSSL, in which `ca KEY ARGS...` signs a CA certificate.
async fn authority(lab: &Lab, script: &str) -> Result<[String; 2]> {
    let workshop = lab.host(&format!("workshop-{}", lab.machines().len()), tools::KUBERNETES).await?;
    let ca = r#"ca() { key=$1; shift; openssl req -x509 -days 2 -key "$key" -addext keyUsage=keyCertSign,digitalSignature "$@"; }"#;
    workshop.sh(&format!("cd /run\n{ca}\n{script}")).await?;
    Ok([workshop.read("/run/ca.crt")?, workshop.read("/run/ca.key")?])
}

fn with_authority(name: &str, [certificate, key]: &[String; 2]) -> Settings {
    let files =
        vec![(format!("{PKI}/{name}.crt"), certificate.clone()), (format!("{PKI}/{name}.key"), key.clone())];
    Settings { files, ..Settings::default() }
}

#[tokio::test]
async fn intermediate_cas_in_bundles() -> Result<()> {
    let lab = Lab::bare()?;
    let script = "for name in root other ca; do openssl ecparam -name prime256v1 -genkey -noout -out $name.key; done
        ca root.key -subj /CN=root -out root.crt; ca other.key -subj /CN=retired -out other.crt
        ca ca.key -subj /O=lab/CN=intermediate -CA root.crt -CAkey root.key -out ca.crt; cat root.crt other.crt >>ca.crt";
    let [bundle, key] = authority(&lab, script).await?;
    // The controller manager signs with a file of one certificate only.
    let intermediate = Certificate::bundle_from_pem(bundle.as_bytes())?[0].pem();
    let mut settings = with_authority("etcd/ca", &[bundle, key.clone()]);
    settings.files.extend(with_authority("ca", &[intermediate, key]).files);
    let legacy = Legacy::start(&lab, Layout::Stacked(1), settings).await?;
    hand_over(&legacy, &legacy.first_machine().await?).await
}

#[test]
fn the_temporary_certificate_comes_from_every_usual_kind_of_ca_key() -> Result<()> {
    for (name, key) in [
        ("rsa-pkcs1", "openssl genrsa -traditional -out ca.key 2048"),
        ("rsa-pkcs8", "openssl genpkey -algorithm RSA -pkeyopt rsa_keygen_bits:3072 -out ca.key"),
        ("p256-sec1", "openssl ecparam -name prime256v1 -genkey -out ca.key"),
        ("p384-pkcs8", "openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 -out ca.key"),
    ] {
        lab::network::isolated(name, async || {
            let lab = Lab::bare()?;
            let made = authority(&lab, &format!("{key}; ca ca.key -subj /CN=etcd-ca -out ca.crt")).await?;
            let legacy = Legacy::start(&lab, Layout::EtcdOnly(1), with_authority("etcd/ca", &made)).await?;
            let first = legacy.first_machine().await?;
            first.prekubeadm(NO_KUBERNETES).await?.ok()?;
            assert!(new_member(&legacy, &first).await?.is_some_and(|member| member.is_learner), "{name}");
            Ok(())
        })?;
    }
    Ok(())
}
