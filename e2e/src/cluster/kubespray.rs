//! A control plane and a worker, laid out as Kubespray does it. Kubespray itself is not run.

mod etcd;
mod node;

use anyhow::Result;
use clients::kube::Resource;
use clients::yaml;
use serde_json::json;

use super::config::{Author, merge};
use super::{Legacy, Settings, flags};
use crate::machine::Machine;
use crate::network::Lab;

pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/ssl/secrets_encryption.yaml";
pub const EVENTS_PORT: u16 = 2383;
const CERTIFICATES: &str = "/etc/kubernetes/ssl";
const SCHEDULER_CONFIG: &str = "/etc/kubernetes/kubescheduler-config.yaml";
/// The API server itself on a control plane, and a proxy on a worker.
const LOOPBACK: &str = "https://127.0.0.1:6443";

/// Gives the cluster and its worker, `legacy-worker`.
pub async fn start(lab: &Lab) -> Result<(Legacy, Machine)> {
    start_with(lab, true).await
}

/// Kubespray's default, in which the endpoint is the first control plane. The balancer is there, and unused.
pub async fn start_without_a_balancer(lab: &Lab) -> Result<(Legacy, Machine)> {
    start_with(lab, false).await
}

async fn start_with(lab: &Lab, uses_the_balancer: bool) -> Result<(Legacy, Machine)> {
    let mut legacy = Legacy::without_machines(lab, settings()).await?;
    let machine = lab.machine("legacy-1", legacy.settings.kubernetes).await?;
    node::prepare(&machine).await?;
    legacy.provision(&machine, &legacy.settings)?;
    etcd::start(&mut legacy, &machine).await?;

    let endpoint =
        if uses_the_balancer { legacy.endpoint.clone() } else { format!("{}:6443", machine.address()) };
    let mut cluster = Author { settings: &legacy.settings, machine: &machine, endpoint: &endpoint }.cluster();
    merge(&mut cluster, &json!({"etcd": {"local": null, "external": etcd::external(&machine)}}));
    legacy.init_with(machine.clone(), cluster).await?;
    node::use_loopback(&machine, &["admin", "controller-manager", "scheduler", "kubelet"]).await?;
    point_add_ons_at_loopback(&legacy, &endpoint).await?;

    let worker = lab.machine("legacy-worker", legacy.settings.kubernetes).await?;
    node::prepare(&worker).await?;
    legacy.join(&worker, &machine, &legacy.settings, false).await?;
    node::start_proxy(&legacy, &worker).await?;
    node::use_loopback(&worker, &["kubelet"]).await?;
    legacy.act_through_the_balancer()?;
    Ok((legacy, worker))
}

fn settings() -> Settings {
    let key = json!({"name": "key", "secret": "dGhpcnR5LXR3by1ieXRlcy1mb3ItdGhlLWxhYi1rZXk="});
    let encryption = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"secretbox": {"keys": [key]}}, {"identity": {}}]}],
    });
    let scheduler = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": "/etc/kubernetes/scheduler.conf"},
    });
    let volume = json!({"name": "kubescheduler-config", "hostPath": SCHEDULER_CONFIG, "mountPath": SCHEDULER_CONFIG, "readOnly": true});
    Settings {
        api_server_flags: flags([
            // Ansible writes its booleans with a capital.
            ("anonymous-auth", "True"),
            ("profiling", "False"),
            ("bind-address", "::"),
            ("endpoint-reconciler-type", "lease"),
            ("storage-backend", "etcd3"),
            ("encryption-provider-config", ENCRYPTION_CONFIG),
            ("etcd-servers-overrides", &format!("/events#https://{{address}}:{EVENTS_PORT}")),
        ]),
        cluster_patch: json!({
            "clusterName": "cluster.local",
            "certificatesDir": CERTIFICATES,
            "apiServer": {"certSANs": ["localhost", "127.0.0.1", "{name}", "{address}"]},
            "scheduler": {"extraArgs": [{"name": "config", "value": SCHEDULER_CONFIG}], "extraVolumes": [volume]},
        }),
        files: vec![
            (ENCRYPTION_CONFIG.into(), yaml::to_string(&encryption)),
            (SCHEDULER_CONFIG.into(), yaml::to_string(&scheduler)),
        ],
        ..Settings::default()
    }
}

/// kube-proxy, and the ConfigMap from which Calico learns where the API is.
async fn point_add_ons_at_loopback(legacy: &Legacy, endpoint: &str) -> Result<()> {
    let (api, config_maps) = (legacy.api()?, Resource::new("v1", "configmaps").within("kube-system"));
    let kube_proxy = api.get(&config_maps.named("kube-proxy")).await?.unwrap_or_default();
    let kubeconfig = kube_proxy["data"]["kubeconfig.conf"].as_str().unwrap_or_default();
    let kubeconfig = kubeconfig.replace(&format!("https://{endpoint}"), LOOPBACK);
    api.patch(&config_maps.named("kube-proxy"), &json!({"data": {"kubeconfig.conf": kubeconfig}})).await?;
    let for_calico = json!({
        "metadata": {"name": "kubernetes-services-endpoint"},
        "data": {"KUBERNETES_SERVICE_HOST": "localhost", "KUBERNETES_SERVICE_PORT": "6443"},
    });
    api.create(&config_maps, &for_calico).await.map(drop)
}
