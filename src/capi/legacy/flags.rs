//! Which of a component's flags and variables a new control plane must be told about.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::capi::Warnings;
use crate::capi::harmless::setting::{is_harmless_flag, is_harmless_variable};
use crate::capi::node_file::has_jinja_syntax;
use crate::kube::items;
use crate::kubeadm::{Component, StaticPod};

/// Cluster API's limit on an argument's value.
const MAX_VALUE_BYTES: usize = 1024;
/// Flags whose repetitions add up.
const LISTS: &str = "api-audiences controllers disable-admission-plugins enable-admission-plugins \
                     feature-gates runtime-config tls-cipher-suites";

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Flag {
    pub name: String,
    pub value: String,
}

/// What kubeadm writes by itself. `NAME` follows from the node, the Secrets or the Cluster, whatever
/// its value here. `NAME=VALUE` is a default, and another value is carried over.
fn set_by_kubeadm(component: Component) -> &'static str {
    match component {
        Component::KubeApiserver => {
            "advertise-address client-ca-file etcd-cafile etcd-certfile etcd-keyfile etcd-servers \
             kubelet-client-certificate kubelet-client-key proxy-client-cert-file proxy-client-key-file \
             requestheader-client-ca-file secure-port service-account-key-file service-account-signing-key-file \
             service-cluster-ip-range tls-cert-file tls-private-key-file allow-privileged=true \
             authorization-mode=Node,RBAC enable-admission-plugins=NodeRestriction enable-bootstrap-token-auth=true \
             kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname \
             requestheader-allowed-names=front-proxy-client requestheader-extra-headers-prefix=X-Remote-Extra- \
             requestheader-group-headers=X-Remote-Group requestheader-username-headers=X-Remote-User"
        }
        Component::KubeControllerManager => {
            "authentication-kubeconfig authorization-kubeconfig client-ca-file cluster-cidr cluster-signing-cert-file \
             cluster-signing-key-file kubeconfig requestheader-client-ca-file root-ca-file \
             service-account-private-key-file service-cluster-ip-range bind-address=127.0.0.1 \
             controllers=*,bootstrapsigner,tokencleaner leader-elect=true use-service-account-credentials=true"
        }
        Component::KubeScheduler => {
            "authentication-kubeconfig authorization-kubeconfig kubeconfig bind-address=127.0.0.1 leader-elect=true"
        }
        // kubeadm spells etcd's gated features to suit the version that it starts.
        Component::Etcd => {
            "advertise-client-urls cert-file client-cert-auth data-dir experimental-initial-corrupt-check \
             experimental-watch-progress-notify-interval force-new-cluster initial-advertise-peer-urls \
             initial-cluster initial-cluster-state initial-cluster-token key-file listen-client-urls \
             listen-peer-urls name peer-cert-file peer-client-cert-auth peer-key-file peer-trusted-ca-file \
             trusted-ca-file feature-gates=InitialCorruptCheck=true listen-metrics-urls=http://127.0.0.1:2381 \
             snapshot-count=10000 watch-progress-notify-interval=5s"
        }
        Component::KubeVip | Component::Keepalived => "",
    }
}

pub fn carried(
    component: Component,
    pod: &StaticPod,
    node: Option<IpAddr>,
    warnings: &mut Warnings,
) -> Vec<Flag> {
    let kubeadm = || set_by_kubeadm(component).split_whitespace();
    let mut flags = pod.flags();
    flags.retain(|(name, _)| !kubeadm().any(|entry| entry == *name));
    let mut flags = portable(&component.to_string(), &flags, node, warnings);
    flags.retain(|flag| !kubeadm().any(|entry| entry.split_once('=') == Some((&flag.name, &flag.value))));

    for (name, value) in kubeadm().filter_map(|entry| entry.split_once('=')) {
        let replaced = name == "authorization-mode" && pod.flag("authorization-config").is_some();
        if component != Component::Etcd && pod.flag(name).is_none() && !replaced {
            warnings.add(format!("{component} has no --{name} here, but kubeadm will set it to {value}"));
        }
    }
    flags
}

