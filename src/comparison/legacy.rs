//! The static pods of a legacy control plane: from this node's files, or from another node's mirror pods.

use std::path::Path;

use anyhow::Result;
use clients::kube::{Client, Resource, name_of};
use clients::kubeadm::flags::{self, last};
use clients::kubeadm::init_config::InitConfig;
use clients::kubeadm::standard::STATIC_PODS;
use clients::kubeadm::{Component, PKI, StaticPod, standard};
use clients::yaml::Document;
use planner::harm::Flags;
use planner::text::is_listed;
use serde_json::{Value, json};

use super::OtherPod;
use super::identity::Identity;
use super::manifest::flags_by_name;
use super::other_pods::HOLDERS;
use super::settings::PER_NODE;
use crate::capi::legacy::etcd::QUOTA;
use crate::handoff::cluster::api;
use crate::handoff::cluster::legacy::LegacyCluster;
use crate::handoff::cluster::workloads::Workloads;

const MIRROR: &str = "kubernetes.io/config.mirror";
/// Flags of an external member that say nothing about a member that kubeadm makes.
const OF_AN_EXTERNAL_MEMBER: &str =
    "config-file data-dir logger log-outputs proxy *trusted-ca-file unsupported-arch version";

pub struct LegacyPods {
    pub identity: Identity,
    /// Those of kubeadm's four that it runs.
    pub all: Vec<(Component, StaticPod)>,
    pub others: Vec<OtherPod>,
    pub external_etcd: Option<ExternalEtcd>,
    /// Whether its files can be read.
    pub is_this_node: bool,
    /// Whether no more than the flags is known, because no API server was in reach.
    pub has_only_flags: bool,
}

#[derive(Clone)]
pub struct ExternalEtcd {
    /// A member's flags. Unless `is_known`, this has only the quota.
    pub flags: flags::Flags,
    pub is_known: bool,
    pub identity: Identity,
}

impl LegacyPods {
    pub fn of(&self, component: Component) -> Option<&StaticPod> {
        self.all.iter().find(|(it, _)| *it == component).map(|(_, pod)| pod)
    }

    /// Each control plane that has an API server's mirror pod.
    pub async fn mirrored(cluster: &LegacyCluster, workloads: &Workloads) -> Result<Vec<Self>> {
        let of_node = async |node: &str| {
            let whole =
                api::first_answer(&cluster.objects.api_servers, |api| mirror_pods(api, node)).await.ok();
            let has_only_flags = whole.is_none();
            let manifests = whole.unwrap_or_else(|| {
                let stored = workloads.mirror_pods.iter().filter(|pod| pod.node == node);
                stored.map(|pod| with_only(pod.component, &pod.flags)).collect()
            });
            let load = |manifest: Value| StaticPod::new(name_of(&manifest).into(), Document::new(manifest));
            let (mut all, mut others) = (Vec::new(), Vec::new());
            for pod in manifests.into_iter().map(load) {
                let pod = pod?;
                match STATIC_PODS.into_iter().find(|component| component.to_string() == pod.name()) {
                    Some(component) => all.push((component, pod)),
                    None if is_listed(HOLDERS, pod.name()) => {}
                    None => others.push(OtherPod {
                        name: pod.name().into(),
                        path: pod.path.clone(),
                        pod: Some(pod),
                    }),
                }
            }
            let api_server = all.iter().find(|(component, _)| *component == Component::KubeApiserver);
            let address = api_server.and_then(|(_, pod)| pod.flag("advertise-address")?.parse().ok());
            let identity = Identity { address, name: Some(node.into()) };
            anyhow::Ok(Self {
                identity,
                all,
                others,
                external_etcd: None,
                is_this_node: false,
                has_only_flags,
            })
        };
        let reading = cluster.control_planes.iter().map(|node| of_node(&node.metadata.name));
        let mut sides = futures::future::try_join_all(reading).await?;
        sides.retain(|side| side.of(Component::KubeApiserver).is_some());
        Ok(sides)
    }
}

impl ExternalEtcd {
    /// The flags of both sides, without those that only tell each member its own files and addresses.
    pub fn comparable_with(&self, mut new: Flags, config: &InitConfig) -> [Flags; 2] {
        let mut old = flags_by_name(self.flags.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let is_own_file = |path: &String| standard::is_each_machines_own(Path::new(path), PKI.as_ref());
        let is_own = |name: &str| {
            is_listed(PER_NODE, name)
                || is_listed(OF_AN_EXTERNAL_MEMBER, name)
                || new.get(name).into_iter().flatten().any(is_own_file)
        };
        old.retain(|name, _| !is_own(name));
        let is_chosen = |name: &str| config.etcd_arg(name).is_some() && (self.is_known || name == QUOTA);
        new.retain(|name, _| old.contains_key(name) || (is_chosen(name) && !is_listed(PER_NODE, name)));
        [old, new]
    }

    pub fn new(flags: flags::Flags, is_known: bool) -> Self {
        let url = last(&flags, "advertise-client-urls").and_then(|urls| urls.split(',').next());
        let address = url.and_then(|url| url.parse::<clients::etcd::Endpoint>().ok()?.address());
        Self { flags, is_known, identity: Identity { address, name: None } }
    }
}

/// The manifests of a Node's static pods, as far as their mirror pods tell.
async fn mirror_pods(api: Client, node: &str) -> Result<Vec<Value>> {
    // The API server answers this from its cache, which has an index of the pods by Node.
    let query = [("fieldSelector", &*format!("spec.nodeName={node}")), ("resourceVersion", "0")];
    let pods = api.list_only(&Resource::new("v1", "pods"), &query, |pod| manifest_of(pod, node)).await?;
    Ok(pods.into_iter().flatten().collect())
}

/// Takes out what the kubelet adds to a mirror pod.
fn manifest_of(mut pod: Value, node: &str) -> Option<Value> {
    let name = name_of(&pod).strip_suffix(&format!("-{node}"))?.to_owned();
    let mut annotations =
        pod["metadata"]["annotations"].as_object().filter(|it| it.contains_key(MIRROR))?.clone();
    annotations.retain(|name, _| !name.starts_with("kubernetes.io/config."));
    let spec = pod.get_mut("spec")?.as_object_mut()?;
    spec.shift_remove("nodeName");
    if let Some(tolerations) = spec.get_mut("tolerations").and_then(Value::as_array_mut) {
        tolerations.retain(|it| *it != json!({"operator": "Exists", "effect": "NoExecute"}));
    }
    let (namespace, labels) = (&pod["metadata"]["namespace"], &pod["metadata"]["labels"]);
    let metadata =
        json!({"name": name, "namespace": namespace, "labels": labels, "annotations": annotations});
    Some(json!({"metadata": metadata, "spec": pod["spec"]}))
}

fn with_only(component: Component, flags: &flags::Flags) -> Value {
    let command: Vec<_> = flags.iter().map(|(name, value)| format!("--{name}={value}")).collect();
    json!({"metadata": {"name": component.to_string()}, "spec": {"containers": [{"command": command}]}})
}
