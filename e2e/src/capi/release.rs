//! The Cluster API release that `e2e/capi/go.mod` pins: its programs and their manifests.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::output_of;
use crate::scratch;
use crate::tools::cache;

const MODULE: &str = "sigs.k8s.io/cluster-api";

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

    /// Its Go module, and its directory in that.
    fn source(self) -> (String, &'static str) {
        match self {
            Self::Core => (MODULE.into(), "core"),
            Self::Bootstrap => (MODULE.into(), "bootstrap/kubeadm"),
            Self::ControlPlane => (MODULE.into(), "controlplane/kubeadm"),
            Self::Docker => (format!("{MODULE}/test"), "infrastructure/docker"),
        }
    }

    /// The directory with `crd/bases` and `webhook`. This needs no build.
    pub fn config(self) -> Result<PathBuf> {
        let (module, directory) = self.source();
        let found: Value =
            serde_json::from_str(&output_of(go()?.args(["mod", "download", "-json", &module]))?)?;
        Ok(PathBuf::from(found["Dir"].as_str().context("go named no directory")?)
            .join(directory)
            .join("config"))
    }

    pub fn manager(self) -> Result<PathBuf> {
        let (module, directory) = self.source();
        build(self.name(), &format!("{module}/{directory}"))
    }
}

pub fn clusterctl() -> Result<PathBuf> {
    build("clusterctl", &format!("{MODULE}/cmd/clusterctl"))
}

fn go() -> Result<Command> {
    let mut go = cache::installer("go")?;
    go.current_dir(scratch::repository().join("e2e/capi"));
    Ok(go)
}

/// Without optimisation it builds in a few minutes on two cores.
fn build(name: &str, package: &str) -> Result<PathBuf> {
    let version = output_of(go()?.args(["list", "-m", "-f", "{{.Version}}", MODULE]))?;
    let directory = cache::once(&format!("capi-{}-{name}", version.trim()), |directory| {
        let flags = ["build", "-buildvcs=false", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w", "-o"];
        output_of(go()?.args(flags).arg(directory.join(name)).arg(package)).map(drop)
    })?;
    Ok(directory.join(name))
}
