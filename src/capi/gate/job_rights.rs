//! How the pod of the Job from `generate job` gets its rights, and gives them up.
//!
//! Cluster API generates the names of the Machines and their Secrets, so no Role can list them beforehand. The pod
//! adds each name to a second Role when it needs it, and an admission policy allows only this Cluster's names. When
//! it is done, the pod deletes both RoleBindings.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use clients::kube::{Request, Resource};
use clients::progress::Wait;
use http::StatusCode;
use k8s_openapi::api::rbac::v1::{PolicyRule, Role};
use planner::gate::{Object, Reason};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::management::Management;
use super::retrying::{is_forbidden, tolerate_status, with_retries};

pub const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
/// A new rule or policy takes effect only once it reaches the API server's cache.
const TAKES_EFFECT_WITHIN: Duration = Duration::from_secs(10);

/// The name of the second Role, and of its RoleBinding.
pub fn grants_of(job: &str) -> String {
    format!("{job}-grants")
}

impl Management {
    /// Makes the Job own its RoleBindings, and verifies that the admission policy is in force.
    pub async fn begin_job(&self, job: &str) -> Result<()> {
        let address = Resource::new("batch/v1", "jobs").within(&self.namespace).named(job);
        let found: Object =
            self.client.get(&address).await?.with_context(|| format!("{address} is missing"))?;
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": found.uid()});
        for binding in self.bindings(job) {
            // With --whole-namespace, the second RoleBinding does not exist.
            let patched =
                self.client.patch(&binding, &json!({"metadata": {"ownerReferences": [owner]}})).await;
            tolerate_status(StatusCode::NOT_FOUND, patched)?;
        }

        let any_secret = json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]});
        let dry_run = Request::merge_patch(&self.role(job), &any_secret).dry_run();
        let mut wait = Wait::up_to(TAKES_EFFECT_WITHIN);
        while tolerate_status(
            StatusCode::FORBIDDEN,
            with_retries(async || self.client.0.send(dry_run.clone()).await).await,
        )? {
            wait.pause("the Job's admission policy to take effect").await.or(Err(Reason::PolicyMissing.refuse(
                format!("no admission policy keeps the Job {job} from the other clusters in {}", self.namespace),
                "delete the Job, and apply all that `generate job` prints, as a cluster administrator. Before Kubernetes \
                 1.30, give the Cluster its own namespace, and add --whole-namespace to `generate job`",
            )))?;
        }
        Ok(())
    }

    pub async fn end_job(&self, job: &str) -> Result<()> {
        for binding in self.bindings(job) {
            // If the last deletion succeeded but its response was lost, the retry is forbidden.
            let deleted = with_retries(async || self.client.0.delete(&binding, None).await).await;
            tolerate_status(StatusCode::FORBIDDEN, deleted).context("cannot end the Job's rights")?;
        }
        tracing::info!("deleted the Job's RoleBindings");
        Ok(())
    }

    /// `get_own`, `patch_own` and `delete_own` add the object's name to the Job's Role if access is forbidden.
    pub async fn get_own<T: DeserializeOwned>(&self, object: &Resource) -> Result<Option<T>> {
        self.with_right("get", object, async || self.client.get(object).await).await
    }

    pub async fn patch_own(&self, object: &Resource, patch: &Value) -> Result<()> {
        self.with_right("patch", object, async || self.client.patch(object, patch).await).await
    }

    pub async fn delete_own(&self, object: &Resource, uid: &str) -> Result<()> {
        self.with_right("delete", object, async || self.client.delete(object, uid).await).await
    }

    async fn with_right<T>(
        &self,
        verb: &str,
        object: &Resource,
        request: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        match (request().await, &self.job) {
            (Err(error), Some(job)) if is_forbidden(&error) => {
                with_retries(async || self.grant(job, verb, object).await)
                    .await
                    .with_context(|| format!("the Job may not {verb} {object}"))?
            }
            (outcome, _) => return outcome,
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

    async fn grant(&self, job: &str, verb: &str, object: &Resource) -> Result<()> {
        let (group, plural, name) =
            object.parts_of_object().with_context(|| format!("{object} is no object"))?;
        let [api_groups, resources, resource_names] = [group, plural, name].map(|it| Some(vec![it.into()]));
        let rule = PolicyRule {
            api_groups,
            resources,
            resource_names,
            verbs: vec![verb.into()],
            non_resource_urls: None,
        };
        let address = self.role(job);
        let role: Role = self.client.get(&address).await?.with_context(|| format!("{address} is missing"))?;
        let rules: Vec<_> =
            role.rules.iter().flatten().filter(|other| **other != rule).chain([&rule]).collect();
        let patch = json!({"metadata": {"resourceVersion": role.metadata.resource_version}, "rules": rules});
        self.client.0.patch(&address, &patch).await.map(drop)
    }

    /// The names of this resource that the Job has added to its Role, including those from an earlier pod.
    pub async fn granted_names(&self, job: &str, plural: &str) -> Result<BTreeSet<String>> {
        let role: Role = self.client.get(&self.role(job)).await?.unwrap_or_default();
        let rules =
            role.rules.into_iter().flatten().filter(|rule| rule.resources == Some(vec![plural.into()]));
        Ok(rules.filter_map(|rule| rule.resource_names).flatten().collect())
    }

    fn rbac(&self, plural: &str) -> Resource {
        Resource::new(&format!("{RBAC_GROUP}/v1"), plural).within(&self.namespace)
    }

    fn role(&self, job: &str) -> Resource {
        self.rbac("roles").named(&grants_of(job))
    }

    /// In the order of deletion: the second RoleBinding grants the right to delete both.
    fn bindings(&self, job: &str) -> [Resource; 2] {
        [&grants_of(job), job].map(|name| self.rbac("rolebindings").named(name))
    }
}
