//! The legacy etcd: how to reach it, and the `etcd.local` of a member that can join it.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::ControlPlane;
use super::flags::{self, Flag};
use crate::capi::Warnings;
use crate::etcd::{Cluster, CredentialFlags, Credentials, Endpoint, quota};
use crate::kubeadm::this_node::EtcdAccess;
use crate::kubeadm::{Component, ETCD_DATA, StaticPod};
use crate::text;

const DEFAULT_QUOTA_BYTES: u64 = 2 << 30;

pub struct LegacyEtcd {
    /// Client URLs that work from another machine.
    pub endpoints: Vec<String>,
    pub local: Value,
    pub voters: usize,
}

pub async fn survey(
    node: &ControlPlane,
    credentials: &CredentialFlags,
    image_tag: Option<&str>,
    warnings: &mut Warnings,
) -> Result<LegacyEtcd> {
    let access = EtcdAccess::find()?;
    let credentials = access.credentials(credentials)?;
    let view = Cluster::new(access.endpoints.clone(), credentials.clone()).view().await?;
    let advertised: Vec<_> = view.voters().flat_map(|voter| voter.member.client_urls.clone()).collect();
    let mut endpoints = Endpoint::parse_arguments(&advertised)?;
    let usable = |endpoint: &Endpoint| {
        !endpoint.is_loopback() && !endpoint.address().is_some_and(|it| it.is_unspecified())
    };
    endpoints.retain(usable);
    if endpoints.is_empty() {
        endpoints = access.endpoints.iter().filter(|endpoint| usable(endpoint)).cloned().collect();
    }
    anyhow::ensure!(
        !endpoints.is_empty(),
        "etcd advertises only {}, which no other machine can reach; set its --advertise-client-urls",
        text::list(&advertised)
    );

    let mut local = match &node.etcd {
        Some(pod) => from_manifest(node, pod, warnings),
        None => {
            let version =
                view.statuses().map(|status| status.version).max().context("no etcd member answered")?;
            if image_tag.is_none() {
                warnings.add(format!(
                    "etcd's imageTag is {version}-0, after the running version; if your registry lacks that tag, \
                     name another of the same minor with --etcd-image-tag"
                ));
            }
            warnings.add("etcd is external, so of its settings only the version and quota are carried over");
            let quota = largest_quota(&access.endpoints, &credentials).await.unwrap_or_else(|| {
                warnings.add("no etcd member tells its quota; set quota-backend-bytes if it is over 2 GiB");
                DEFAULT_QUOTA_BYTES
            });
            let quota = (quota != DEFAULT_QUOTA_BYTES)
                .then(|| [Flag { name: "quota-backend-bytes".into(), value: quota.to_string() }]);
            json!({"imageTag": format!("{version}-0"), "extraArgs": quota})
        }
    };
    if let Some(tag) = image_tag {
        local["imageTag"] = json!(tag);
    }
    // Sorted, so that a second run prints the same template.
    let mut endpoints: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
    endpoints.sort();
    Ok(LegacyEtcd { endpoints, local, voters: view.voters().count() })
}

fn from_manifest(node: &ControlPlane, pod: &StaticPod, warnings: &mut Warnings) -> Value {
    let (repository, tag) = split_image(pod.image());
    let data_directory = pod.file("data-dir").filter(|directory| directory != ETCD_DATA);
    json!({
        "imageRepository": repository.filter(|_| repository != split_image(node.api_server.image()).0),
        "imageTag": tag,
        "dataDir": data_directory,
        "extraArgs": flags::carried(Component::Etcd, pod, node.address(), warnings),
        "extraEnvs": flags::variables(Component::Etcd, pod, node.address(), warnings),
    })
}

/// The repository and tag of `REPOSITORY/NAME:TAG@DIGEST`.
pub fn split_image(image: &str) -> (Option<&str>, Option<&str>) {
    let image = image.split('@').next().unwrap_or(image);
    let (repository, name) =
        image.rsplit_once('/').map_or((None, image), |(start, name)| (Some(start), name));
    (repository, name.split_once(':').map(|(_, tag)| tag))
}

/// The largest quota that a member reports.
async fn largest_quota(endpoints: &[Endpoint], credentials: &Credentials) -> Option<u64> {
    let answers =
        futures::future::join_all(endpoints.iter().map(|endpoint| quota::of(endpoint, credentials))).await;
    answers.into_iter().flatten().flatten().max()
}
