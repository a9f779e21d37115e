//! The static pods that kubeadm would write for a config, as kubeadm itself renders them.

use std::ffi::OsString;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail};
use planner::version::Version;
use serde_json::{Value, json};

use super::cluster_config::{self, V1BETA4_SINCE};
use super::standard::{STATIC_PODS, TRUST_STORES};
use super::{Component, MANIFESTS, StaticPod, process};
use crate::yaml::{self, Document};

/// The node's name in the manifests. No real setting contains it.
pub const NODE_NAME: &str = "the-new-machine";
const PATCHES: &str = "patches";

pub struct Request<'a> {
    /// A ClusterConfiguration, in either API version.
    pub cluster: &'a Value,
    pub address: IpAddr,
    pub port: u16,
    /// The names and contents of the files in `patches.directory`.
    pub patches: &'a [(OsString, Vec<u8>)],
    /// Whether kubeadm sees this process's proxy variables, which it copies into the pods.
    pub inherits_proxies: bool,
}

/// The four static pods. kubeadm runs within an empty directory as its root, so it reads and writes nothing else.
pub async fn static_pods(request: Request<'_>) -> Result<Vec<(Component, StaticPod)>> {
    let own = process::version().await?;
    let root = tempfile::Builder::new().prefix("etcd-handoff-").tempdir().context("cannot use /tmp")?;
    let inside = |path: &str| root.path().join(path.trim_start_matches('/'));
    // kubeadm mounts those trust stores that exist.
    for directory in TRUST_STORES.into_iter().filter(|it| Path::new(it).is_dir()).chain([PATCHES]) {
        fs::create_dir_all(inside(directory))?;
    }
    for (name, content) in request.patches {
        fs::write(inside(PATCHES).join(name), content)?;
    }
    // The real root has no file of this name, so a kubeadm that ignored --rootfs would stop before it writes.
    let config = format!("/{}.yaml", root.path().file_name().unwrap_or_default().display());
    fs::write(inside(&config), config_for(own, &request))?;

    let run = async |phase: [&str; 2]| {
        let mut command = process::command();
        command.args(["init", "phase"]).args(phase).args(["--config", &config, "--rootfs"]).arg(root.path());
        let is_proxy = |name: &OsString| name.to_string_lossy().to_lowercase().ends_with("_proxy");
        for (name, _) in std::env::vars_os().filter(|(name, _)| !request.inherits_proxies && is_proxy(name)) {
            command.env_remove(name);
        }
        let output = crate::process::finish(command, process::TIMEOUT).await?;
        if !output.status.success() {
            bail!("{}", cause_in(&String::from_utf8_lossy(&output.stderr)));
        }
        Ok(())
    };
    futures::try_join!(run(["control-plane", "all"]), run(["etcd", "local"]))?;
    let load =
        |component| Ok((component, StaticPod::load(&inside(&format!("{MANIFESTS}/{component}.yaml")))?));
    STATIC_PODS.into_iter().map(load).collect()
}

/// The config in a form that this release of kubeadm takes, also if it is meant for another.
fn config_for(own: Version, request: &Request) -> String {
    let mut cluster = request.cluster.clone();
    let planned = cluster_config::kubernetes_version(&cluster);
    cluster_config::convert(&mut cluster, own >= V1BETA4_SINCE);
    // kubeadm would look a label such as `stable` up on the internet.
    if planned.is_none_or(|planned| planned.minors_ahead_of(own) < -1) {
        cluster["kubernetesVersion"] = json!(format!("v{own}"));
    }
    if let Some(gates) = cluster.get_mut("featureGates").and_then(Value::as_object_mut) {
        // That gate creates users, and another release knows other gates.
        let is_own_release = planned.is_some_and(|planned| planned.minors_ahead_of(own) == 0);
        gates.retain(|gate, _| is_own_release && gate != "RootlessControlPlane");
    }
    if let Some(etcd) = cluster.get_mut("etcd").and_then(Value::as_object_mut) {
        etcd.shift_remove("external");
    }
    let init = json!({
        "apiVersion": cluster["apiVersion"],
        "kind": "InitConfiguration",
        "nodeRegistration": {"name": NODE_NAME, "criSocket": "unix:///none"},
        "localAPIEndpoint": {"advertiseAddress": request.address, "bindPort": request.port},
        "patches": {"directory": format!("/{PATCHES}")},
    });
    yaml::join(&[cluster, init].map(Document::new))
}

/// kubeadm's error, without the part of a patch that it may quote.
fn cause_in(output: &str) -> String {
    let is_log = |line: &&str| line.contains(".go:") || line.starts_with('[');
    let line = output.lines().find(|line| !is_log(line)).unwrap_or("it failed");
    let line = line.trim_start_matches("error: ");
    let before_the_quote = if line.contains("patch") { line.split(['{', '[']).next() } else { None };
    before_the_quote.unwrap_or(line).trim_end_matches([':', ' ']).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_does_not_quote_a_patch() {
        for said in [
            "W0102 1 common.go:100] old\nerror: could not convert patch to JSON:\na: [hunter2\n",
            "error execution phase etcd/local: could not apply patch: map[value:hunter2] lacks a name\n",
        ] {
            let cause = cause_in(said);
            assert!(cause.contains("could not") && !cause.contains("hunter2"), "{cause}");
        }
    }

    #[test]
    fn a_config_for_another_release_is_converted() {
        let cluster = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.31.0",
            "apiServer": {"extraArgs": [{"name": "v", "value": "2"}]}, "featureGates": {"Newer": true},
        });
        let address = [192, 0, 2, 1].into();
        let request =
            Request { cluster: &cluster, address, port: 6443, patches: &[], inherits_proxies: false };
        let of = |own| yaml::parse(config_for(own, &request).as_bytes()).unwrap().remove(0).value;
        let (older, newer) = (of(Version::new(1, 30, 3)), of(Version::new(1, 34, 3)));
        assert_eq!(
            (&older["apiServer"]["extraArgs"], &older["featureGates"]),
            (&json!({"v": "2"}), &json!({}))
        );
        assert_eq!(
            (&newer["kubernetesVersion"], &newer["apiServer"]),
            (&json!("v1.34.3"), &cluster["apiServer"])
        );
    }
}
