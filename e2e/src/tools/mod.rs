//! The programs that the lab runs. Each installs itself at its first use.

pub mod cache;
mod conda;
pub mod debian;
pub mod go;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use go::{Effort, Module};

use crate::process::{self, output_of};

pub const KUBERNETES: &str = "1.34.3";
pub const KUBERNETES_VERSIONS: [&str; 6] = ["1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.4", KUBERNETES];
/// Newer than conda-forge's, so these are built from source, and without a kubelet.
pub const KUBERNETES_1_35: &str = "1.35.12";
pub const KUBERNETES_1_36: &str = "1.36.8";
pub const KUBERNETES_1_37: &str = "1.37.2";

pub const ETCD_3_4: &str = "3.4.23";
/// From before the fixes that a 3.6 member needs in its peers. It needs no build.
pub const ETCD_3_5_EARLY: &str = "3.5.16";
pub const ETCD: &str = "3.5.30";
pub const ETCD_3_6: &str = "3.6.17";
pub const ETCD_3_7: &str = "3.7.4";
pub const ETCD_VERSIONS: [&str; 5] = [ETCD_3_4, ETCD_3_5_EARLY, ETCD, ETCD_3_6, ETCD_3_7];

const KIND: &str = "0.31.0";

/// The directory with kubeadm, kubelet, kubectl and the control plane's binaries.
pub fn kubernetes(version: &str) -> Result<PathBuf> {
    let directory = cache::once(&format!("kubernetes-{version}"), |directory| {
        if KUBERNETES_VERSIONS.contains(&version) {
            let packages = ["kubernetes-server", "kubernetes-node", "kubernetes-client"];
            return conda::unpack(&packages, version, directory);
        }
        let minor = version.split('.').nth(1).unwrap_or_default();
        let stamp = "-X k8s.io/component-base/version.git";
        let stamps = format!("{stamp}Version=v{version} {stamp}Major=1 {stamp}Minor={minor}");
        let module = format!("kubernetes-1.{minor}");
        Module(&module).build("tool", Effort::Unoptimised, &stamps, &directory.join("bin/"))
    })?;
    Ok(directory.join("bin"))
}

pub fn kind() -> Result<PathBuf> {
    let unpack = |directory: &Path| conda::unpack(&["kubernetes-kind"], KIND, directory);
    Ok(cache::once(&format!("kind-{KIND}"), unpack)?.join("bin/kind"))
}

pub fn crictl() -> Result<PathBuf> {
    let build = |directory: &Path| {
        let package = "sigs.k8s.io/cri-tools/cmd/crictl";
        Module("crictl").build(package, Effort::Unoptimised, "", &directory.join("crictl"))
    };
    Ok(cache::once("crictl", build)?.join("crictl"))
}

/// The lab's own program, built anew whenever its source changes.
pub fn client_go() -> Result<PathBuf> {
    let source = [include_str!("../../go/client/main.go"), include_str!("../../go/client/go.mod")].concat();
    let build =
        |directory: &Path| Module("client").build(".", Effort::Unoptimised, "", &directory.join("client"));
    Ok(cache::once(&format!("client-go-{}", cache::digest(&source)), build)?.join("client"))
}

/// The etcd server of one of the versions above.
pub fn etcd(version: &str) -> Result<PathBuf> {
    let directory = cache::once(&format!("etcd-{version}"), |directory| {
        let from_debian = |suite| {
            debian::unpack(suite, &["etcd-server", "etcd-client"], directory)?;
            Ok(std::os::unix::fs::symlink("usr/bin", directory.join("bin"))?)
        };
        let from_source = |module, effort| {
            Module(module).build("go.etcd.io/etcd/server/v3", effort, "", &directory.join("bin/etcd"))
        };
        match version {
            ETCD_3_4 => from_debian("bookworm"),
            ETCD_3_5_EARLY => from_debian("trixie"),
            ETCD => from_source("etcd-3.5", Effort::Optimised),
            ETCD_3_6 => from_source("etcd-3.6", Effort::Unoptimised),
            ETCD_3_7 => from_source("etcd-3.7", Effort::Unoptimised),
            _ => bail!("the lab has no source for this version"),
        }?;
        let said = output_of(process::command(directory.join("bin/etcd")).arg("--version"))?;
        ensure!(said.contains(version), "its source gives another version:\n{said}");
        Ok(())
    })?;
    Ok(directory.join("bin/etcd"))
}

pub fn etcdctl() -> Result<PathBuf> {
    Ok(etcd(ETCD_3_5_EARLY)?.with_file_name("etcdctl"))
}

/// One that restores for this version of etcd.
pub fn etcdutl(version: &str) -> Result<PathBuf> {
    let module = match version {
        ETCD_3_6 => Module("etcd-3.6"),
        ETCD_3_7 => Module("etcd-3.7"),
        _ => return Ok(etcd(ETCD_3_5_EARLY)?.with_file_name("etcdutl")),
    };
    let build = |directory: &Path| {
        module.build("go.etcd.io/etcd/etcdutl/v3", Effort::Unoptimised, "", &directory.join("etcdutl"))
    };
    Ok(cache::once(&format!("etcdutl-{version}"), build)?.join("etcdutl"))
}
