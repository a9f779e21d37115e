//! Reads a few kinds of Kubernetes object straight from etcd, since no API server may be in reach.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clients::etcd::scan::{KeyRange, Scan};
use clients::etcd::stored::{self, Encryption};
use clients::etcd::{AnyMember, Connection};
use clients::kube::{self, Request, Resource};
use clients::kubeadm::flags::{self, Flags};
use etcd_client::GetOptions;
use planner::handoff::model::Check;
use prost::Message;
use serde::de::DeserializeOwned;

use super::api_list;

/// The prefix of the annotations that Cluster API puts on the Node of a Machine.
pub const CLUSTER_API_ANNOTATIONS: &str = "cluster.x-k8s.io/";

pub trait Kind: Message + Default + DeserializeOwned {
    const PLURAL: &str;
    /// Where the API server keeps this kind, below its prefix.
    const DIRECTORY: &str = Self::PLURAL;
}

macro_rules! partial_object {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_attribute:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, prost::Message, serde::Deserialize, serde::Serialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$field_attribute])* pub $field: $type,)* }
    };
}
pub(super) use partial_object;

partial_object!(Metadata {
    #[prost(string, tag = "1")] name: String,
    #[prost(string, tag = "5")] uid: String,
    #[prost(btree_map = "string, string", tag = "11")] labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")] annotations: BTreeMap<String, String>,
});
partial_object!(ConfigMap {
    #[prost(message, required, tag = "1")] metadata: Metadata,
    #[prost(btree_map = "string, string", tag = "2")] data: BTreeMap<String, String>,
});
partial_object!(Node {
    #[prost(message, required, tag = "1")]
    metadata: Metadata,
    #[prost(message, required, tag = "2")]
    spec: NodeSpec,
    #[prost(message, required, tag = "3")]
    status: NodeStatus,
});
partial_object!(NodeSpec {
    #[prost(string, repeated, tag = "7")] #[serde(rename = "podCIDRs")] pod_cidrs: Vec<String>,
});
partial_object!(NodeStatus {
    #[prost(message, repeated, tag = "5")] addresses: Vec<NodeAddress>,
    #[prost(message, required, tag = "7")] node_info: NodeInfo,
});
partial_object!(NodeAddress {
    #[prost(string, tag = "2")]
    address: String,
});
partial_object!(NodeInfo {
    #[prost(string, tag = "7")]
    kubelet_version: String,
});
partial_object!(Pod {
    #[prost(message, required, tag = "2")]
    spec: PodSpec,
});
partial_object!(PodSpec {
    #[prost(message, repeated, tag = "1")] volumes: Vec<Volume>,
    #[prost(message, repeated, tag = "2")] containers: Vec<Container>,
    #[prost(btree_map = "string, string", tag = "7")] node_selector: BTreeMap<String, String>,
    #[prost(string, tag = "10")] node_name: String,
    #[prost(bool, tag = "11")] host_network: bool,
    #[prost(message, required, tag = "18")] affinity: Affinity,
    #[prost(message, repeated, tag = "20")] init_containers: Vec<Container>,
    #[prost(message, repeated, tag = "22")] tolerations: Vec<Toleration>,
    #[prost(message, repeated, tag = "33")] topology_spread_constraints: Vec<Spread>,
});
partial_object!(Volume {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    #[serde(flatten)]
    source: VolumeSource,
});
partial_object!(VolumeSource {
    #[prost(message, optional, tag = "1")] host_path: Option<HostPath>,
    #[prost(message, optional, tag = "10")] persistent_volume_claim: Option<ClaimSource>,
});
partial_object!(HostPath {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(string, tag = "2")]
    r#type: String,
});
partial_object!(ClaimSource {
    #[prost(string, tag = "1")]
    claim_name: String,
});
partial_object!(Toleration {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    operator: String,
    #[prost(string, tag = "3")]
    value: String,
    #[prost(string, tag = "4")]
    effect: String,
});
partial_object!(Spread {
    #[prost(string, tag = "2")]
    topology_key: String,
});
partial_object!(Affinity {
    #[prost(message, required, tag = "1")]
    node_affinity: NodeAffinity,
});
partial_object!(NodeAffinity {
    #[prost(message, required, tag = "1")]
    required_during_scheduling_ignored_during_execution: NodeSelector,
    #[prost(message, repeated, tag = "2")]
    preferred_during_scheduling_ignored_during_execution: Vec<Preference>,
});
partial_object!(Preference {
    #[prost(message, required, tag = "2")]
    preference: SelectorTerm,
});
partial_object!(NodeSelector {
    #[prost(message, repeated, tag = "1")] node_selector_terms: Vec<SelectorTerm>,
});
partial_object!(SelectorTerm {
    #[prost(message, repeated, tag = "1")] match_expressions: Vec<Requirement>,
    #[prost(message, repeated, tag = "2")] match_fields: Vec<Requirement>,
});
partial_object!(Requirement {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    operator: String,
    #[prost(string, repeated, tag = "3")]
    values: Vec<String>,
});
partial_object!(Container {
    #[prost(string, tag = "1")] name: String,
    #[prost(string, tag = "2")] image: String,
    #[prost(string, repeated, tag = "3")] command: Vec<String>,
    #[prost(string, repeated, tag = "4")] args: Vec<String>,
    #[prost(message, repeated, tag = "7")] env: Vec<Variable>,
    #[prost(message, repeated, tag = "9")] volume_mounts: Vec<Mount>,
});
partial_object!(Mount {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bool, tag = "2")]
    read_only: bool,
    #[prost(string, tag = "3")]
    mount_path: String,
});
partial_object!(Variable {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
});
partial_object!(Endpoints {
    #[prost(message, repeated, tag = "2")] subsets: Vec<EndpointSubset>,
});
partial_object!(EndpointSubset {
    #[prost(message, repeated, tag = "1")] addresses: Vec<EndpointAddress>,
    #[prost(message, repeated, tag = "3")] ports: Vec<EndpointPort>,
});
partial_object!(EndpointAddress {
    #[prost(string, tag = "1")]
    ip: String,
});
partial_object!(EndpointPort {
    #[prost(uint32, tag = "2")]
    port: u32,
});

