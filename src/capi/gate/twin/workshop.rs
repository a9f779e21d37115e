//! Reads what a twin is made from, and creates and discards its objects.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::blueprint::{machine_kind, picked};
use super::placement::NAME_CHARACTERS;
use crate::capi::gate::job_rights::is_forbidden;
use crate::capi::gate::machine::CONTROL_PLANE_LABEL;
use crate::capi::gate::management::Management;
use crate::capi::gate::patience::patiently;
use crate::capi::gate::sight::{Materials, Objects};
use crate::capi::gate::step::Part;
use crate::capi::{CLUSTER_GROUP, CLUSTER_NAME_LABEL, machine_template_reference};
use crate::kube::{Resource, discovery, items, name_of, uid_of};
use crate::{crash_point, random};

pub const BOOTSTRAP_GROUP: &str = "bootstrap.cluster.x-k8s.io";

pub struct Workshop<'a>(pub &'a Management);

impl Workshop<'_> {
    pub async fn materials(&self, objects: &Objects) -> Result<Materials> {
        let reference = machine_template_reference(&objects.control_plane);
        let (templates, infrastructure) = self.provider_collections(reference).await?;
        let address = templates.named(reference["name"].as_str().unwrap_or_default());
        let template = self.0.get_own(&address).await?.with_context(|| format!("{address} is missing"))?;

        let configs = self.control_plane_configs(objects).await?;
        let character =
            |byte: u8| char::from(NAME_CHARACTERS.as_bytes()[usize::from(byte) % NAME_CHARACTERS.len()]);
        let random = random::bytes::<5>()?.into_iter().map(character).collect();
        Ok(Materials { configs, template, infrastructure, random })
    }

    /// A list would show the Job other clusters' join tokens. It reads the oldest Machine's, and those it has made.
    async fn control_plane_configs(&self, objects: &Objects) -> Result<Vec<Value>> {
        let selector = format!("{CLUSTER_NAME_LABEL}={},{CONTROL_PLANE_LABEL}", name_of(&objects.cluster));
        let job = match (
            self.0.client().list(&self.configs(), &[("labelSelector", &selector)]).await,
            self.0.job(),
        ) {
            (Err(error), Some(job)) if is_forbidden(&error) => job,
            (listed, _) => return listed,
        };
        let (mut names, mut configs) = (job.granted_names("kubeadmconfigs").await?, Vec::new());
        let oldest = objects.machines.first().map(|it| &it.0["spec"]["bootstrap"]["configRef"]["name"]);
        names.extend(oldest.and_then(Value::as_str).map(String::from));
        for name in names {
            configs.extend(self.0.get_own(&self.configs().named(&name)).await?);
        }
        Ok(configs)
    }

    /// Those of the provider's templates and of its machines. A v1beta2 reference names no version.
    async fn provider_collections(&self, reference: &Value) -> Result<(Resource, Resource)> {
        let client = self.0.client();
        let kind = reference["kind"].as_str().unwrap_or_default();
        let (group, given) = match reference["apiVersion"].as_str().and_then(|it| it.split_once('/')) {
            Some((group, version)) => (group, Some(version)),
            None => (reference["apiGroup"].as_str().unwrap_or_default(), None),
        };
        let served = client.get(&Resource::path("/apis").named(group)).await?.unwrap_or_default();
        // Providers share a group, so its preferred version may not have this kind.
        let served = items(&served["versions"]).iter().filter_map(|it| it["version"].as_str());
        for version in given.into_iter().chain(served) {
            let resources =
                patiently(async || discovery::resources_in(&client.0, group, version).await).await?;
            let find = |kind: &str| {
                let found = resources.iter().find(|resource| resource.kind == kind);
                found.map(|resource| resource.collection().within(self.0.namespace()))
            };
            if let Some(both) = find(kind).zip(find(machine_kind(kind))) {
                return Ok(both);
            }
        }
        bail!("the management cluster does not serve {kind} and {} in {group}", machine_kind(kind))
    }

    fn configs(&self) -> Resource {
        self.0.collection(BOOTSTRAP_GROUP, "kubeadmconfigs")
    }

    pub async fn create(&self, part: &Part, object: &Value) -> Result<()> {
        let client = self.0.client();
        let mut object = object.clone();
        let (collection, point) = match part {
            Part::Config => {
                // This read puts the name into the Job's Role, where its next round finds it.
                if self.0.job().is_some() {
                    self.0.get_own(&self.configs().named(name_of(&object))).await?;
                }
                (self.configs(), "create-twin-config")
            }
            Part::BootstrapData { copied_from } => {
                let source = self.0.get_own(&self.0.secrets().named(copied_from)).await?;
                let source = source.with_context(|| format!("the Secret {copied_from} is missing"))?;
                object["data"] = picked(&source["data"], &["value", "format"]);
                (self.0.secrets(), "create-twin-secret")
            }
            Part::Infrastructure(collection) => (collection.clone(), "create-twin-infrastructure"),
            Part::Machine => (self.0.collection(CLUSTER_GROUP, "machines"), "create-twin-machine"),
        };
        client.create_unless_present(&collection, &object).await?;
        crash_point::after(point);
        Ok(())
    }

    /// The KubeadmConfig goes last, since it is how a rerun finds the others.
    pub async fn discard(&self, config: &Value, infrastructure: &Resource) -> Result<()> {
        let name = name_of(config);
        if let Some(machine) = self.0.get_own(&infrastructure.named(name)).await? {
            self.0.delete_own(&infrastructure.named(name), uid_of(&machine)).await?;
            crash_point::after("discard-twin-part");
        }
        if let Some(secret) = self.0.get_own(&self.0.secrets().named(name)).await? {
            match self.0.client().delete(&self.0.secrets().named(name), uid_of(&secret)).await {
                // The Job may delete no Secret but the gate. This one goes with its owner, the KubeadmConfig.
                Err(error) if is_forbidden(&error) => {}
                outcome => outcome?,
            }
            crash_point::after("discard-twin-part");
        }
        self.0.delete_own(&self.configs().named(name), uid_of(config)).await
    }
}
