//! Reads what a twin is made from, and creates and discards its objects.

use anyhow::{Context, Result, bail};
use clients::kube::{Resource, discovery};
use clients::{crash_point, random};
use http::StatusCode;
use planner::gate::cluster_api::{CONTROL_PLANE_LABEL, KubeadmConfig};
use planner::gate::twin::placement::NAME_CHARACTERS;
use planner::gate::{Id, Object, Objects, Part, TwinSources};
use serde_json::Value;

use super::management::Management;
use super::retrying::{is_forbidden, tolerate_status, with_retries};
use crate::capi::BOOTSTRAP_GROUP;

impl Management {
    pub async fn twin_sources(&self, objects: &Objects) -> Result<TwinSources> {
        let (templates, _) = self.provider_collections(objects).await?;
        let address = templates.named(&objects.control_plane.spec.infrastructure_ref().name);
        let template = self.get_own(&address).await?.with_context(|| format!("{address} is missing"))?;
        let character =
            |byte: u8| char::from(NAME_CHARACTERS.as_bytes()[usize::from(byte) % NAME_CHARACTERS.len()]);
        let random = random::bytes::<5>()?.into_iter().map(character).collect();
        Ok(TwinSources { configs: self.control_plane_configs(objects).await?, template, random })
    }

    /// The Job may not list KubeadmConfigs, which hold other clusters' join tokens. It reads the oldest Machine's,
    /// and those that it has created, by name.
    async fn control_plane_configs(&self, objects: &Objects) -> Result<Vec<KubeadmConfig>> {
        let selector = self.among_its_own(CONTROL_PLANE_LABEL);
        let job = match (self.client.list(&self.configs(), &[("labelSelector", &selector)]).await, &self.job)
        {
            (Err(error), Some(job)) if is_forbidden(&error) => job,
            (listed, _) => return listed,
        };
        let (mut names, mut configs) = (self.granted_names(job, "kubeadmconfigs").await?, Vec::new());
        names.extend(objects.machines.first().map(|oldest| oldest.spec.bootstrap.config_ref.name.clone()));
        for name in names.iter().filter(|name| !name.is_empty()) {
            configs.extend(self.get_own(&self.configs().named(name)).await?);
        }
        Ok(configs)
    }

    /// The API collections of the provider's machine templates and of its machines.
    pub(super) async fn provider_collections(&self, objects: &Objects) -> Result<(Resource, Resource)> {
        let reference = objects.control_plane.spec.infrastructure_ref();
        let (group, kind, machine_kind) =
            (reference.group().unwrap_or_default(), &reference.kind, reference.machine_kind());
        let given = reference.api_version.as_ref().and_then(|it| Some(it.split_once('/')?.1.to_owned()));
        // Providers share a group, so its preferred version may not have this kind.
        for version in given.into_iter().chain(self.client.versions_of(group).await?) {
            let resources =
                with_retries(async || discovery::resources_in(&self.client.0, group, &version).await).await?;
            let find = |kind: &str| {
                Some(resources.iter().find(|it| it.kind == kind)?.collection().within(&self.namespace))
            };
            if let Some(both) = find(kind).zip(find(machine_kind)) {
                return Ok(both);
            }
        }
        bail!("the management cluster does not serve {kind} and {machine_kind} in {group}")
    }

    fn configs(&self) -> Resource {
        self.collection(BOOTSTRAP_GROUP, "kubeadmconfigs")
    }

    pub async fn create_twin_part(
        &self,
        objects: &Objects,
        part: &Part,
        name: &str,
        mut object: Value,
    ) -> Result<()> {
        let (collection, point) = match part {
            Part::Config => {
                // This read puts the name into the Job's Role, where `control_plane_configs` finds it.
                if self.job.is_some() {
                    self.get_own::<Object>(&self.configs().named(name)).await?;
                }
                (self.configs(), "create-twin-config")
            }
            Part::BootstrapData { copied_from } => {
                let source: Option<Value> = self.get_own(&self.secrets().named(copied_from)).await?;
                let source = source.with_context(|| format!("the Secret {copied_from} is missing"))?;
                object["data"] = ["value", "format"]
                    .into_iter()
                    .filter_map(|key| Some((key, source["data"].get(key)?.clone())))
                    .collect();
                (self.secrets(), "create-twin-secret")
            }
            Part::Infrastructure => {
                (self.provider_collections(objects).await?.1, "create-twin-infrastructure")
            }
            Part::Machine => (self.machines(), "create-twin-machine"),
        };
        self.client.create_unless_present(&collection, &object).await?;
        crash_point::after(point);
        Ok(())
    }

    /// The KubeadmConfig is deleted last, because a rerun finds the twin's other objects through it.
    pub async fn discard_twin(&self, objects: &Objects, config: &Id) -> Result<()> {
        let address = self.provider_collections(objects).await?.1.named(&config.name);
        if let Some(machine) = self.get_own::<Object>(&address).await? {
            self.delete_own(&address, machine.uid()).await?;
            crash_point::after("discard-twin-part");
        }
        let address = self.secrets().named(&config.name);
        if let Some(secret) = self.get_own::<Object>(&address).await? {
            // The Job may delete only the gate Secret. It leaves this one to be garbage-collected with the
            // KubeadmConfig.
            tolerate_status(StatusCode::FORBIDDEN, self.client.delete(&address, secret.uid()).await)?;
            crash_point::after("discard-twin-part");
        }
        self.delete_own(&self.configs().named(&config.name), &config.uid).await
    }
}
