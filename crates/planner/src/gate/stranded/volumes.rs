//! The PersistentVolumes that not every Node can use, stored so that tens of thousands fit in little memory.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use k8s_openapi::api::core::v1::{NodeSelector, VolumeNodeAffinity};

use super::matching;
use crate::gate::PersistentVolume;

#[derive(Default)]
pub struct VolumeList {
    /// By the claim's `NAMESPACE/NAME`. A volume without a claim is under its own name, which has no slash.
    pub(super) all: BTreeMap<String, Volume>,
    /// By their JSON, since all volumes of a host or a zone have the same.
    selectors: BTreeMap<String, Rc<NodeSelector>>,
    /// The labels by which a volume on a host's own disk finds that host.
    pub(super) host_labels: BTreeSet<String>,
}

pub(super) struct Volume {
    name: String,
    required: Option<Rc<NodeSelector>>,
    is_host_path: bool,
    /// Where a pod uses it, if its affinity does not say.
    pub used_on: Option<String>,
}

impl VolumeList {
    pub fn add(&mut self, volume: &PersistentVolume) {
        let (required, is_host_path) = (volume.required_affinity(), volume.spec.host_path.is_some());
        if required.is_none() && !is_host_path {
            return;
        }
        if is_host_path || volume.spec.local.is_some() {
            self.host_labels
                .extend(required.into_iter().flat_map(matching::requirements).map(|it| it.key.clone()));
        }
        let required = required.map(|selector| {
            let text = serde_json::to_string(selector).unwrap_or_default();
            self.selectors.entry(text).or_insert_with(|| Rc::new(selector.clone())).clone()
        });
        let name = volume.name().to_owned();
        self.all.insert(
            volume.claim().unwrap_or(name.clone()),
            Volume { name, required, is_host_path, used_on: None },
        );
    }

    /// The volumes of a StatefulSet's claims, whose paths are `start` and an ordinal.
    pub(super) fn numbered<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a Volume> {
        let alike = self
            .all
            .range(start.to_owned()..)
            .map_while(move |(claim, it)| Some((claim.strip_prefix(start)?, it)));
        alike.filter(|(ordinal, _)| ordinal.parse::<u32>().is_ok()).map(|(_, volume)| volume)
    }
}

impl Volume {
    pub fn has_affinity(&self) -> bool {
        self.required.is_some()
    }

    pub fn object(&self) -> PersistentVolume {
        let mut volume = PersistentVolume::default();
        volume.metadata.name = Some(self.name.clone());
        volume.spec.host_path = self.is_host_path.then(Default::default);
        volume.spec.node_affinity =
            self.required.as_deref().map(|it| VolumeNodeAffinity { required: Some(it.clone()) });
        volume
    }
}
