//! Which of a component's flags and variables the template carries to a new control plane.

use std::net::IpAddr;

use clients::kube::items;
use clients::kubeadm::flags::of_etcd_variable;
use clients::kubeadm::{Component, StaticPod};
use serde_json::{Value, json};

use super::etcd_flags::is_tuning;
use crate::capi::allowlist::setting::{Setting, is_listed};
use crate::capi::node_file::has_jinja_syntax;

/// Cluster API's limit on an argument's value.
const MAX_VALUE_BYTES: usize = 1024;
/// Flags whose repetitions add up.
const LISTS: &str = "api-audiences controllers disable-admission-plugins enable-admission-plugins \
                     feature-gates runtime-config tls-cipher-suites";

/// Flags of which every repetition counts, and which cannot be joined into one.
const REPEATED: &str = "service-account-issuer tls-sni-cert-key";

/// This node's address and name. A value that holds either cannot go into a template.
#[derive(Debug, Clone, Default)]
pub struct ThisNode {
    pub address: Option<IpAddr>,
    pub name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Flag {
    pub name: String,
    pub value: String,
}

/// The flags that kubeadm sets by itself. A bare `NAME` is derived from the node, the Secrets or the Cluster, and is
/// never carried over. `NAME=VALUE` is a default, so only another value is carried over.
pub fn set_by_kubeadm(component: Component) -> &'static str {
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
        // kubeadm chooses the flags for etcd's feature gates by etcd's version, so both forms are listed.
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

/// Whether a flag is different on each control plane by nature.
pub fn is_per_node(name: &str) -> bool {
    is_listed(
        "advertise-* etcd-certfile etcd-keyfile etcd-servers initial-* listen-client-urls listen-peer-urls name",
        name,
    )
}

pub fn carried(
    component: Component,
    flags: &[(&str, &str)],
    node: &ThisNode,
    warnings: &mut Vec<String>,
) -> Vec<Flag> {
    let kubeadm = || set_by_kubeadm(component).split_whitespace();
    let flags: Vec<_> =
        flags.iter().copied().filter(|(name, _)| !kubeadm().any(|entry| entry == *name)).collect();
    let mut flags = portable(&component.to_string(), &flags, node, warnings);
    flags.retain(|flag| !kubeadm().any(|entry| entry.split_once('=') == Some((&flag.name, &flag.value))));
    flags
}

/// The effective value of a flag that may be repeated.
pub fn value_of(flags: &[(String, String)], name: &str) -> Option<String> {
    let mut values: Vec<_> = flags.iter().filter(|flag| flag.0 == name).map(|flag| flag.1.as_str()).collect();
    values.dedup();
    match is_listed(LISTS, name) || is_listed(REPEATED, name) {
        true => Some(values.join(",")).filter(|_| !values.is_empty()),
        false => values.last().map(|value| (*value).into()),
    }
}

/// The flags that a template can carry, each name once. `review` reports those that are left out.
pub fn portable(
    program: &str,
    flags: &[(&str, &str)],
    node: &ThisNode,
    warnings: &mut Vec<String>,
) -> Vec<Flag> {
    let mut kept: Vec<Flag> = Vec::new();
    for &(name, value) in
        flags.iter().filter(|(name, value)| obstacle(Setting::Flag, name, value, node).is_none())
    {
        match kept.iter_mut().find(|flag| flag.name == name) {
            None => kept.push(Flag { name: name.into(), value: value.into() }),
            Some(earlier) if earlier.value == value => {}
            Some(earlier) if is_listed(LISTS, name) => earlier.value.extend([",", value]),
            Some(earlier) => {
                // The first issuer signs new tokens. Of other flags, the last counts.
                if name != "service-account-issuer" {
                    earlier.value = value.into();
                }
                warnings.push(format!(
                    "{program} has --{name} more than once, and Cluster API takes one: kept {}; \
                     add the others with a kubeadm patch if they matter",
                    earlier.value
                ));
            }
        }
    }
    kept
}

/// The container's variables, except those that stand for etcd's flags: etcd exits if it is given both.
pub fn variables_of(component: Component, pod: &StaticPod) -> impl Iterator<Item = &Value> {
    let is_a_flag = move |flag: String| {
        let is_kubeadms =
            set_by_kubeadm(component).split_whitespace().any(|it| it.split('=').next() == Some(&flag));
        component == Component::Etcd && (is_kubeadms || is_tuning(&flag))
    };
    let is_a_variable =
        move |it: &&Value| !it["name"].as_str().and_then(of_etcd_variable).is_some_and(is_a_flag);
    items(&pod.container()["env"]).iter().filter(is_a_variable)
}

/// The container's variables that a template can carry, as `extraEnvs`.
pub fn variables(component: Component, pod: &StaticPod, node: &ThisNode) -> Vec<Value> {
    let portable = variables_of(component, pod).filter_map(|variable| {
        let [name, value] = ["name", "value"].map(|field| variable[field].as_str().unwrap_or_default());
        let entry = if variable["valueFrom"].is_null() {
            json!({"name": name, "value": value})
        } else {
            variable.clone()
        };
        obstacle(Setting::Variable, name, value, node).is_none().then_some(entry)
    });
    portable.collect()
}

/// Why a template cannot carry a flag or variable. `None` if it can.
pub fn obstacle(setting: Setting, name: &str, value: &str, node: &ThisNode) -> Option<&'static str> {
    let is_own = node.address.is_some_and(|own| mentions(value, own))
        || node.name.as_ref().is_some_and(|own| names(value, own));
    if !setting.is_allowed(name, value) {
        Some("it may hold a credential, and the template is meant for Git; add it yourself if it holds none")
    } else if is_own && !name.eq_ignore_ascii_case("no_proxy") {
        Some("it holds this node's own address or name")
    } else if has_jinja_syntax(value) {
        Some("cloud-init would read its value as a Jinja template")
    } else if value.len() > MAX_VALUE_BYTES {
        Some("its value is over Cluster API's limit of 1024 bytes")
    } else {
        None
    }
}

