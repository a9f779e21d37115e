//! Keeps this machine's Node, lease and mirror pods, with the kubelet's own credentials.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clients::kube::{Access, Client, Resource, has_condition, items, name_of, uid_of};
use serde_json::{Value, json};
use time::OffsetDateTime;

use super::bootstrap::{self, BOOTSTRAP_KUBECONFIG, KUBECONFIG};
use super::{MIRROR, log, pods};

const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Agent {
    /// Like the kubelet, it registers once with one kubeconfig, and so leaves a deleted Node deleted.
    registered_with: String,
    mirrored: BTreeMap<PathBuf, String>,
    reported: Option<Instant>,
}

pub async fn keep_registered() {
    let (mut agent, mut last_error) = (Agent::default(), String::new());
    loop {
        let error = agent.step().await.err().map(|error| format!("{error:#}")).unwrap_or_default();
        if !error.is_empty() && error != last_error {
            log(&error);
        }
        last_error = error;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

impl Agent {
    async fn step(&mut self) -> Result<()> {
        // kubeadm writes this file when it starts the kubelet.
        let Ok(flags) = fs::read_to_string("/var/lib/kubelet/kubeadm-flags.env") else { return Ok(()) };
        let hostname = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let name = flags.split([' ', '"']).find_map(|flag| flag.strip_prefix("--hostname-override="));
        let name = name.unwrap_or(&hostname);
        let Ok(kubeconfig) = fs::read_to_string(KUBECONFIG) else {
            let joining = Path::new(BOOTSTRAP_KUBECONFIG).exists();
            return if joining { bootstrap::write_kubeconfig(name).await } else { Ok(()) };
        };
        let manifests = pods::manifests();
        let unchanged = kubeconfig == self.registered_with && manifests == self.mirrored;
        if unchanged && self.reported.is_some_and(|time| time.elapsed() < HEARTBEAT) {
            return Ok(());
        }

        let client = Client::new(Access::from_files(&[KUBECONFIG.into()], None)?).with_timeout(HEARTBEAT);
        let nodes = Resource::new("v1", "nodes");
        let node = match client.get(&nodes.named(name)).await? {
            None if kubeconfig != self.registered_with => client.create(&nodes, &new_node(name)?).await?,
            found => found.context("the Node was deleted")?,
        };
        self.registered_with = kubeconfig;
        if !has_condition(&node, "Ready") {
            client
                .patch(&nodes.named(name).named("status"), &json!({"status": {"conditions": ready()}}))
                .await?;
        }
        renew_lease(&client, &node).await?;
        mirror(&client, &node, &manifests).await?;
        (self.mirrored, self.reported) = (manifests, Some(Instant::now()));
        Ok(())
    }
}

fn new_node(name: &str) -> Result<Value> {
    let address = nix::ifaddrs::getifaddrs()?
        .filter(|interface| interface.interface_name == "eth0")
        .find_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip()));
    let kubelet = fs::read_link("/usr/local/bin/kubelet")?.to_string_lossy().into_owned();
    let version = kubelet.rsplit('/').find_map(|part| part.strip_prefix("kubernetes-")).unwrap_or_default();
    Ok(json!({
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"},
            "annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"},
        },
        "status": {
            "addresses": [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}],
            "nodeInfo": {"kubeletVersion": format!("v{version}")},
            "conditions": ready(),
        },
    }))
}

pub fn ready() -> Value {
    json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": now(), "lastTransitionTime": now()}])
}

/// With six decimals, as a lease needs.
pub fn now() -> String {
    let now = OffsetDateTime::now_utc();
    format!(
        "{}T{:02}:{:02}:{:02}.{:06}Z",
        now.date(),
        now.hour(),
        now.minute(),
        now.second(),
        now.microsecond()
    )
}

fn owner(node: &Value) -> Value {
    json!([{"apiVersion": "v1", "kind": "Node", "name": name_of(node), "uid": uid_of(node), "controller": true}])
}

pub fn node_leases() -> Resource {
    Resource::new("coordination.k8s.io/v1", "leases").within("kube-node-lease")
}

pub fn lease_of(node: &Value) -> Value {
    json!({
        "metadata": {"name": name_of(node), "ownerReferences": owner(node)},
        "spec": {"holderIdentity": name_of(node), "leaseDurationSeconds": 40, "renewTime": now()},
    })
}

async fn renew_lease(client: &Client, node: &Value) -> Result<()> {
    let (leases, lease) = (node_leases(), lease_of(node));
    if client.patch(&leases.named(name_of(node)), &lease).await.is_err() {
        client.create(&leases, &lease).await?;
    }
    Ok(())
}

async fn mirror(client: &Client, node: &Value, manifests: &BTreeMap<PathBuf, String>) -> Result<()> {
    let pods = Resource::new("v1", "pods").within("kube-system");
    let mut missing = manifests.values().map(|text| mirror_pod(text, node)).collect::<Result<Vec<_>>>()?;
    let hash = |pod: &Value| pod["metadata"]["annotations"].get(MIRROR).cloned();
    let here = format!("spec.nodeName={}", name_of(node));
    for pod in client.list(&pods, &[("fieldSelector", &here)]).await?.iter().filter(|pod| hash(pod).is_some())
    {
        if missing.extract_if(.., |wanted| hash(wanted) == hash(pod)).count() == 0 {
            client.delete_with(&pods.named(name_of(pod)), &json!({"gracePeriodSeconds": 0})).await?;
        }
    }
    for pod in missing {
        client.create(&pods, &pod).await?;
        let status =
            json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        client.patch(&pods.named(name_of(&pod)).named("status"), &status).await?;
    }
    Ok(())
}

fn mirror_pod(manifest: &str, node: &Value) -> Result<Value> {
    let mut pod: Value = serde_yaml::from_str(manifest)?;
    anyhow::ensure!(!items(&pod["spec"]["containers"]).is_empty(), "a manifest has no container");
    let hash = hex::encode(&ring::digest::digest(&ring::digest::SHA256, manifest.as_bytes()).as_ref()[..16]);
    pod["metadata"]["name"] = format!("{}-{}", name_of(&pod), name_of(node)).into();
    pod["metadata"]["annotations"][MIRROR] = hash.into();
    pod["metadata"]["annotations"]["kubernetes.io/config.source"] = "file".into();
    pod["metadata"]["ownerReferences"] = owner(node);
    pod["spec"]["nodeName"] = name_of(node).into();
    pod["spec"]["tolerations"] = json!([{"operator": "Exists", "effect": "NoExecute"}]);
    Ok(pod)
}
