//! The kubeadm program on this node.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::version::Version;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Whether a `kubeadm init` runs on this machine. One in a container has another mount namespace.
pub fn init_is_running() -> bool {
    let mounts = |process: &Path| fs::read_link(process.join("ns/mnt")).ok();
    let own_mounts = mounts(Path::new("/proc/self"));
    fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path()).any(|process| {
        fs::read(process.join("comm")).is_ok_and(|name| name == b"kubeadm\n")
            && fs::read(process.join("cmdline"))
                .is_ok_and(|line| line.split(|byte| *byte == 0).any(|word| word == b"init"))
            && mounts(&process) == own_mounts
    })
}

/// The tag of the etcd image that this kubeadm uses for a Kubernetes version, by default its own.
pub async fn default_etcd_tag(kubernetes: Option<Version>) -> Result<String> {
    // Without an exact version, kubeadm would ask the internet for one.
    let kubernetes = match kubernetes {
        Some(version) => version,
        None => run(&["version", "-o", "short"]).await?.parse()?,
    };
    let images =
        run(&["config", "images", "list", "--kubernetes-version", &format!("v{kubernetes}")]).await?;
    let tag = images.lines().find_map(|image| image.split_once("/etcd:")).map(|(_, tag)| tag.to_owned());
    tag.context("`kubeadm config images list` names no etcd image")
}

async fn run(arguments: &[&str]) -> Result<String> {
    let command = format!("`kubeadm {}`", arguments.join(" "));
    let output = tokio::process::Command::new("kubeadm").args(arguments).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(TIMEOUT, output).await.with_context(|| format!("{command} does not end"))?;
    let output = output.with_context(|| format!("cannot run {command}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command} failed: {}", errors.lines().next().unwrap_or_default());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