/// Whether `value` has the node's name as a host, and not as part of a path or of a longer name.
pub fn names(value: &str, node: &str) -> bool {
    let mut hosts = value.split([',', '=', ';']).map(|part| part.rsplit("://").next().unwrap_or(part));
    hosts.any(|host| host.split([':', '/']).next() == Some(node))
}

pub fn mentions(value: &str, address: IpAddr) -> bool {
    let separator = if address.is_ipv4() { '.' } else { ':' };
    value.split(|c: char| !c.is_ascii_hexdigit() && c != separator).any(|word| word.parse() == Ok(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carry(flags: &[&str]) -> (Vec<String>, String) {
        let (given, mut warnings) = (clients::kubeadm::parse_flags(flags.iter().copied()), Vec::new());
        let node = ThisNode { address: "10.0.0.2".parse().ok(), name: Some("cp-1".into()) };
        let flags = carried(Component::KubeApiserver, &given, &node, &mut warnings);
        (flags.iter().map(|flag| format!("{}={}", flag.name, flag.value)).collect(), warnings.join("\n"))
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
    fn leaves_what_names_this_node_or_may_hold_a_credential() {
        let (flags, warnings) = carry(&[
            "--bind-address=10.0.0.2",
            "--external-hostname=cp-1",
            "--oidc-issuer-url=https://10.0.0.25",
            "--hook=https://user:hunter2@host",
            "--service-account-issuer=new",
            "--service-account-issuer=old",
        ]);
        assert_eq!(flags, ["oidc-issuer-url=https://10.0.0.25", "service-account-issuer=new"]);
        assert!(warnings.contains("--service-account-issuer more than once"), "{warnings}");
    }
}