/// The flags that can stand in a template, each name once.
pub fn portable(
    program: &str,
    flags: &[(&str, &str)],
    node: Option<IpAddr>,
    warnings: &mut Warnings,
) -> Vec<Flag> {
    let mut kept: Vec<Flag> = Vec::new();
    for &(name, value) in flags {
        if let Some(obstacle) = obstacle(name, value, node, is_harmless_flag) {
            warnings.add(format!("{program} --{name} is not carried over: {obstacle}"));
            continue;
        }
        match kept.iter_mut().find(|flag| flag.name == name) {
            None => kept.push(Flag { name: name.into(), value: value.into() }),
            Some(earlier) if earlier.value == value => {}
            Some(earlier) if LISTS.split_whitespace().any(|list| list == name) => {
                earlier.value.extend([",", value])
            }
            Some(earlier) => {
                // The first issuer signs new tokens. Of other flags, the last counts.
                if name != "service-account-issuer" {
                    earlier.value = value.into();
                }
                warnings.add(format!(
                    "{program} has --{name} more than once, and Cluster API takes one: kept {}; \
                     add the others with a kubeadm patch if they matter",
                    earlier.value
                ));
            }
        }
    }
    kept
}

/// The container's variables, as `extraEnvs`.
pub fn variables(
    component: Component,
    pod: &StaticPod,
    node: Option<IpAddr>,
    warnings: &mut Warnings,
) -> Vec<Value> {
    let mut kept = Vec::new();
    for variable in items(&pod.container()["env"]) {
        let [name, value] = ["name", "value"].map(|field| variable[field].as_str().unwrap_or_default());
        match obstacle(name, value, node, is_harmless_variable) {
            Some(obstacle) => {
                warnings.add(format!("{component}'s variable {name} is not carried over: {obstacle}"))
            }
            None if variable["valueFrom"].is_null() => kept.push(json!({"name": name, "value": value})),
            None => kept.push(variable.clone()),
        }
    }
    kept
}

fn obstacle(
    name: &str,
    value: &str,
    node: Option<IpAddr>,
    is_harmless: fn(&str, &str) -> bool,
) -> Option<&'static str> {
    if !is_harmless(name, value) {
        Some("it may hold a credential, and the template is meant for Git; add it yourself if it holds none")
    } else if node.is_some_and(|node| mentions(value, node)) && !name.eq_ignore_ascii_case("no_proxy") {
        Some("it holds this node's own address")
    } else if has_jinja_syntax(value) {
        Some("cloud-init would read its value as a Jinja template")
    } else if value.len() > MAX_VALUE_BYTES {
        Some("its value is over Cluster API's limit of 1024 bytes")
    } else {
        None
    }
}

fn mentions(value: &str, address: IpAddr) -> bool {
    let separator = if address.is_ipv4() { '.' } else { ':' };
    value.split(|c: char| !c.is_ascii_hexdigit() && c != separator).any(|word| word.parse() == Ok(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carry(flags: &[&str]) -> (Vec<String>, String) {
        let manifest = crate::yaml::Document::new(json!({"spec": {"containers": [{"command": flags}]}}));
        let (pod, mut warnings) = (StaticPod { path: "".into(), manifest }, Warnings::default());
        let flags = carried(Component::KubeApiserver, &pod, "10.0.0.2".parse().ok(), &mut warnings);
        (flags.iter().map(|flag| format!("{}={}", flag.name, flag.value)).collect(), warnings.0.join("\n"))
    }

    #[test]
    fn keeps_only_what_kubeadm_would_not_write() {
        let (flags, _) = carry(&[
            "--etcd-servers=https://a",
            "--allow-privileged=true",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--enable-admission-plugins=AlwaysPullImages",
        ]);
        assert_eq!(
            flags,
            ["authorization-mode=RBAC", "enable-admission-plugins=NodeRestriction,AlwaysPullImages"]
        );
    }

    #[test]
    fn warns_of_what_cannot_move_without_quoting_it() {
        let (flags, warnings) = carry(&[
            "--bind-address=10.0.0.2",
            "--oidc-issuer-url=https://10.0.0.25",
            "--hook=https://user:hunter2@host",
            "--service-account-issuer=new",
            "--service-account-issuer=old",
        ]);
        assert_eq!(flags, ["oidc-issuer-url=https://10.0.0.25", "service-account-issuer=new"]);
        for flag in ["--bind-address is not", "--hook is not", "--service-account-issuer more than once"] {
            assert!(warnings.contains(flag), "{warnings}");
        }
        assert!(!warnings.contains("hunter2"));
    }
}
