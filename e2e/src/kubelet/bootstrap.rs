//! TLS bootstrap: trades a joining machine's token for a certificate, through the controller manager.

use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kube::{Access, Client, Resource, name_of};
use clients::{files, yaml};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::json;

pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";

pub async fn write_kubeconfig(node: &str) -> Result<()> {
    let client = Client::new(Access::from_files(&[BOOTSTRAP_KUBECONFIG.into()], None)?);
    let key = KeyPair::generate()?;
    let mut subject = CertificateParams::default();
    subject.distinguished_name = DistinguishedName::new();
    subject.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    subject.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let requests = Resource::new("certificates.k8s.io/v1", "certificatesigningrequests");
    let request = json!({
        "metadata": {"generateName": "csr-"},
        "spec": {
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
            "request": BASE64_STANDARD.encode(subject.serialize_request(&key)?.pem()?),
        },
    });
    let request = requests.named(name_of(&client.create(&requests, &request).await?));
    let certificate = crate::wait::until("a certificate", async || {
        let request = client.get(&request).await?.unwrap_or_default();
        request["status"].get("certificate").cloned().context("not signed yet")
    })
    .await?;
    let mut config = yaml::load_mapping(Path::new(BOOTSTRAP_KUBECONFIG))?.value;
    config["users"][0]["user"] = json!({
        "client-certificate-data": certificate,
        "client-key-data": BASE64_STANDARD.encode(key.serialize_pem()),
    });
    files::write_atomically(Path::new(KUBECONFIG), yaml::to_string(&config), 0o600)
}
