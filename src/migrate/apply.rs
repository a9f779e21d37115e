//! Applies a template to the management cluster, as `kubectl apply` would.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clients::crash_point;
use clients::kube::discovery::{ApiResource, resources_in};
use clients::kube::{Request, Resource, name_of};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::capi::gate::health_checks;
use crate::capi::gate::management::Management;
use crate::capi::gate::retrying::with_retries;
use crate::capi::template::provider_secrets::holds_a_secret;
use crate::capi::template::tree::value_at;

/// kubectl, Argo CD and Flux all take over the fields of this manager, and remove those that leave the file.
const MANAGER: &str = "kubectl";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// An object's annotations may have 256 KiB in all.
const LONGEST_ANNOTATION: usize = 200_000;

pub struct Applier<'a> {
    management: &'a Management,
    /// The Cluster is the last, since it sets the others in motion.
    objects: Vec<(Resource, Value)>,
}

impl<'a> Applier<'a> {
    /// Fails if the management cluster lacks one of the kinds.
    pub async fn of(management: &'a Management, mut objects: Vec<Value>) -> Result<Self> {
        objects.sort_by_key(|it| (it["kind"] == "Cluster", it["kind"] != "Namespace"));
        let mut served = BTreeMap::<String, Vec<ApiResource>>::new();
        let mut addressed = Vec::new();
        for mut object in objects {
            let api_version = object["apiVersion"].as_str().unwrap_or_default().to_owned();
            if !served.contains_key(&api_version) {
                let (group, version) = api_version.rsplit_once('/').unwrap_or(("", &api_version));
                let found =
                    with_retries(async || resources_in(&management.client.0, group, version).await).await?;
                served.insert(api_version.clone(), found);
            }
            let resource = served[&api_version].iter().find(|it| object["kind"] == it.kind).with_context(|| {
                format!(
                    "the management cluster has no kind {} in {api_version}\n  fix: install its provider with `clusterctl init`",
                    object["kind"]
                )
            })?;
            let mut collection = resource.collection();
            if resource.is_namespaced {
                let namespace = object["metadata"]["namespace"].as_str().unwrap_or(&management.namespace);
                collection = collection.within(namespace);
            }
            let whole = object.to_string();
            if !holds_a_secret(&object) && whole.len() < LONGEST_ANNOTATION {
                *value_at(&mut object, &["metadata", "annotations", LAST_APPLIED]) = json!(whole);
            }
            health_checks::pause(&mut object);
            addressed.push((collection.named(name_of(&object)), object));
        }
        Ok(Self { management, objects: addressed })
    }

    /// Lets the API server and its webhooks judge each object.
    pub async fn try_out(&self) -> Result<()> {
        try_join_all(self.objects.iter().map(|it| self.send(it, Request::dry_run))).await.map(drop)
    }

    pub async fn apply(&self) -> Result<()> {
        for object in &self.objects {
            self.send(object, |request| request).await?;
            crash_point::after("apply-object");
        }
        crash_point::after("apply");
        Ok(())
    }

    async fn send(&self, (address, object): &(Resource, Value), amend: fn(Request) -> Request) -> Result<()> {
        let request = amend(Request::apply(address, object, MANAGER)).query(&[("fieldValidation", "Strict")]);
        let sent = with_retries(async || self.management.client.0.send(request.clone()).await).await;
        let kind = object["kind"].as_str().unwrap_or_default();
        sent.map(drop)
            .with_context(|| format!("the management cluster does not take the {kind} {}", name_of(object)))
    }
}