impl Container {
    pub fn flags(&self) -> Flags {
        flags::owned(flags::parse_flags(self.command.iter().chain(&self.args).map(String::as_str)))
    }
}

impl Kind for ConfigMap {
    const PLURAL: &str = "configmaps";
}
impl Kind for Node {
    const PLURAL: &str = "nodes";
    const DIRECTORY: &str = "minions";
}
impl Kind for Pod {
    const PLURAL: &str = "pods";
}
impl Kind for Endpoints {
    const PLURAL: &str = "endpoints";
    const DIRECTORY: &str = "services/endpoints";
}

/// Where a kind of object is, in the API and in etcd.
pub struct Collection {
    pub api_version: &'static str,
    pub plural: &'static str,
    pub directory: &'static str,
}

impl Collection {
    pub fn named(api_version: &'static str, plural: &'static str) -> Self {
        Self { api_version, plural, directory: plural }
    }

    pub fn all(&self) -> Resource {
        Resource::new(self.api_version, self.plural)
    }

    pub fn of<T: Kind>() -> Self {
        Self { api_version: "v1", plural: T::PLURAL, directory: T::DIRECTORY }
    }

    /// `path` is `NAME` or `NAMESPACE/NAME`.
    pub fn address(&self, path: &str) -> Resource {
        let all = self.all();
        path.split_once('/').map_or(all.named(path), |(namespace, name)| all.within(namespace).named(name))
    }
}

#[derive(Clone)]
pub struct Objects {
    pub etcd: Connection,
    pub prefix: String,
    /// The API servers to ask, one after another, for an object that is encrypted at rest.
    pub api_servers: Vec<kube::Client>,
}

impl Objects {
    /// `path` is `NAME` or `NAMESPACE/NAME`.
    pub async fn get<T: Kind>(&self, path: &str) -> Result<Option<T>> {
        self.get_from(&Collection::of::<T>(), path).await
    }

    pub async fn get_from<T: Message + Default + DeserializeOwned>(
        &self,
        collection: &Collection,
        path: &str,
    ) -> Result<Option<T>> {
        let key = format!("{}/{}/{path}", self.prefix, collection.directory);
        let Some(entry) = self.etcd.get(key).await? else { return Ok(None) };
        let Some(encryption) = Encryption::of(entry.value()) else {
            return decode(collection, path, entry.value()).map(Some);
        };
        let address = collection.address(path);
        let object = self.ask(collection, &encryption, |api| api.get(&address)).await?;
        Ok(object.map(serde_json::from_value).transpose()?)
    }

