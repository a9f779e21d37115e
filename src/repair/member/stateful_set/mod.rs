//! A member that runs in a StatefulSet. The journal is an annotation on it, so that any workstation
//! or Job can resume the replacement.

mod access;
mod container;
mod execute;
mod new_journal;
mod observe;

use anyhow::{Context, Result, bail, ensure};
use clients::etcd::{Cluster, CredentialFlags, Endpoint, View};
use clients::kube::{self, Access, Client, Resource};
use container::Container;
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use planner::member::journal::{Owner, SavedSet};
use planner::member::{HostState, Journal, Observation, ReplaceReason, Step};
use planner::refusal::Refusal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Options;
use super::host::Host;
use crate::output::report::Report;
use crate::repair::access::fall_back_to_admin_conf;

const JOURNAL_ANNOTATION: &str = "etcd-handoff/member-replace";

pub struct Set<'a> {
    client: Client,
    namespace: String,
    name: String,
    options: &'a Options,
    /// The StatefulSet when this run began. It stays untyped, since parts of it are written back.
    original: Value,
    metadata: ObjectMeta,
    spec: StatefulSetSpec,
}

impl<'a> Set<'a> {
    /// `path` is `NAMESPACE/NAME`, or a name in the context's namespace.
    pub async fn open(path: &str, options: &'a Options) -> Result<Self> {
        let mut kubeconfig = options.kubeconfig.clone();
        // The members that --endpoints names may run in another cluster.
        if options.endpoints.is_empty() {
            fall_back_to_admin_conf(&mut kubeconfig);
        }
        let access = Access::find(&kubeconfig)?;
        let (namespace, name) = path.split_once('/').unwrap_or((&access.namespace, path));
        let (namespace, name) = (namespace.into(), name.into());
        let (original, metadata, spec) = Default::default();
        let set = Self { client: Client::new(access), namespace, name, options, original, metadata, spec };
        let original = set.current().await?;
        let StatefulSet { metadata, spec, .. } = kube::read(&original)?;
        Ok(Self { original, metadata, spec: spec.unwrap_or_default(), ..set })
    }

    async fn current(&self) -> Result<Value> {
        let fix = "give --statefulset as NAMESPACE/NAME, with the kubeconfig of the cluster that hosts it";
        let missing =
            || Refusal::new(ReplaceReason::WrongPlace, format!("there is no StatefulSet {self}"), fix);
        Ok(self.client.get(&self.address()).await?.ok_or_else(missing)?)
    }

    async fn patch(&self, patch: Value) -> Result<()> {
        self.client.patch(&self.address(), &patch).await.map(drop)
    }

    async fn get<T: DeserializeOwned>(&self, plural: &str, name: &str) -> Result<Option<T>> {
        self.client.get_as(&self.core_object(plural, name)).await
    }

    /// The metadata of each claim; `None` where it does not exist.
    async fn claims(&self, names: &[String]) -> Result<Vec<Option<ObjectMeta>>> {
        let claims =
            names.iter().map(|name| self.get::<PersistentVolumeClaim>("persistentvolumeclaims", name));
        Ok(futures::future::try_join_all(claims).await?.into_iter().map(|it| Some(it?.metadata)).collect())
    }

    async fn claim_uids(&self, names: &[String]) -> Result<Vec<String>> {
        Ok(self.claims(names).await?.into_iter().filter_map(|claim| claim?.uid).collect())
    }

    fn container(&self) -> Result<Container> {
        let found = Container::find(&self.original["spec"]["template"], self.options.container.as_deref())?;
        let fix = "name its container with --container";
        Ok(found.ok_or_else(|| self.unsupported("is in none of the containers that were looked at", fix))?)
    }

    fn unsupported(&self, observed: &str, fix: &str) -> Refusal {
        Refusal::new(ReplaceReason::UnsupportedPod, format!("etcd in {self} {observed}"), fix)
    }

