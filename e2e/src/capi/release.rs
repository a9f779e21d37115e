//! The Cluster API releases that `e2e/go` pins: their programs and their manifests.

use std::path::PathBuf;

use super::ApiVersion;
use anyhow::Result;

use crate::tools::cache;
use crate::tools::go::{Effort, Module};

const MODULE: &str = "sigs.k8s.io/cluster-api";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Release {
    V1_8,
    V1_12,
    V1_14,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Provider {
    Core,
    Bootstrap,
    ControlPlane,
    Docker,
}

impl Provider {
    pub const ALL: [Self; 4] = [Self::Core, Self::Bootstrap, Self::ControlPlane, Self::Docker];

    pub fn name(self) -> &'static str {
        ["core", "bootstrap", "control-plane", "docker"][self as usize]
    }
}

impl Release {
    pub const NEWEST: Self = Self::V1_14;

    pub fn version(self) -> &'static str {
        ["v1.8.4", "v1.12.1", "v1.14.2"][self as usize]
    }

    pub fn api_version(self) -> ApiVersion {
        if self == Self::V1_8 { ApiVersion::V1beta1 } else { ApiVersion::V1beta2 }
    }

    /// The directory with `crd/bases` and `webhook`.
    pub fn config(self, provider: Provider) -> Result<PathBuf> {
        let (release, module, directory) = self.source(provider);
        Ok(release.pins().source_of(&module)?.join(directory).join("config"))
    }

    pub fn manager(self, provider: Provider) -> Result<PathBuf> {
        let (release, module, directory) = self.source(provider);
        release.build(provider.name(), format!("{module}/{directory}").trim_end_matches('/'))
    }

    /// A provider's Go module, and its directory in that. The Docker provider is always the newest.
    fn source(self, provider: Provider) -> (Self, String, &'static str) {
        match provider {
            Provider::Core => (self, MODULE.into(), if self == Self::V1_14 { "core" } else { "" }),
            Provider::Bootstrap => (self, MODULE.into(), "bootstrap/kubeadm"),
            Provider::ControlPlane => (self, MODULE.into(), "controlplane/kubeadm"),
            Provider::Docker => (Self::NEWEST, format!("{MODULE}/test"), "infrastructure/docker"),
        }
    }

    fn pins(self) -> Module<'static> {
        Module(["capi-1.8", "capi-1.12", "capi-1.14"][self as usize])
    }

    fn build(self, name: &str, package: &str) -> Result<PathBuf> {
        let directory = cache::once(&format!("capi-{}-{name}", self.version()), |directory| {
            self.pins().build(package, Effort::Unoptimised, "", &directory.join(name))
        })?;
        Ok(directory.join(name))
    }
}

pub fn clusterctl() -> Result<PathBuf> {
    Release::NEWEST.build("clusterctl", &format!("{MODULE}/cmd/clusterctl"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_is_the_pinned_one() {
        for release in [Release::V1_8, Release::V1_12, Release::V1_14] {
            let pins = std::fs::read_to_string(release.pins().directory().join("go.mod")).unwrap();
            assert!(pins.contains(&format!("{MODULE} {}", release.version())), "{release:?}");
        }
    }
}
