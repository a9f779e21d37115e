//! The legacy etcd: how to reach it, and the `etcd.local` of a member that can join it.

use anyhow::{Context, Result};
use clients::etcd::{Credentials, Endpoint, View, quota};
use clients::kube::items;
use clients::kubeadm::flags::Flags;
use clients::kubeadm::{Component, ETCD_DATA};
use planner::text;
use planner::version::Version;
use serde_json::{Value, json};

use super::etcd_flags::{self, ENVIRONMENT_FILE};
use super::flags::{Flag, fits_a_template, value_of};
use super::{Baseline, Carried, ControlPlane};
use crate::capi::allowlist::setting::Setting;
use crate::comparison::ExternalEtcd;
use crate::comparison::manifest::flags_by_name;
use crate::handoff::checks::member_names::PEER_HOST_NAMES;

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

    /// The template's `etcd.local`.
    pub fn local(
        &self,
        baseline: &Baseline,
        carried: &Carried,
        image_tag: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Value {
        let node = baseline.node;
        let (repository, running_tag) =
            node.etcd.as_ref().map(|pod| split_image(pod.image())).unwrap_or_default();
        // A tag such as `3.5` may give a new machine another release.
        let tag = image_tag.or(running_tag.filter(|tag| Version::exact(tag).is_some())).map(String::from);
        let tag = tag.unwrap_or_else(|| {
            warnings.push(format!(
                "etcd's imageTag is {}-0, after the running version; if your registry lacks that tag, \
                 name another of the same minor with --etcd-image-tag",
                self.version
            ));
            format!("{}-0", self.version)
        });
        let mut settings = carried.settings_of(Component::Etcd);
        if let Some(member) = self.external(node) {
            // Only an external member's tuning is carried. Its other flags name its own files and addresses.
            let given =
                flags_by_name(member.flags.iter().map(|(name, value)| (name.as_str(), value.as_str())));
            let differing =
                given.into_iter().filter(|(name, values)| carried.usual_etcd_flags.get(name) != Some(values));
            let flags = differing.filter_map(|(name, mut values)| Some(Flag { name, value: values.pop()? }));
            settings.extra_args.extend(flags.filter(|Flag { name, value }| {
                etcd_flags::is_tuning(name)
                    && fits_a_template(Setting::Flag, name, value)
                    && !member.identity.is_in(value)
            }));
        }
        let configured = &baseline.configuration()["etcd"]["local"];
        let required =
            value_of(&self.flags, PEER_HOST_NAMES).and_then(|names| Some(json!(names.split(',').next()?)));
        let required = required.filter(|name| !items(&configured["peerCertSANs"]).contains(name));
        json!({
            "imageRepository": repository.filter(|_| repository != split_image(node.api_server.image()).0),
            "imageTag": tag,
            "dataDir": node.etcd.as_ref().and_then(|pod| pod.file("data-dir")).filter(|directory| directory != ETCD_DATA),
            "extraArgs": settings.extra_args,
            "extraEnvs": settings.extra_envs,
            "serverCertSANs": configured["serverCertSANs"],
            "peerCertSANs": Vec::from_iter(items(&configured["peerCertSANs"]).iter().chain(&required)),
        })
    }

    /// `None` if etcd is stacked.
    pub fn external(&self, node: &ControlPlane) -> Option<ExternalEtcd> {
        node.etcd.is_none().then(|| ExternalEtcd::new(self.flags.clone(), self.is_known))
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