    pub async fn exists(&self, key: &str) -> Result<bool> {
        let options = GetOptions::new().with_count_only();
        Ok(self.etcd.range(format!("{}/{key}", self.prefix), options).await?.count() > 0)
    }

    /// The last parts of the keys that begin with `start`.
    pub async fn names(&self, start: &str) -> Result<Vec<String>> {
        let options = GetOptions::new().with_prefix().with_keys_only();
        let found = self.etcd.range(format!("{}/{start}", self.prefix), options).await?;
        let name =
            |key: &[u8]| String::from_utf8_lossy(key).rsplit('/').next().unwrap_or_default().to_owned();
        Ok(found.kvs().iter().map(|entry| name(entry.key())).collect())
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let slim = |mut node: Node| {
            node.metadata.annotations.retain(|name, _| name.starts_with(CLUSTER_API_ANNOTATIONS));
            node.metadata.labels.retain(|label, _| label.starts_with("node-role."));
            node
        };
        Ok(self.all(&Collection::of::<Node>(), "", slim).await?.into_iter().map(|(_, node)| node).collect())
    }

    /// Each object whose path begins with `start`, reduced by `keep` to save memory, with its path.
    pub async fn all<T: Message + Default + DeserializeOwned, Kept>(
        &self,
        collection: &Collection,
        start: &str,
        keep: impl Fn(T) -> Kept,
    ) -> Result<Vec<(String, Kept)>> {
        let mut kept = Vec::new();
        self.each_below(collection, start, |path, object| kept.push((path.to_owned(), keep(object)))).await?;
        Ok(kept)
    }

    /// Gives `visit` each object whose path begins with `start`. Only one page is asked for at a time.
    pub async fn each_below<T: Message + Default + DeserializeOwned>(
        &self,
        collection: &Collection,
        start: &str,
        mut visit: impl FnMut(&str, T),
    ) -> Result<()> {
        let (etcd, root) =
            (AnyMember::only(&self.etcd).await?, format!("{}/{}/", self.prefix, collection.directory));
        let mut scan = Scan::new(&etcd, KeyRange::under(format!("{root}{start}").as_bytes()), 0);
        while let Some(page) = scan.next_page().await? {
            for entry in page {
                let path = String::from_utf8_lossy(&entry.key()[root.len()..]);
                let Some(encryption) = Encryption::of(entry.value()) else {
                    visit(&path, decode(collection, &path, entry.value())?);
                    continue;
                };
                // The rest is probably encrypted too, and one list is far quicker than a request for each.
                let send = async |request: Request| {
                    self.ask(collection, &encryption, |api| api.send(request.clone())).await
                };
                let visit_the_rest = |listed: &str, object| {
                    if listed.starts_with(start) && listed >= &*path {
                        visit(listed, object);
                    }
                };
                let namespace = start.split_once('/').map(|(namespace, _)| namespace);
                return api_list::each(collection, namespace, send, visit_the_rest).await;
            }
        }
        Ok(())
    }

    /// Asks one API server after another about an encrypted collection.
    async fn ask<'a, T, Answer: Future<Output = Result<T>>>(
        &'a self,
        collection: &Collection,
        encryption: &Encryption,
        request: impl Fn(&'a kube::Client) -> Answer,
    ) -> Result<T> {
        let mut cause = "none is in reach".to_owned();
        for api_server in &self.api_servers {
            match request(api_server).await {
                Ok(answer) => return Ok(answer),
                Err(error) => cause = format!("{error:#}"),
            }
        }
        let observed = format!(
            "{} are encrypted with {encryption}, and no legacy API server gives them: {cause}",
            collection.plural
        );
        Err(Check::Encryption
            .refuse(observed, "open a legacy API server's own address and port to this machine")
            .into())
    }
}

fn decode<T: Message + Default + DeserializeOwned>(
    collection: &Collection,
    path: &str,
    value: &[u8],
) -> Result<T> {
    stored::decode(value).with_context(|| format!("cannot decode {} {path} in etcd", collection.plural))
}
