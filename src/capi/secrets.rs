//! `generate secrets`: the legacy cluster's CAs and keys as Cluster API's Secrets, behind the closed gate.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::kubeadm::PKI;
use clients::kubeadm::this_node::key_beside;
use clients::pki::{Certificate, PrivateKey, PublicKey};
use clients::{files, yaml};
use planner::gate::GATE_ANNOTATION;
use planner::gate::cluster_api::CLUSTER_NAME_LABEL;
use planner::refusal::{Refusal, Refused};
use planner::text;
use serde_json::{Map, Value, json};

use super::legacy::{Carried, ControlPlane, SharedFile};
use super::node_file::NodeFile;
use super::template::DownloadFlags;
use super::{ClusterName, Reason, SecretPurpose, parse_namespace};
use crate::node::etcd::LocalMember;
use crate::output::report::{Outcome, Report};

/// `clusterctl move` finds Cluster API's own Secrets by name, and others by this label.
const MOVE_LABEL: &str = "clusterctl.cluster.x-k8s.io/move";

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The Cluster's name
    name: ClusterName,
    /// The Cluster's namespace [default: none is written]
    #[arg(short, long, value_parser = parse_namespace)]
    namespace: Option<String>,
    /// The etcd CA's key, which with external etcd is usually on an etcd host [default: beside its certificate]
    #[arg(long, value_name = "FILE")]
    etcd_ca_key: Option<PathBuf>,
    /// The etcd CA's certificate [default: the API server's --etcd-cafile]
    #[arg(long, value_name = "FILE")]
    etcd_ca_cert: Option<PathBuf>,
    #[command(flatten)]
    download: DownloadFlags,
}

/// `tls.crt` and `tls.key`.
pub type Pair = [Vec<u8>; 2];

/// Where the etcd CA is, if not where the API server's manifest says.
#[derive(Default)]
pub struct EtcdCa<'a> {
    certificate: Option<&'a Path>,
    key: Option<&'a Path>,
    /// The key itself, as `migrate` brings it from another host.
    key_pem: Option<&'a str>,
}

impl<'a> EtcdCa<'a> {
    pub fn with_key(key_pem: Option<&'a str>) -> Self {
        Self { key_pem, ..Self::default() }
    }
}

pub async fn run(options: &Options, report: &Report) -> Result<Outcome> {
    let node = ControlPlane::on_this_node()?;
    let (certificate, key) = (options.etcd_ca_cert.as_deref(), options.etcd_ca_key.as_deref());
    let authorities = authorities(&node, &EtcdCa { certificate, key, key_pem: None })?;
    let carried = Carried::of(&node).await?;
    let mut secrets = all(&options.name, authorities, carried.all_files(&node)?, &options.download);
    if let Some(namespace) = &options.namespace {
        secrets.iter_mut().for_each(|secret| secret["metadata"]["namespace"] = json!(namespace));
    }
    node.drift.iter().chain(&carried.warnings).for_each(|warning| report.warn(warning));
    files::make_output_private()?;
    tracing::info!(
        "this output holds private keys: give it to `kubectl create -f -` once, and keep it out of Git"
    );
    Ok(super::print(&secrets.into_iter().map(yaml::Document::new).collect::<Vec<_>>(), report))
}

/// The CAs and the service-account keys.
pub fn authorities(node: &ControlPlane, etcd: &EtcdCa) -> Result<Vec<(SecretPurpose, Pair)>> {
    let all = [
        (SecretPurpose::Ca, cluster_ca(node)),
        (SecretPurpose::Etcd, etcd_ca(node, etcd)),
        (SecretPurpose::Proxy, front_proxy_ca(node)),
        (SecretPurpose::Sa, service_account_keys(node)),
    ];
    Refused::all_or(all.map(|(purpose, pair)| Ok((purpose, pair?))))
}

