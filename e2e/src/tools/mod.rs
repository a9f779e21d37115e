//! The programs that the lab runs. Each installs itself at its first use.

pub mod cache;
pub mod debian;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::process::{self, output_of};

pub const KUBERNETES: &str = "1.34.3";
pub const KUBERNETES_VERSIONS: [&str; 6] = ["1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.4", KUBERNETES];
/// Newer than conda-forge's, so it is built from source, and without a kubelet.
pub const KUBERNETES_1_37: &str = "1.37.2";

pub const ETCD_3_4: &str = "3.4.23";
/// From before the fixes that a 3.6 member needs in its peers.
pub const ETCD_3_5_EARLY: &str = "3.5.16";
pub const ETCD: &str = "3.5.30";
pub const ETCD_3_6: &str = "3.6.17";
pub const ETCD_3_7: &str = "3.7.4";
pub const ETCD_VERSIONS: [&str; 5] = [ETCD_3_4, ETCD_3_5_EARLY, ETCD, ETCD_3_6, ETCD_3_7];

const KIND: &str = "0.31.0";

/// The directory with kubeadm, kubelet, kubectl and the control plane's binaries.
pub fn kubernetes(version: &str) -> Result<PathBuf> {
    if version == KUBERNETES_1_37 {
        return kubernetes_from_source();
    }
    let packages = [format!("kubernetes-server={version}"), format!("kubernetes-client={version}")];
    conda_forge(&format!("kubernetes-{version}"), &packages)
}

fn kubernetes_from_source() -> Result<PathBuf> {
    let stamp = "-X k8s.io/component-base/version.git";
    let stamps = format!("{stamp}Version=v{KUBERNETES_1_37} {stamp}Major=1 {stamp}Minor=37");
    let build = |directory: &Path| go_build("kubernetes-1.37", "tool", &stamps, &directory.join("bin/"));
    Ok(cache::once(&format!("kubernetes-{KUBERNETES_1_37}"), build)?.join("bin"))
}

pub fn kind() -> Result<PathBuf> {
    Ok(conda_forge(&format!("kind-{KIND}"), &[format!("kubernetes-kind={KIND}")])?.join("kind"))
}

pub fn crictl() -> Result<PathBuf> {
    let build = |directory: &Path| {
        go_build("crictl", "sigs.k8s.io/cri-tools/cmd/crictl", "", &directory.join("crictl"))
    };
    Ok(cache::once("crictl", build)?.join("crictl"))
}

/// The etcd server of one of the versions above.
pub fn etcd(version: &str) -> Result<PathBuf> {
    let directory = cache::once(&format!("etcd-{version}"), |directory| {
        let from_debian = |suite| {
            debian::unpack(suite, &["etcd-server", "etcd-client"], directory)?;
            Ok(std::os::unix::fs::symlink("usr/bin", directory.join("bin"))?)
        };
        let from_source =
            |module| go_build(module, "go.etcd.io/etcd/server/v3", "", &directory.join("bin/etcd"));
        match version {
            ETCD_3_4 => from_debian("bookworm"),
            ETCD_3_5_EARLY => from_debian("trixie"),
            ETCD => from_debian("sid"),
            ETCD_3_6 => from_source("etcd-3.6"),
            ETCD_3_7 => from_source("etcd-3.7"),
            _ => bail!("the lab has no source for this version"),
        }?;
        let said = output_of(process::command(directory.join("bin/etcd")).arg("--version"))?;
        ensure!(said.contains(version), "its source has moved on; update e2e/src/tools/mod.rs to:\n{said}");
        Ok(())
    })?;
    Ok(directory.join("bin/etcd"))
}

pub fn etcdctl() -> Result<PathBuf> {
    Ok(etcd(ETCD)?.with_file_name("etcdctl"))
}

pub fn etcdutl() -> Result<PathBuf> {
    Ok(etcd(ETCD)?.with_file_name("etcdutl"))
}

/// Builds `package`, as pinned by `e2e/go/MODULE/go.mod`. Without optimisation it builds much sooner.
fn go_build(module: &str, package: &str, linker_flags: &str, output: &Path) -> Result<()> {
    let mut go = cache::installer("go")?;
    go.current_dir(crate::scratch::repository().join("e2e/go").join(module)).env("CGO_ENABLED", "0");
    go.args([
        "build",
        "-buildvcs=false",
        "-gcflags=all=-N -l",
        &format!("-ldflags=-s -w {linker_flags}"),
        "-o",
    ])
    .arg(output)
    .arg(package);
    output_of(&mut go).map(drop)
}

/// The directory with the programs of these packages.
pub fn conda_forge(name: &str, packages: &[String]) -> Result<PathBuf> {
    let directory = cache::once(name, |directory| {
        let _lock = cache::lock("micromamba")?;
        let mut micromamba = cache::installer("micromamba")?;
        micromamba.args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]);
        output_of(micromamba.arg("--prefix").arg(directory).args(packages))
            .context("the lab gets Kubernetes from conda-forge, with micromamba")
            .map(drop)
    })?;
    Ok(directory.join("bin"))
}
