//! A node's certificate directory, its kubelet, and a worker's proxy to the API servers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clients::kube::Resource;
use clients::yaml;
use serde_json::json;

use super::{CERTIFICATES, LOOPBACK};
use crate::cluster::Legacy;
use crate::kubelet::images;
use crate::machine::Machine;
use crate::{scratch, wait};

const KUBELET_CONFIG: &str = "/etc/kubernetes/kubelet-config.yaml";
const KUBELET_VARIABLES: &str = "/etc/kubernetes/kubelet.env";
const KUBELET_UNIT: &str = "/etc/systemd/system/kubelet.service";

/// Before kubeadm runs. The kubelet reads neither the config nor the flags that kubeadm writes for it.
pub async fn prepare(machine: &Machine) -> Result<()> {
    // `Machine::read` and `write` would follow this link on the host, so give them the real directory.
    machine.sh(&format!("mkdir -p {CERTIFICATES}; ln -sT {CERTIFICATES} /etc/kubernetes/pki")).await?;
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": format!("{CERTIFICATES}/ca.crt")}},
        "staticPodPath": "/etc/kubernetes/manifests",
        "containerRuntimeEndpoint": "unix:///var/run/containerd/containerd.sock",
        "address": machine.address(),
        "clusterDNS": ["10.96.0.10"], "clusterDomain": "cluster.local",
        "rotateCertificates": true,
        "maxPods": 110,
    });
    machine.write(KUBELET_CONFIG, yaml::to_string(&config))?;
    let (name, address) = (machine.name(), machine.address());
    let variables = format!(
        r#"KUBE_LOG_LEVEL="--v=2"
KUBELET_ADDRESS="--node-ip={address}"
KUBELET_HOSTNAME="--hostname-override={name}"
KUBELET_ARGS="--config={KUBELET_CONFIG} \
--kubeconfig=/etc/kubernetes/kubelet.conf \
--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf"
KUBELET_CLOUDPROVIDER=""
"#
    );
    machine.write(KUBELET_VARIABLES, variables)?;
    if machine.is_bare() {
        return Ok(());
    }

    // The flags after kubeadm's are those that a kubelet needs in a container.
    let unit = machine.read(KUBELET_UNIT)?;
    let (_, rest) = unit.split_once("$KUBELET_KUBEADM_ARGS").context("the kubelet's unit has changed")?;
    let (start, _) = unit.split_once("EnvironmentFile=").context("the kubelet's unit has changed")?;
    let command = "/usr/bin/kubelet $KUBE_LOG_LEVEL $KUBELET_ADDRESS $KUBELET_HOSTNAME $KUBELET_ARGS";
    let unit = format!("{start}EnvironmentFile=-{KUBELET_VARIABLES}\nExecStart={command}{rest}");
    machine.write_with_mode(KUBELET_UNIT, unit, 0o644)?;
    machine.sh("systemctl daemon-reload").await.map(drop)
}

/// Changes the server in these kubeconfigs, of which the kubelet's must be one.
pub async fn use_loopback(machine: &Machine, kubeconfigs: &[&str]) -> Result<()> {
    for name in kubeconfigs {
        machine.sh(&format!("sed -i 's|server: .*|server: {LOOPBACK}|' /etc/kubernetes/{name}.conf")).await?;
    }
    if !machine.is_bare() {
        machine.sh("systemctl restart kubelet").await?;
    }
    Ok(())
}

/// Returns once it serves, and the cluster has its mirror pod.
pub async fn start_proxy(legacy: &Legacy, worker: &Machine) -> Result<()> {
    let mut config = "\
global
  maxconn 4000
defaults
  mode tcp
  timeout connect 30s
  timeout client 5m
  timeout server 15m
listen kube_api
  bind 127.0.0.1:6443
  balance leastconn
  option httpchk GET /healthz
"
    .to_owned();
    for server in &legacy.control_planes {
        config +=
            &format!("  server {} {}:6443 check check-ssl verify none\n", server.name(), server.address());
    }
    worker.write_with_mode("/etc/haproxy/haproxy.cfg", config, 0o644)?;
    if !worker.is_bare() {
        load_haproxy_image(legacy, worker).await?;
    }
    let mut pod = images::static_pod(
        "haproxy",
        images::HAPROXY,
        &[("etc-haproxy", "/etc/haproxy", "/usr/local/etc/haproxy/")],
    );
    pod["metadata"]["labels"] = json!({"k8s-app": "kube-haproxy"});
    worker.write("/etc/kubernetes/manifests/haproxy.yml", yaml::to_string(&pod))?;

    let mirror =
        Resource::new("v1", "pods").within("kube-system").named(&format!("haproxy-{}", worker.name()));
    wait::until("the worker's proxy", async || {
        ensure!(legacy.api()?.get(&mirror).await?.is_some(), "it has no mirror pod");
        worker.sh(&format!("curl -sfk --max-time 2 {LOOPBACK}/readyz")).await.map(drop)
    })
    .await
}

async fn load_haproxy_image(legacy: &Legacy, worker: &Machine) -> Result<()> {
    let (engine, directory) = (legacy.lab.engine()?, scratch::directory()?);
    let archive = directory.path().join("haproxy.tar").to_string_lossy().into_owned();
    engine.import_programs(&[(Path::new("/usr/sbin/haproxy"), "haproxy")], images::HAPROXY)?;
    let entrypoint = format!("ENTRYPOINT {}", json!(Vec::from_iter(images::HAPROXY_COMMAND.split(' '))));
    for arguments in [
        &["create", "--name=haproxy", "--network=none", images::HAPROXY][..],
        &["commit", "--change", &entrypoint, "haproxy", images::HAPROXY],
        &["rm", "haproxy"],
        &["save", "--output", &archive, images::HAPROXY],
    ] {
        engine.docker(arguments).await?.ok()?;
    }
    worker.write("/var/haproxy.tar", std::fs::read(archive)?)?;
    worker.sh("ctr --namespace k8s.io images import /var/haproxy.tar").await.map(drop)
}
