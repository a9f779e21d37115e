//! The kubeadm program on this node.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::process::{self, Namespace, Process};
use crate::version::Version;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Whether a `kubeadm init` runs on this machine. One in a container has another mount namespace.
pub fn init_is_running() -> bool {
    Process::all_named("kubeadm").any(|it| it.has_word("init") && it.shares_our(Namespace::Mounts))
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
    process::output_of("kubeadm", arguments, TIMEOUT).await
}
