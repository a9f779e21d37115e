//! The side effects that the edited kubeadm config has on the ConfigMap `kubeadm-config`, and their removal.

use clients::kubeadm::cluster_config::remove_extra_args;
use clients::kubeadm::init_config::{InitConfig, text};
use clients::yaml::Document;
use planner::handoff::model::Unedited;
use serde_json::{Value, json};

pub fn is_bootstrap_flag(name: &str) -> bool {
    name.starts_with("initial-cluster")
}

/// An add-on that the legacy cluster does without stays disabled.
pub fn unedited(original: &InitConfig, legacy_config: &Value) -> Unedited {
    let disabled = |addon: &str, phase: &str| {
        original.skips_phase(phase)
            || [original.cluster(), legacy_config].iter().any(|c| c[addon]["disabled"] == true)
    };
    Unedited {
        dns_disabled: disabled("dns", "addon/coredns"),
        proxy_disabled: disabled("proxy", "addon/kube-proxy"),
        timeout: text(&original.cluster()["apiServer"]["timeoutForControlPlane"]).map(Into::into),
    }
}

/// The stored ClusterConfiguration, made fit for later joins.
pub fn clean(unedited: &Unedited, stored: &Document) -> Document {
    let mut cleaned = stored.clone();
    let mut remove = |pointer: &str, field: &str| {
        cleaned
            .value
            .pointer_mut(pointer)
            .and_then(Value::as_object_mut)
            .and_then(|map| map.shift_remove(field))
    };
    for (addon, wanted) in [("/dns", unedited.dns_disabled), ("/proxy", unedited.proxy_disabled)] {
        if !wanted {
            remove(addon, "disabled");
        }
    }
    if remove("/etcd", "external").is_some() && cleaned.value["etcd"]["local"].is_null() {
        cleaned.value["etcd"]["local"] = json!({"dataDir": clients::kubeadm::ETCD_DATA});
    }
    if let Some(etcd) = cleaned.value.pointer_mut("/etcd/local") {
        remove_extra_args(etcd, is_bootstrap_flag);
    }
    if let Some(stored) = cleaned.value.pointer_mut("/apiServer/timeoutForControlPlane") {
        let duration = |text: &str| humantime::parse_duration(text).ok();
        let own = unedited.timeout.as_deref().unwrap_or("4m0s");
        if stored.as_str().and_then(duration) != duration(own) {
            *stored = own.into();
        }
    }
    cleaned
}
