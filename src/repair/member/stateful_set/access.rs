//! Reaches the etcd in a StatefulSet's pods: by port-forward, with the credentials that they mount.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use base64::Engine;
use serde_json::Value;

use super::StatefulSet;
use crate::etcd::{Cluster, CredentialFlags, Credentials, Dial, Endpoint, Stream};
use crate::files;
use crate::kube::{Client, Resource, items, port_forward};
use crate::pki::tls::Trust;
use crate::pki::{Certificate, Identity};
use crate::repair::member::Options;

const FIX: &str = "give --etcd-cacert, --etcd-cert and --etcd-key";

impl StatefulSet {
    pub async fn cluster(&self, options: &Options) -> Result<Cluster> {
        let is_direct = !options.endpoints.is_empty();
        let container = self.container()?;
        let listens = container.setting("listen-client-urls").unwrap_or_default();
        // Its hosts may be variables; only the scheme and the port matter.
        let listener = listens.split(',').min_by_key(|url| !url.starts_with("https")).unwrap_or_default();
        let port = listener
            .trim_end_matches('/')
            .rsplit(':')
            .next()
            .and_then(|port| port.parse().ok())
            .unwrap_or(2379_u16);
        let credentials = match listener.starts_with("http://") {
            true if !is_direct => None,
            _ => self.credentials(&options.credentials, is_direct).await?,
        };
        if credentials.is_none() && listener.starts_with("https") {
            bail!("cannot tell from the pod template which CA etcd uses; {FIX}");
        }
        let scheme = if credentials.is_some() { "https" } else { "http" };
        let credentials = credentials.unwrap_or_else(Credentials::plain);
        if is_direct {
            return Ok(Cluster::new(options.endpoints.clone(), credentials));
        }
        let endpoints = self.pod_names().into_iter().map(|pod| format!("{scheme}://{pod}:{port}").parse());
        Ok(Cluster::through(self.dial(), endpoints.collect::<Result<_, _>>()?, credentials))
    }

    /// Goes only to this StatefulSet's pods, whatever address a member advertises.
    fn dial(&self) -> Dial {
        let target = Arc::new((self.client.clone(), self.options.namespace.clone(), self.pod_names()));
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
        let container = self.container()?;
        let ca = match (
            &given.cacert,
            container.variable("ETCDCTL_CACERT").or_else(|| container.setting("trusted-ca-file")),
        ) {
            (Some(path), _) => files::read(path)?,
            (None, Some(path)) => self.mounted_file(&path).await?,
            (None, None) => return Ok(None),
        };
        let mounted_pairs = [
            container.variable("ETCDCTL_CERT").zip(container.variable("ETCDCTL_KEY")),
            container.setting("peer-cert-file").zip(container.setting("peer-key-file")).filter(|_| {
                container.setting("peer-trusted-ca-file") == container.setting("trusted-ca-file")
            }),
            container.setting("cert-file").zip(container.setting("key-file")),
        ];
        let identity =
            match (given.cert.as_ref().zip(given.key.as_ref()), mounted_pairs.into_iter().flatten().next()) {
                (Some((cert, key)), _) => Some(Identity::load(cert, key)?),
                (None, Some((cert, key))) => Some(Identity::from_pem(
                    &self.mounted_file(&cert).await?,
                    &self.mounted_file(&key).await?,
                )?),
                (None, None) => None,
            };
        let roots = Certificate::bundle_from_pem(&ca).context("etcd's CA is unusable")?;
        let trust = if checks_names { Trust::Roots(roots) } else { Trust::RootsForAnyName(roots) };
        Credentials::fixed(&trust, identity.as_ref()).map(Some)
    }

    /// What the container sees at `path`, if that comes from a Secret or a ConfigMap.
    async fn mounted_file(&self, path: &str) -> Result<Vec<u8>> {
        let failed = || format!("cannot read what the pods mount at {path}; {FIX}");
        let (volume, file) = self.container()?.mount_of(path).with_context(failed)?;
        let volumes = items(&self.found["spec"]["template"]["spec"]["volumes"]);
        let volume = volumes.iter().find(|candidate| candidate["name"] == volume).with_context(failed)?;
        for source in std::iter::once(volume).chain(items(&volume["projected"]["sources"])) {
            if let Some(contents) = self.file_from(source, &file).await.with_context(failed)? {
                return Ok(contents);
            }
        }
        bail!(failed())
    }

    async fn file_from(&self, source: &Value, file: &str) -> Result<Option<Vec<u8>>> {
        let (plural, source) = match &source["secret"] {
            Value::Null => ("configmaps", &source["configMap"]),
            secret => ("secrets", secret),
        };
        let key = match items(&source["items"]) {
            [] => Some(file),
            renamed => renamed.iter().find(|item| item["path"] == file).and_then(|item| item["key"].as_str()),
        };
        let Some((name, key)) = source["secretName"].as_str().or(source["name"].as_str()).zip(key) else {
            return Ok(None);
        };
        let object = self.client.get(&self.collection(plural).named(name)).await?.unwrap_or_default();
        Ok(match object["data"][key].as_str() {
            Some(data) if plural == "secrets" => base64::prelude::BASE64_STANDARD.decode(data).ok(),
            data => data.map(Into::into),
        })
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
    // One by one, since a Role cannot limit a list to these pods.
    for name in pods {
        let pod = client.get(&Resource::new("v1", "pods").within(namespace).named(name)).await?;
        if pod.is_some_and(|pod| pod["status"]["podIP"] == address.to_string()) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}
