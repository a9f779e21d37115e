//! The rights of the Job that `generate job` prints, as its pod sees to them.
//!
//! Cluster API makes up the names of the Machines and of their Secrets, so no Role can list them beforehand.
//! The pod adds each name to a second Role when it needs it, and an admission policy allows only this
//! Cluster's names. At its end the pod deletes both RoleBindings.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use http::StatusCode;
use serde_json::{Value, json};

use super::patience::{PatientClient, patiently};
use super::refusals::GateReason;
use crate::kube::{ApiError, Request, Resource, items, uid_of};
use crate::progress::Wait;
use crate::refusal::Refusal;

pub const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
/// An API server learns of a new rule or policy from its cache.
const TAKES_EFFECT_WITHIN: Duration = Duration::from_secs(10);

/// The name of the second Role, and of its RoleBinding.
pub fn grants_of(job: &str) -> String {
    format!("{job}-grants")
}

pub struct JobRights {
    pub client: PatientClient,
    pub namespace: String,
    pub job: String,
}

impl JobRights {
    /// Makes the RoleBindings go when the Job is deleted, and proves that the policy is in force.
    pub async fn begin(&self) -> Result<()> {
        let address = Resource::new("batch/v1", "jobs").within(&self.namespace).named(&self.job);
        let job = self.client.get(&address).await?.with_context(|| format!("{address} is missing"))?;
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": self.job, "uid": uid_of(&job)});
        for binding in self.bindings() {
            match self.client.patch(&binding, &json!({"metadata": {"ownerReferences": [owner]}})).await {
                // With --whole-namespace there is only one.
                Err(error) if ApiError::status_of(&error) == Some(StatusCode::NOT_FOUND) => {}
                outcome => outcome?,
            }
        }
        let mut wait = Wait::up_to(TAKES_EFFECT_WITHIN);
        while patiently(async || self.could_grant_any_secret().await).await? {
            wait.pause("the Job's admission policy to take effect")
                .await
                .map_err(|_| self.policy_missing())?;
        }
        Ok(())
    }

    pub async fn end(&self) -> Result<()> {
        for binding in self.bindings() {
            match patiently(async || self.client.0.delete(&binding, None).await).await {
                // Only the answer to the last deletion was lost.
                Err(error) if is_forbidden(&error) => {}
                outcome => _ = outcome.context("cannot end the Job's rights")?,
            }
        }
        tracing::info!("deleted the Job's RoleBindings");
        Ok(())
    }

    /// Makes `request`, which applies `verb` to `object`, and first gets the right to it if that is lacking.
    pub async fn with_right<T>(
        &self,
        verb: &str,
        object: &Resource,
        request: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        match request().await {
            Err(error) if is_forbidden(&error) => self.grant(verb, object).await?,
            outcome => return outcome,
        }
        let mut wait = Wait::up_to(TAKES_EFFECT_WITHIN);
        loop {
            match request().await {
                Err(error) if is_forbidden(&error) => {
                    wait.pause(format_args!("the right to {verb} {object}")).await.or(Err(error))?
                }
                outcome => return outcome,
            }
        }
    }

    /// The names in this collection that the Job has asked for, also in an earlier pod.
    pub async fn granted_names(&self, plural: &str) -> Result<BTreeSet<String>> {
        let role = self.client.get(&self.role()).await?.unwrap_or_default();
        let rules = items(&role["rules"]).iter().filter(|rule| rule["resources"][0] == plural);
        Ok(rules.filter_map(|rule| rule["resourceNames"][0].as_str().map(Into::into)).collect())
    }

    async fn grant(&self, verb: &str, object: &Resource) -> Result<()> {
        let (group, plural, name) =
            object.parts_of_object().with_context(|| format!("{object} is no object"))?;
        let rule =
            json!({"apiGroups": [group], "resources": [plural], "resourceNames": [name], "verbs": [verb]});
        let add = async || {
            let role = self
                .client
                .0
                .get(&self.role())
                .await?
                .with_context(|| format!("{} is missing", self.role()))?;
            let others = items(&role["rules"]).iter().filter(|other| **other != rule);
            let metadata = json!({"resourceVersion": role["metadata"]["resourceVersion"]});
            let rules = Value::from_iter(others.chain([&rule]).cloned());
            self.client.0.patch(&self.role(), &json!({"metadata": metadata, "rules": rules})).await
        };
        patiently(add).await.map(drop).with_context(|| format!("the Job may not {verb} {object}"))
    }

    /// A dry run, which changes nothing.
    async fn could_grant_any_secret(&self) -> Result<bool> {
        let patch = json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]});
        match self.client.0.send(Request::merge_patch(&self.role(), &patch).dry_run()).await {
            Err(error) if is_forbidden(&error) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    fn policy_missing(&self) -> Refusal {
        let observed = format!(
            "no admission policy keeps the Job {} from the other clusters in {}",
            self.job, self.namespace
        );
        let fix = "delete the Job, and apply all that `generate job` prints, as a cluster administrator. Before Kubernetes \
                   1.30, give the Cluster its own namespace, and add --whole-namespace to `generate job`";
        Refusal::new(GateReason::PolicyMissing, observed, fix)
    }

    fn rbac(&self, plural: &str, name: &str) -> Resource {
        Resource::new(&format!("{RBAC_GROUP}/v1"), plural).within(&self.namespace).named(name)
    }

    fn role(&self) -> Resource {
        self.rbac("roles", &grants_of(&self.job))
    }

    /// The last one carries the right to delete both.
    fn bindings(&self) -> [Resource; 2] {
        [&grants_of(&self.job), &self.job].map(|name| self.rbac("rolebindings", name))
    }
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    ApiError::status_of(error) == Some(StatusCode::FORBIDDEN)
}