/// The gate comes first, so that a partial `kubectl create` cannot create the CAs without it.
pub fn all(
    name: &ClusterName,
    authorities: Vec<(SecretPurpose, Pair)>,
    mut files: Vec<NodeFile>,
    download: &DownloadFlags,
) -> Vec<Value> {
    let of_a_pair =
        |(purpose, [public, key]): (_, Pair)| secret(name, purpose, [("tls.crt", public), ("tls.key", key)]);
    let mut secrets = Vec::from_iter([gate(name)].into_iter().chain(authorities.into_iter().map(of_a_pair)));
    files.extend(download.given().map(|download| download.source_file()));
    files.retain(|file| file.travels_in_secret());
    if !files.is_empty() {
        let paths = text::list(files.iter().map(|file| &file.path));
        tracing::info!("the Secret {} carries {paths}", name.secret(SecretPurpose::Files));
        let data = files.iter().map(|file| (file.secret_key(), file.payload().into_bytes()));
        let mut secret = secret(name, SecretPurpose::Files, data);
        secret["metadata"]["labels"][MOVE_LABEL] = json!("");
        secrets.push(secret);
    }
    secrets
}

/// The type is Opaque, so that KubeadmControlPlane does not adopt the Secret and delete it with the Cluster.
fn secret(
    cluster: &ClusterName,
    purpose: SecretPurpose,
    data: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>,
) -> Value {
    let data: Map<_, _> =
        data.into_iter().map(|(key, bytes)| (key.into(), json!(BASE64_STANDARD.encode(bytes)))).collect();
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": cluster.secret(purpose), "labels": {CLUSTER_NAME_LABEL: cluster.as_str()}},
        "type": "Opaque",
        "data": data,
    })
}

/// The gate: a kubeconfig Secret whose server does not exist.
fn gate(cluster: &ClusterName) -> Value {
    let name = cluster.as_str();
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": {"server": "https://etcd-handoff-gate.invalid"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "users": [{"name": name, "user": {}}],
        "current-context": name,
    });
    let data = [("value", yaml::to_string(&kubeconfig).into_bytes())];
    let mut secret = secret(cluster, SecretPurpose::Kubeconfig, data);
    secret["metadata"]["annotations"] = json!({GATE_ANNOTATION: "closed"});
    secret
}

fn cluster_ca(node: &ControlPlane) -> Result<Pair> {
    let certificate = node.shared_file(SharedFile::Ca);
    // A signer with other files keeps them: its flags are carried over.
    let beside = key_beside(&certificate);
    let key = node
        .controller_manager
        .file("cluster-signing-key-file")
        .filter(|_| !beside.exists())
        .unwrap_or(beside);
    authority(&certificate, &key, "Cluster API signs with this CA, so copy its key there for this command")
}

fn front_proxy_ca(node: &ControlPlane) -> Result<Pair> {
    let certificate = node.shared_file(SharedFile::FrontProxyCa);
    let key = key_beside(&certificate);
    authority(&certificate, &key, "kubeadm signs with this CA, so copy its key there for this command")
}

pub fn lacks_the_etcd_ca_key(node: &ControlPlane) -> bool {
    node.api_server.file("etcd-cafile").is_some_and(|certificate| !key_beside(&certificate).exists())
}

/// The key beside the CA that this host's etcd member trusts.
pub async fn etcd_ca_key_on_this_host() -> Result<Option<String>> {
    let member = LocalMember::find(None).await.ok().flatten();
    let certificate = member.and_then(|it| it.service.file("trusted-ca-file"));
    let key = key_beside(&certificate.unwrap_or(Path::new(PKI).join("etcd/ca.crt")));
    Ok(files::read_if_present(&key)?.map(|pem| String::from_utf8_lossy(&pem).into()))
}

fn etcd_ca(node: &ControlPlane, given: &EtcdCa) -> Result<Pair> {
    let certificate = given.certificate.map(Into::into).or_else(|| node.api_server.file("etcd-cafile")).ok_or_else(|| {
        Refusal::new(
            Reason::EtcdWithoutTls,
            "the API server has no --etcd-cafile, so etcd's CA is unknown",
            "kubeadm's etcd always uses TLS: turn it on in the legacy etcd, or name the CA of its peers with \
             --etcd-ca-cert and --etcd-ca-key",
        )
    })?;
    if let Some(pem) = given.key_pem {
        return with_key(&certificate, "the etcd CA's key".as_ref(), pem.into());
    }
    let key = given.key.map_or_else(|| key_beside(&certificate), Into::into);
    let fix = format!(
        "with external etcd the CA's key is usually on the first etcd host, as {}, or where the installer ran; \
         copy it here and pass --etcd-ca-key FILE",
        key_beside(&certificate).display()
    );
    authority(&certificate, &key, &fix)
}

