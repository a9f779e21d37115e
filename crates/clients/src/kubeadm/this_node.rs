//! How the control plane on this node reaches etcd, and how to reach its API server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use url::Url;

use super::{ADMIN_KUBECONFIG, Component, ETCD_PREFIX, MANIFESTS, PKI, StaticPod};
use crate::etcd::{CredentialFlags, Credentials, Endpoint};
use crate::kube::server_in;
use crate::pki::{Authority, Certificate};

/// Where `retire` keeps the manifests that it takes out of service.
pub const RETIRED_MANIFESTS: &str = "/etc/kubernetes/manifests-retired";
/// Where `recover` does.
pub const RECOVERING_MANIFESTS: &str = "/etc/kubernetes/manifests-recovering";
/// Where `member replace` does.
pub const REPLACED_MANIFESTS: &str = "/etc/kubernetes/manifests-replaced";

/// The component's manifest, in service or not.
pub fn manifest(component: Component) -> Result<Option<StaticPod>> {
    let directories = [MANIFESTS, RECOVERING_MANIFESTS, RETIRED_MANIFESTS, REPLACED_MANIFESTS];
    directories.iter().find_map(|it| StaticPod::find(Path::new(it), component).transpose()).transpose()
}

/// The host and port in `admin.conf`, which are the cluster's endpoint unless an installer has changed them.
pub fn admin_endpoint() -> Option<(String, u16)> {
    server_in(&crate::yaml::load_mapping(ADMIN_KUBECONFIG.as_ref()).ok()?.value)
}

/// etcd's flags for its CA, and for a certificate and key that also work as a client's.
pub const PEER_FILE_FLAGS: [&str; 3] = ["trusted-ca-file", "peer-cert-file", "peer-key-file"];

/// The files that a pod's flags for the CA, the certificate and the key name.
fn files_of(pod: &StaticPod, flags: [&str; 3]) -> CredentialFlags {
    let [cacert, cert, key] = flags.map(|flag| pod.file(flag));
    CredentialFlags { cacert, cert, key }
}

/// What this node's manifests say about etcd. On a node without any, nothing.
#[derive(Debug, Clone, Default)]
pub struct EtcdAccess {
    /// The API server's endpoints, then the local member's.
    pub endpoints: Vec<Endpoint>,
    pub files: CredentialFlags,
    pub prefix: String,
}

impl EtcdAccess {
    pub fn find() -> Result<Self> {
        let (api_server, etcd) = (manifest(Component::KubeApiserver)?, manifest(Component::Etcd)?);
        let api_flag = |name| api_server.as_ref().and_then(|pod| pod.flag(name));
        let etcd_flag = |name| etcd.as_ref().and_then(|pod| pod.flag(name));
        let urls = [api_flag("etcd-servers"), etcd_flag("advertise-client-urls")];
        let urls: Vec<String> = urls.into_iter().flatten().map(Into::into).collect();
        let files = match (&api_server, &etcd) {
            (Some(pod), _) => files_of(pod, ["etcd-cafile", "etcd-certfile", "etcd-keyfile"]),
            (None, Some(pod)) => files_of(pod, PEER_FILE_FLAGS),
            (None, None) => CredentialFlags::default(),
        };
        let endpoints = Endpoint::parse_arguments(&urls)
            .with_context(|| format!("cannot use the manifests in {MANIFESTS}"))?;
        Ok(Self { endpoints, files, prefix: normal_prefix(api_flag("etcd-prefix")) })
    }

    /// The operator's credentials; else a certificate signed in memory, if the etcd CA's key is here,
    /// since etcd's own authentication may limit the API server's user; else the manifests' files.
    pub fn credentials(&self, given: &CredentialFlags) -> Result<Credentials> {
        let files = given.or(&self.files);
        if let (None, Some(ca), Some(_)) = (&given.cert, &files.cacert, &files.cert)
            && let Ok(authority) = Authority::load(ca, &Path::new(PKI).join("etcd/ca.key"))
                .or_else(|_| Authority::load(ca, &key_beside(ca)))
            && let Ok(credentials) = Credentials::temporary(authority, Certificate::load_bundle(ca)?, None)
        {
            return Ok(credentials);
        }
        Credentials::from_files(&files)
    }
}

/// Where a CA's key is: `ca.key` as kubeadm names it, or `ca-key.pem` as Kubespray, KubeKey and cfssl do.
pub fn key_beside(certificate: &Path) -> PathBuf {
    let stem = certificate.file_stem().unwrap_or_default().display();
    let mut places =
        [certificate.with_extension("key"), certificate.with_file_name(format!("{stem}-key.pem"))];
    if certificate.extension().is_some_and(|extension| extension == "pem") {
        places.reverse();
    }
    places.iter().find(|place| place.exists()).unwrap_or(&places[0]).clone()
}

/// An `--etcd-prefix` as the API server applies it: with a leading slash, and no trailing one.
pub fn normal_prefix(flag: Option<&str>) -> String {
    flag.unwrap_or(ETCD_PREFIX)
        .split('/')
        .filter(|part| !part.is_empty())
        .flat_map(|part| ["/", part])
        .collect()
}

/// The address on which the API server of this manifest serves, bypassing any load balancer.
pub fn api_server_url(api_server: &StaticPod) -> Result<Url> {
    let address = api_server.flag("advertise-address").and_then(|address| address.parse().ok());
    let port = api_server.flag("secure-port").map_or(Some(6443), |port| port.parse().ok());
    let (address, port) = address.zip(port).with_context(|| {
        format!("{} has no usable --advertise-address and --secure-port", api_server.path.display())
    })?;
    Ok(Endpoint::at(address, port).to_string().parse()?)
}
