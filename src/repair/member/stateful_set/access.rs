//! Reaches the etcd in a StatefulSet's pods: by port-forward, with the credentials that they mount.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clients::etcd::{Cluster, CredentialFlags, Credentials, Dial, Endpoint, Stream};
use clients::files;
use clients::kube::{Client, Resource, port_forward};
use clients::pki::tls::Trust;
use clients::pki::{Certificate, Identity};
use k8s_openapi::api::core::v1::{ConfigMap, KeyToPath, Pod, Secret};

use super::Set;

const FIX: &str = "give --etcd-cacert, --etcd-cert and --etcd-key";

impl Set<'_> {
    /// Connects to `endpoints`, or by port-forward if there are none.
    pub(super) async fn etcd(&self, endpoints: Vec<Endpoint>, given: &CredentialFlags) -> Result<Cluster> {
        let is_direct = !endpoints.is_empty();
        let listens = self.container()?.start.setting("listen-client-urls").unwrap_or_default();
        // The URLs' hosts may be variables; only the scheme and the port matter.
        let listener = listens.split(',').min_by_key(|url| !url.starts_with("https")).unwrap_or_default();
        let port = listener.trim_end_matches('/').rsplit(':').next().and_then(|port| port.parse().ok());
        let credentials = match listener.starts_with("http://") {
            true if !is_direct => None,
            _ => self.credentials(given, is_direct).await?,
        };
        if credentials.is_none() && listener.starts_with("https") {
            bail!("cannot tell from the pod template which CA etcd uses; {FIX}");
        }
        let (scheme, port) = (if credentials.is_some() { "https" } else { "http" }, port.unwrap_or(2379_u16));
        let credentials = credentials.unwrap_or_else(Credentials::plain);
        if is_direct {
            return Ok(Cluster::new(endpoints, credentials));
        }
        let endpoints = self.pod_names().into_iter().map(|pod| format!("{scheme}://{pod}:{port}").parse());
        Ok(Cluster::through(self.dial(), endpoints.collect::<Result<_, _>>()?, credentials))
    }

    /// Goes only to this StatefulSet's pods, whatever address a member advertises.
    fn dial(&self) -> Dial {
        let target = Arc::new((self.client.clone(), self.namespace.clone(), self.pod_names()));
        Arc::new(move |endpoint| {
            let target = target.clone();
            Box::pin(async move {
                let (client, namespace, pods) = &*target;
                let pod = pod_at(client, namespace, pods, &endpoint).await?;
                let pod = pod.context("it is no pod of the StatefulSet")?;
                Ok(Box::new(port_forward::open(client, namespace, pod, endpoint.port).await?)
                    as Box<dyn Stream>)
            })
        })
    }

    /// `None` if neither the operator nor the template names a CA.
    async fn credentials(&self, given: &CredentialFlags, checks_names: bool) -> Result<Option<Credentials>> {
        let start = self.container()?.start;
        let ca = match (&given.cacert, start.variable("ETCDCTL_CACERT").or(start.setting("trusted-ca-file")))
        {
            (Some(path), _) => files::read(path)?,
            (None, Some(path)) => self.mounted_file(&path).await?,
            (None, None) => return Ok(None),
        };
        let has_one_ca = start.setting("peer-trusted-ca-file") == start.setting("trusted-ca-file");
        let mounted = (start.variable("ETCDCTL_CERT").zip(start.variable("ETCDCTL_KEY")))
            .or(start.setting("peer-cert-file").zip(start.setting("peer-key-file")).filter(|_| has_one_ca))
            .or(start.setting("cert-file").zip(start.setting("key-file")));
        let identity = match (given.cert.as_ref().zip(given.key.as_ref()), mounted) {
            (Some((cert, key)), _) => Some(Identity::load(cert, key)?),
            (None, Some((cert, key))) => {
                Some(Identity::from_pem(&self.mounted_file(&cert).await?, &self.mounted_file(&key).await?)?)
            }
            (None, None) => None,
        };
        let roots = Certificate::bundle_from_pem(&ca).context("etcd's CA is unusable")?;
        let trust = if checks_names { Trust::Roots(roots) } else { Trust::RootsForAnyName(roots) };
        Credentials::fixed(&trust, identity.as_ref()).map(Some)
    }

    /// What the container sees at `path`, if that comes from a Secret or a ConfigMap.
    async fn mounted_file(&self, path: &str) -> Result<Vec<u8>> {
        let failed = || format!("cannot read what the pods mount at {path}; {FIX}");
        let (name, file) = self.container()?.mount_of(path).with_context(failed)?;
        let mut volumes = self.spec.template.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        let volume = volumes.find(|volume| volume.name == name).with_context(failed)?.clone();
        let mut secrets = Vec::from_iter(volume.secret.and_then(|it| Some((it.secret_name?, it.items))));
        let mut config_maps = Vec::from_iter(volume.config_map.map(|it| (it.name, it.items)));
        for source in volume.projected.and_then(|it| it.sources).unwrap_or_default() {
            secrets.extend(source.secret.map(|it| (it.name, it.items)));
            config_maps.extend(source.config_map.map(|it| (it.name, it.items)));
        }
        let key_of = |(name, items): (String, Option<Vec<KeyToPath>>)| match items.unwrap_or_default() {
            all if all.is_empty() => Some((name, file.clone())),
            renamed => Some((name, renamed.into_iter().find(|item| item.path == file)?.key)),
        };
        for (name, key) in config_maps.into_iter().filter_map(key_of) {
            let config_map = self.get::<ConfigMap>("configmaps", &name).await.with_context(failed)?;
            if let Some(text) = config_map.and_then(|it| it.data?.remove(&key)) {
                return Ok(text.into());
            }
        }
        for (name, key) in secrets.into_iter().filter_map(key_of) {
            let secret = self.get::<Secret>("secrets", &name).await.with_context(failed)?;
            if let Some(bytes) = secret.and_then(|it| it.data?.remove(&key)) {
                return Ok(bytes.0);
            }
        }
        bail!(failed())
    }
}

/// The one of `pods` that has this address, or whose name the host name begins with.
async fn pod_at<'a>(
    client: &Client,
    namespace: &str,
    pods: &'a [String],
    endpoint: &Endpoint,
) -> Result<Option<&'a String>> {
    let Some(address) = endpoint.address() else {
        return Ok(pods.iter().find(|pod| endpoint.host().split('.').next() == Some(pod)));
    };
    // The pods are read one by one, since a Role cannot limit a list to them.
    for name in pods {
        let pod: Option<Pod> =
            client.get_as(&Resource::new("v1", "pods").within(namespace).named(name)).await?;
        if pod.and_then(|pod| pod.status?.pod_ip) == Some(address.to_string()) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
