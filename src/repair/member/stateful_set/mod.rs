//! A member that runs in a StatefulSet. The journal is an annotation on it, so that any workstation
//! or Job can resume the replacement.

mod access;
mod container;
mod draft;
mod observe;

use anyhow::{Context, Result, ensure};
use container::Container;
use serde_json::{Value, json};

use super::journal::{Journal, Owner, SavedSet};
use super::options::SetOptions;
use super::plan::SetStep;
use super::plan::checks::ReplaceReason;
use crate::kube;
use crate::kube::{Client, Resource};
use crate::refusal::Refusal;

const JOURNAL_ANNOTATION: &str = "etcd-handoff/member-replace";

pub struct StatefulSet {
    client: Client,
    options: SetOptions,
    /// As it was when this run began.
    found: Value,
}

impl StatefulSet {
    pub async fn open(options: &SetOptions) -> Result<Self> {
        let mut set = Self {
            client: Client::new(options.access.clone()),
            options: options.clone(),
            found: Value::Null,
        };
        set.found = set.current().await?;
        Ok(set)
    }

    pub fn journal(&self) -> Result<Option<Journal>> {
        let annotation = self.found["metadata"]["annotations"][JOURNAL_ANNOTATION].as_str();
        let place = format!("the annotation {JOURNAL_ANNOTATION} of the StatefulSet {self}");
        annotation.map(|json| Journal::decode(json.as_bytes(), &place)).transpose()
    }

    /// Of two runs that begin together, one fails here.
    pub async fn begin(&self, journal: &Journal) -> Result<()> {
        let now = self.current().await?;
        ensure!(
            now["spec"] == self.found["spec"] && now["metadata"]["annotations"][JOURNAL_ANNOTATION].is_null(),
            "someone else has just changed the StatefulSet {self}; run this again"
        );
        let annotations = json!({JOURNAL_ANNOTATION: serde_json::to_string(journal)?});
        let patch = json!({"metadata": {"resourceVersion": now["metadata"]["resourceVersion"], "annotations": annotations}});
        self.client.patch(&self.address(), &patch).await.map(drop)
    }

    pub async fn save(&self, journal: Option<&Journal>) -> Result<()> {
        let annotations = json!({JOURNAL_ANNOTATION: journal.map(serde_json::to_string).transpose()?});
        self.client.patch(&self.address(), &json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    pub async fn execute(&self, step: SetStep, journal: &mut Journal) -> Result<()> {
        let saved = saved(journal)?.clone();
        match step {
            SetStep::PauseOwner => self.set_pause(&saved, |_| true.into()).await,
            SetStep::ResumeOwner => self.set_pause(&saved, |owner| owner.pause.clone()).await,
            SetStep::HoldUpdates => {
                self.set_strategy(json!({"type": "OnDelete", "rollingUpdate": null})).await
            }
            SetStep::ResumeUpdates => self.set_strategy(saved.update_strategy).await,
            SetStep::EditTemplate => self.set_start(&saved, |container| container.joining()).await,
            SetStep::RestoreTemplate => self.set_start(&saved, |_| saved.start.clone()).await,
            SetStep::CondemnClaims => {
                let old_claims = self.claim_uids(&saved.claims).await?;
                let mut updated = journal.clone();
                updated.stateful_set = Some(SavedSet { old_claims, ..saved });
                self.save(Some(&updated)).await.map(|()| *journal = updated)
            }
            SetStep::DeleteClaims => {
                for claim in self.claims(&saved.claims).await?.iter().flatten() {
                    if saved.old_claims.iter().any(|uid| uid == kube::uid_of(claim)) {
                        let address = self.collection("persistentvolumeclaims").named(kube::name_of(claim));
                        self.client.delete(&address, Some(kube::uid_of(claim))).await?;
                    }
                }
                Ok(())
            }
            SetStep::DeletePod | SetStep::RestartLearner => {
                self.client.delete(&self.collection("pods").named(&saved.pod), None).await.map(drop)
            }
        }
    }

    async fn set_pause(&self, saved: &SavedSet, pause: impl Fn(&Owner) -> Value) -> Result<()> {
        let owner = saved.owner.as_ref().context("the journal names no owner")?;
        self.client.patch(&owner_address(owner), &json!({"spec": {"pause": pause(owner)}})).await.map(drop)
    }

    async fn set_strategy(&self, strategy: Value) -> Result<()> {
        self.client.patch(&self.address(), &json!({"spec": {"updateStrategy": strategy}})).await.map(drop)
    }

    /// The same write sets `OnDelete`, so that nobody can change the strategy back in between.
    async fn set_start(&self, saved: &SavedSet, start: impl Fn(Container) -> Value) -> Result<()> {
        let set = self.current().await?;
        let mut containers = kube::items(&set["spec"]["template"]["spec"]["containers"]).to_vec();
        for container in containers.iter_mut().filter(|container| container["name"] == *saved.container) {
            let start = start(Container(container));
            start
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(field, value)| container[field] = value.clone());
        }
        let patch = json!({
            "metadata": {"resourceVersion": set["metadata"]["resourceVersion"]},
            "spec": {
                "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
                "template": {"spec": {"containers": containers}},
            },
        });
        self.client.patch(&self.address(), &patch).await.map(drop)
    }

    async fn current(&self) -> Result<Value> {
        let fix = "give --statefulset as NAMESPACE/NAME, with the kubeconfig of the cluster that hosts it";
        let missing =
            || Refusal::new(ReplaceReason::WrongPlace, format!("there is no StatefulSet {self}"), fix);
        Ok(self.client.get(&self.address()).await?.ok_or_else(missing)?)
    }

    async fn claims(&self, names: &[String]) -> Result<Vec<Option<Value>>> {
        let claims = self.collection("persistentvolumeclaims");
        futures::future::try_join_all(
            names.iter().map(async |name| self.client.get(&claims.named(name)).await),
        )
        .await
    }

    async fn claim_uids(&self, names: &[String]) -> Result<Vec<String>> {
        Ok(self.claims(names).await?.iter().flatten().map(|claim| kube::uid_of(claim).into()).collect())
    }

    fn container(&self) -> Result<Container<'_>, Refusal> {
        let found =
            Container::find(&self.found["spec"]["template"]["spec"], self.options.container.as_deref());
        found.ok_or_else(|| {
            self.unsupported(
                "is in none of the containers that were looked at",
                "name its container with --container",
            )
        })
    }

    fn unsupported(&self, observed: &str, fix: &str) -> Refusal {
        Refusal::new(ReplaceReason::UnsupportedPod, format!("etcd in {self} {observed}"), fix)
    }

    fn pod_names(&self) -> Vec<String> {
        let spec = &self.found["spec"];
        let first = spec["ordinals"]["start"].as_u64().unwrap_or(0);
        (first..first + spec["replicas"].as_u64().unwrap_or(1))
            .map(|ordinal| format!("{}-{ordinal}", self.options.name))
            .collect()
    }

    fn address(&self) -> Resource {
        Resource::new("apps/v1", "statefulsets").within(&self.options.namespace).named(&self.options.name)
    }

    fn collection(&self, plural: &str) -> Resource {
        Resource::new("v1", plural).within(&self.options.namespace)
    }
}

impl std::fmt::Display for StatefulSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.options.namespace, self.options.name)
    }
}

fn saved(journal: &Journal) -> Result<&SavedSet> {
    journal.stateful_set.as_ref().context("the journal is not a StatefulSet's")
}

fn owner_address(owner: &Owner) -> Resource {
    Resource::new(&owner.api_version, "clusters").named(&owner.name)
}
