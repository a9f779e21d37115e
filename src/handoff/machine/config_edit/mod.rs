//! Turns a config that would found a cluster into one that joins the legacy cluster. No I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use clients::kube::items;
use clients::kubeadm::cluster_config::{kubernetes_version, remove_extra_args};
use clients::kubeadm::flags;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::network;
use planner::handoff::model::Record;
use serde_json::{Value, json};
use side_effects::is_bootstrap_flag;

use crate::handoff::cluster::join_token;
use crate::handoff::cluster::legacy::KUBELET_CONFIG;

/// What kubeadm and its etcd startup probe allow by default.
const USUAL_WAIT: Duration = Duration::from_secs(240);
const PROBE_PERIOD: Duration = Duration::from_secs(10);
/// The rate that is assumed for a slow link or disk.
const TRANSFER_BYTES_PER_SECOND: u64 = 4 << 20;

/// The extra time that a member needs to receive a database of this size. A small one needs none.
pub fn transfer_time(database_bytes: u64) -> Duration {
    Duration::from_secs(database_bytes / TRANSFER_BYTES_PER_SECOND / 60 * 60)
}

/// Makes the config join the legacy cluster. Editing the result again changes nothing.
pub fn edit(config: &mut InitConfig, record: &Record, patch_directory: &str, transfer: Duration) {
    let node = &record.new_node;
    config.init_mut()["nodeRegistration"]["name"] = node.name.as_str().into();
    config.init_mut()["localAPIEndpoint"]["advertiseAddress"] = node.address.to_string().into();
    config.init_mut()["patches"]["directory"] = patch_directory.into();

    if let Some((host, _)) =
        record.legacy.endpoint.as_ref().and_then(|endpoint| network::host_and_port(endpoint, 0))
    {
        append(&mut config.cluster_mut()["apiServer"]["certSANs"], &host);
    }
    // The old shell script set these flags. They would reach kubeadm-config, and break every later join.
    if let Some(etcd) = config.cluster_mut().pointer_mut("/etcd/local") {
        remove_extra_args(etcd, is_bootstrap_flag);
    }

    append(&mut config.init_mut()["skipPhases"], "addon");
    keep_kubelet_settings(config, record);
    give_the_node_an_address(config, node.address);
    if !transfer.is_zero() {
        let field = match config.init_is_v1beta4() {
            true => &mut config.init_mut()["timeouts"]["controlPlaneComponentHealthCheck"],
            false => &mut config.cluster_mut()["apiServer"]["timeoutForControlPlane"],
        };
        let needed = USUAL_WAIT + transfer;
        if text(field).and_then(|own| humantime::parse_duration(own).ok()).is_none_or(|own| own < needed) {
            *field = format!("{}s", needed.as_secs()).into();
        }
    }
}

/// Gives kubeadm's join token a known ID, so that it can be told from an operator's. `secret` is its secret part.
pub fn name_the_token(config: &mut InitConfig, secret: &str) {
    let (named, unnamed): (Vec<_>, Vec<_>) = items(&config.init()["bootstrapTokens"])
        .iter()
        .cloned()
        .partition(|entry| text(&entry["token"]).is_some());
    if named.is_empty() || !unnamed.is_empty() {
        let mut own = unnamed.into_iter().find(Value::is_object).unwrap_or_default();
        own["token"] = format!("{}.{secret}", join_token::ID).into();
        config.init_mut()["bootstrapTokens"] = named.into_iter().chain([own]).collect();
    }
}

/// As on a joining node: the kubelet takes the cluster's settings, and the cluster keeps them.
fn keep_kubelet_settings(config: &mut InitConfig, record: &Record) {
    let Some(settings) = record.saved.document(KUBELET_CONFIG, "kubelet") else { return };
    append(&mut config.init_mut()["skipPhases"], "upload-config/kubelet");
    if config.kubelet().is_none() {
        config.documents.push(settings);
    }
}

/// From Kubernetes 1.29, a kubelet with an external cloud provider leaves its Node's address to the cloud controller.
/// That may come only when the gate opens, and the network plugin needs an address before.
fn give_the_node_an_address(config: &mut InitConfig, address: IpAddr) {
    let given = config.kubelet_args();
    let waits =
        flags::last(&given, "cloud-provider") == Some("external") && flags::last(&given, "node-ip").is_none();
    let value = match (kubernetes_version(config.cluster()).map(|it| it.minor), address) {
        _ if !waits => return,
        (Some(..29), _) => return,
        (Some(29 | 30), _) => address.to_string(),
        // The kubelet then finds an address itself, and the cloud controller is not bound to it.
        (_, IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.to_string(),
        (_, IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.to_string(),
    };
    match &mut config.init_mut()["nodeRegistration"]["kubeletExtraArgs"] {
        Value::Array(list) => list.push(json!({"name": "node-ip", "value": value})),
        mapping => mapping["node-ip"] = value.into(),
    }
}

fn append(list: &mut Value, entry: &str) {
    if !items(list).iter().any(|present| present == entry) {
        *list = items(list).iter().cloned().chain([entry.into()]).collect();
    }
}

/// A JSON patch for etcd's static pod. Unlike extraArgs, patches never reach kubeadm-config.
pub fn patch(initial_cluster: &str, transfer: Duration) -> String {
    let flag = |flag: String| json!({"op": "add", "path": "/spec/containers/0/command/-", "value": flag});
    let failures = (USUAL_WAIT + transfer).as_secs() / PROBE_PERIOD.as_secs();
    let mut operations = vec![
        flag(format!("--initial-cluster={initial_cluster}")),
        flag("--initial-cluster-state=existing".into()),
    ];
    if !transfer.is_zero() {
        operations.push(json!({"op": "add", "path": "/spec/containers/0/startupProbe/failureThreshold", "value": failures}));
    }
    format!("{}\n", Value::from(operations))
}

pub mod side_effects;
#[cfg(test)]
mod tests;
