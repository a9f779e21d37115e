//! The fields of a static pod's manifest that this program reads.
//!
//! It is not the whole Pod, so that a mistake in a probe or a limit cannot stand in the way of an abort.

use std::path::{Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::{EnvVar, Volume, VolumeMount};
use serde::Deserialize;
use serde_json::Value;

use super::flags::parse_flags;
use crate::kube::{self, or_default};

/// It has no `Debug`, since a variable may hold a password.
#[derive(Clone, Deserialize)]
pub struct PodFields {
    #[serde(default, deserialize_with = "or_default")]
    metadata: Metadata,
    #[serde(default, deserialize_with = "or_default")]
    spec: Spec,
}

#[derive(Clone, Default, Deserialize)]
struct Metadata {
    name: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
struct Spec {
    containers: Option<Vec<Container>>,
    volumes: Option<Vec<Volume>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    image: Option<String>,
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
    env: Option<Vec<EnvVar>>,
    volume_mounts: Option<Vec<VolumeMount>>,
}

impl PodFields {
    pub fn read(pod: &Value) -> Result<Self> {
        kube::read_secret(pod)
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The first container runs the component. Any others are sidecars.
    fn container(&self) -> Option<&Container> {
        self.spec.containers.as_ref()?.first()
    }

    pub fn image(&self) -> &str {
        self.container().and_then(|it| it.image.as_deref()).unwrap_or_default()
    }

    /// The flags in order, without their dashes. One with no value is "true".
    pub fn flags(&self) -> Vec<(&str, &str)> {
        let words = self.container().into_iter().flat_map(|it| it.command.iter().chain(&it.args)).flatten();
        parse_flags(words.map(String::as_str))
    }

    pub fn variables(&self) -> &[EnvVar] {
        self.container().and_then(|it| it.env.as_deref()).unwrap_or_default()
    }

    /// The name and the path on the node of each `hostPath` volume.
    pub fn host_volumes(&self) -> impl Iterator<Item = (&str, &Path)> {
        let volumes = self.spec.volumes.iter().flatten();
        volumes.filter_map(|volume| Some((&*volume.name, Path::new(&volume.host_path.as_ref()?.path))))
    }

    /// Each mount point of a `hostPath` volume, with its source on the node.
    pub(super) fn host_mounts(&self) -> impl Iterator<Item = (&str, PathBuf)> {
        self.container().into_iter().flat_map(|it| &it.volume_mounts).flatten().filter_map(|mount| {
            let (_, source) = self.host_volumes().find(|(name, _)| *name == mount.name)?;
            Some((&*mount.mount_path, source.join(mount.sub_path.as_deref().unwrap_or_default())))
        })
    }
}