fn authority(certificate_path: &Path, key_path: &Path, if_missing: &str) -> Result<Pair> {
    with_key(certificate_path, key_path, read_key(key_path, if_missing)?)
}

fn with_key(certificate_path: &Path, key_path: &Path, key_pem: Vec<u8>) -> Result<Pair> {
    let (mut bundle, key) = (Certificate::load_bundle(certificate_path)?, public_key_of(&key_pem, key_path)?);
    let Some(signer) = bundle.iter().position(|certificate| certificate.public_key == key) else {
        return Err(mismatch(key_path, &key, certificate_path, bundle.iter().map(|it| &it.public_key)));
    };
    // kubeadm and Cluster API sign with a bundle's first certificate.
    bundle[..=signer].rotate_right(1);
    let pem = files::read(certificate_path)?;
    let reordered = || text::joined(bundle.iter().map(Certificate::pem), "").into_bytes();
    Ok([if signer == 0 && pem.starts_with(b"-----BEGIN CERTIFICATE") { pem } else { reordered() }, key_pem])
}

/// Every key that verifies tokens goes into one `sa.pub`, since Cluster API takes each flag once.
fn service_account_keys(node: &ControlPlane) -> Result<Pair> {
    let key_path = node.shared_file(SharedFile::SigningKey);
    let key_pem = read_key(&key_path, "restore it from another control plane")?;
    let key = public_key_of(&key_pem, &key_path)?;
    let (mut public, mut last_path) = (Vec::new(), Path::new(PKI).join("sa.pub"));
    for (_, path) in
        node.api_server.flags().into_iter().filter(|(flag, _)| *flag == "service-account-key-file")
    {
        last_path = node.api_server.host_path(path);
        public.extend(verifying_keys(&last_path)?);
    }
    if !public.contains(&key) {
        return Err(mismatch(&key_path, &key, &last_path, public.iter()));
    }
    Ok([text::joined(public.iter().map(public_key_pem), "").into_bytes(), key_pem])
}

/// Reads a `--service-account-key-file`, which may hold public keys, certificates or a private key.
fn verifying_keys(path: &Path) -> Result<Vec<PublicKey>> {
    let pem = files::read(path)?;
    let mut keys = PublicKey::all_from_pem(&pem).unwrap_or_default();
    keys.extend(Certificate::bundle_from_pem(&pem).into_iter().flatten().map(|it| it.public_key));
    keys.extend(PrivateKey::from_pem(&pem).map(|key| key.public_key()));
    anyhow::ensure!(!keys.is_empty(), "{} holds no PEM key or certificate", path.display());
    Ok(keys)
}

fn public_key_pem(key: &PublicKey) -> String {
    let lines = key.der().chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk));
    format!("-----BEGIN PUBLIC KEY-----\n{}\n-----END PUBLIC KEY-----\n", text::joined(lines, "\n"))
}

fn read_key(path: &Path, if_missing: &str) -> Result<Vec<u8>> {
    let missing =
        || Refusal::new(Reason::KeyMissing, format!("{} does not exist", path.display()), if_missing);
    Ok(files::read_if_present(path)?.ok_or_else(missing)?)
}

fn public_key_of(private_key: &[u8], path: &Path) -> Result<PublicKey> {
    Ok(PrivateKey::from_pem(private_key)
        .with_context(|| format!("cannot use {}", path.display()))?
        .public_key())
}

fn mismatch<'a>(
    key_path: &Path,
    key: &PublicKey,
    public_path: &Path,
    expected: impl Iterator<Item = &'a PublicKey>,
) -> anyhow::Error {
    let observed = format!(
        "{} is the key of {}, but {} holds {}",
        key_path.display(),
        key.fingerprint(),
        public_path.display(),
        text::list(expected.map(PublicKey::fingerprint))
    );
    Refusal::new(
        Reason::KeyMismatch,
        observed,
        "find the key that belongs to it, on another control plane or etcd host",
    )
    .into()
}
