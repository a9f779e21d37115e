//! The legacy etcd: how to reach it, and the `etcd.local` of a member that can join it.

use anyhow::{Context, Result};
use clients::etcd::{Credentials, Endpoint, View, quota};
use clients::kubeadm::flags::Flags;
use clients::kubeadm::{Component, ETCD_DATA};
use planner::text;
use planner::version::Version;
use serde_json::{Value, json};

use super::control_plane::ControlPlane;
use super::etcd_flags::{self, ENVIRONMENT_FILE};
use super::flags;

pub const QUOTA: &str = "quota-backend-bytes";

pub struct LegacyEtcd {
    /// The members' client URLs, then the endpoints that this node uses.
    urls: [Vec<String>; 2],
    pub voters: usize,
    pub version: Version,
    /// A member's flags. Unless `is_known`, this has only the quota.
    pub flags: Flags,
    pub is_known: bool,
}

impl LegacyEtcd {
    pub async fn read(
        node: &ControlPlane,
        view: &View,
        endpoints: &[Endpoint],
        credentials: &Credentials,
    ) -> Result<Self> {
        let found = match &node.etcd {
            Some(pod) => Some(etcd_flags::of_pod(pod)),
            None => etcd_flags::of_external_member(view, endpoints, credentials).await,
        };
        let (is_known, mut flags) = (found.is_some(), found.unwrap_or_default());
        if node.etcd.is_none()
            && let Some(quota) = largest_quota(endpoints, credentials).await
        {
            flags.retain(|(name, _)| name != QUOTA);
            flags.extend((quota != quota::DEFAULT_BYTES).then(|| (QUOTA.into(), quota.to_string())));
        }
        let advertised = view.voters().flat_map(|voter| voter.member.client_urls.clone()).collect();
        Ok(Self {
            urls: [advertised, endpoints.iter().map(ToString::to_string).collect()],
            voters: view.voters().count(),
            version: view.statuses().map(|status| status.version).max().context("no etcd member answered")?,
            flags,
            is_known,
        })
    }

    /// Client URLs that work from another machine. Sorted, so that a second run prints the same template.
    pub fn endpoints(&self) -> Result<Vec<String>> {
        for urls in &self.urls {
            let mut endpoints = Endpoint::parse_arguments(urls)?;
            endpoints.retain(|it| !it.is_loopback() && !it.address().is_some_and(|it| it.is_unspecified()));
            let mut endpoints: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
            endpoints.sort();
            if !endpoints.is_empty() {
                return Ok(endpoints);
            }
        }
        anyhow::bail!(
            "etcd advertises only {}, which no other machine can reach; set its --advertise-client-urls",
            text::list(&self.urls[0])
        )
    }

    pub fn warning(&self) -> Option<String> {
        (!self.is_known).then(|| {
            format!(
                "of the external etcd's settings only the version and the quota are known here; if it has others, such as \
                 its raft timings, copy a member's variables to {ENVIRONMENT_FILE} on this node"
            )
        })
    }

    pub fn local(&self, node: &ControlPlane, image_tag: Option<&str>, warnings: &mut Vec<String>) -> Value {
        let given = self.flags.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        // Only an external member's tuning flags are carried. The others name its own files and addresses.
        let given: Vec<_> =
            given.filter(|(name, _)| node.etcd.is_some() || etcd_flags::is_tuning(name)).collect();
        let arguments = flags::carried(Component::Etcd, &given, &self.identity_of_a_member(node), warnings);
        let Some(pod) = &node.etcd else {
            let version = self.version;
            if image_tag.is_none() {
                warnings.push(format!(
                    "etcd's imageTag is {version}-0, after the running version; if your registry lacks that tag, \
                     name another of the same minor with --etcd-image-tag"
                ));
            }
            return json!({"imageTag": image_tag.map_or(format!("{version}-0"), Into::into), "extraArgs": arguments});
        };
        let (repository, tag) = split_image(pod.image());
        json!({
            "imageRepository": repository.filter(|_| repository != split_image(node.api_server.image()).0),
            "imageTag": image_tag.or(tag),
            "dataDir": pod.file("data-dir").filter(|directory| directory != ETCD_DATA),
            "extraArgs": arguments,
            "extraEnvs": flags::variables(Component::Etcd, pod, &node.identity()),
        })
    }

    /// The address and name of the member from which the flags were read.
    pub fn identity_of_a_member(&self, node: &ControlPlane) -> flags::ThisNode {
        let url = clients::kubeadm::flags::last(&self.flags, "advertise-client-urls");
        let address = url.and_then(|urls| urls.split(',').next()?.parse::<Endpoint>().ok()?.address());
        flags::ThisNode { address: address.or(node.address()), ..node.identity() }
    }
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