    fn pod_names(&self) -> Vec<String> {
        let first = self.spec.ordinals.as_ref().and_then(|ordinals| ordinals.start).unwrap_or(0);
        (first..first + self.spec.replicas.unwrap_or(1))
            .map(|ordinal| format!("{}-{ordinal}", self.name))
            .collect()
    }

    fn address(&self) -> Resource {
        Resource::new("apps/v1", "statefulsets").within(&self.namespace).named(&self.name)
    }

    fn core_object(&self, plural: &str, name: &str) -> Resource {
        Resource::new("v1", plural).within(&self.namespace).named(name)
    }
}

impl Host for Set<'_> {
    fn journal(&self) -> Result<Option<Journal>> {
        let place = format!("the annotation {JOURNAL_ANNOTATION} of the StatefulSet {self}");
        journal_in(&self.metadata).map(|json| Journal::decode(json.as_bytes(), &place)).transpose()
    }

    async fn connect(
        &self,
        given: Vec<Endpoint>,
        credentials: &CredentialFlags,
        _: Option<&Journal>,
    ) -> Result<Cluster> {
        self.etcd(given, credentials).await
    }

    async fn new_journal(&self, member: &str, view: &View) -> Result<Journal> {
        self.journal_for(member, view).await
    }

    async fn observe(&self, journal: &Journal, _: &mut Cluster) -> Result<HostState> {
        self.state(saved(journal)?).await.map(HostState::StatefulSet)
    }

    async fn execute(&self, step: Step, journal: &mut Journal, _: &Observation, _: &Report) -> Result<()> {
        let Step::StatefulSet(step) = step else { bail!("{} is no step for a StatefulSet", step.name()) };
        self.take_step(step, journal).await
    }

    /// Saves the journal only if the StatefulSet is unchanged, so one of two concurrent runs fails here.
    async fn begin(&self, journal: &Journal) -> Result<()> {
        let now = self.current().await?;
        let StatefulSet { metadata, .. } = kube::read(&now)?;
        ensure!(
            now["spec"] == self.original["spec"] && journal_in(&metadata).is_none(),
            "someone else has just changed the StatefulSet {self}; run this again"
        );
        let annotations = json!({JOURNAL_ANNOTATION: serde_json::to_string(journal)?});
        self.patch(
            json!({"metadata": {"resourceVersion": metadata.resource_version, "annotations": annotations}}),
        )
        .await
    }

    async fn save(&self, journal: Option<&Journal>) -> Result<()> {
        let annotations = json!({JOURNAL_ANNOTATION: journal.map(serde_json::to_string).transpose()?});
        self.patch(json!({"metadata": {"annotations": annotations}})).await
    }

    async fn left_behind(&self, journal: &Journal) -> Vec<String> {
        let Ok(saved) = saved(journal) else { return Vec::new() };
        let state = self.state(saved).await.ok();
        let mut lines = Vec::new();
        if !saved.has_launcher && state.as_ref().is_none_or(|state| state.on_delete.is_ours()) {
            lines.push(format!(
                "The StatefulSet {self} stays on OnDelete until then: a rollout could restart a healthy member while {} is down.",
                saved.pod
            ));
        }
        let is_paused = state.is_none_or(|state| state.owner_pause.is_some_and(|pause| pause.is_ours()));
        if let Some(Owner { name, .. }) = saved.owner.as_ref().filter(|_| is_paused) {
            lines.push(format!(
                "The Cluster {name} stays paused (spec.pause), since its controller would start such a rollout."
            ));
        }
        lines
    }
}

impl std::fmt::Display for Set<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

fn journal_in(metadata: &ObjectMeta) -> Option<&String> {
    metadata.annotations.as_ref()?.get(JOURNAL_ANNOTATION)
}

fn saved(journal: &Journal) -> Result<&SavedSet> {
    journal.stateful_set.as_ref().context("the journal is not a StatefulSet's")
}

fn owner_address(owner: &Owner) -> Resource {
    Resource::new(&owner.api_version, "clusters").named(&owner.name)
}
