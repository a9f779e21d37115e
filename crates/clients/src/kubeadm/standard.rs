//! What kubeadm gives every control plane: its files, and what of them each static pod sees.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::cluster_config::{extra_arg, extra_volumes};
use super::init_config::text;
use super::static_pod::{Component, through_mounts};
use super::{ETCD_DATA, PKI};

/// The three Kubernetes components, each with its field in a ClusterConfiguration.
pub const COMPONENTS: [(Component, &str); 3] = [
    (Component::KubeApiserver, "apiServer"),
    (Component::KubeControllerManager, "controllerManager"),
    (Component::KubeScheduler, "scheduler"),
];
/// Every static pod that kubeadm writes.
pub const STATIC_PODS: [Component; 4] =
    [Component::KubeApiserver, Component::KubeControllerManager, Component::KubeScheduler, Component::Etcd];
/// The `.conf` files that kubeadm writes to /etc/kubernetes.
const KUBECONFIGS: &str = "admin controller-manager kubelet scheduler super-admin";
/// The certificates and keys that kubeadm makes on each machine.
const LEAVES: &str = "apiserver apiserver-etcd-client apiserver-kubelet-client front-proxy-client \
    etcd/healthcheck-client etcd/peer etcd/server";
/// The files that every control plane shares, and that Cluster API copies from its Secrets.
const SHARED: &str =
    "ca.crt ca.key etcd/ca.crt etcd/ca.key front-proxy-ca.crt front-proxy-ca.key sa.key sa.pub";
/// The operating system's CAs, as far as kubeadm mounts them.
pub const TRUST_STORES: [&str; 6] = [
    "/etc/ssl/certs",
    "/etc/ca-certificates",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/certs",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
];

pub fn is_made_by_kubeadm(path: &Path, pki: &Path) -> bool {
    is_each_machines_own(path, pki) || SHARED.split_whitespace().any(|name| pki.join(name) == path)
}

/// Whether kubeadm makes this certificate, key or kubeconfig anew on each machine.
pub fn is_each_machines_own(path: &Path, pki: &Path) -> bool {
    let kubeconfigs = KUBECONFIGS.split_whitespace().map(|it| format!("/etc/kubernetes/{it}.conf").into());
    let pair = |stem| ["crt", "key"].map(|it| pki.join(format!("{stem}.{it}")));
    LEAVES.split_whitespace().flat_map(pair).chain(kubeconfigs).any(|made| made == path)
}

/// Whether `path` is in a directory of the system's CAs, or holds one as `/etc/pki/tls` does.
pub fn is_trust_store(path: &Path) -> bool {
    let holds = |store: &Path| store.starts_with(path) && path.components().count() > 2;
    TRUST_STORES.iter().map(Path::new).any(|store| path.starts_with(store) || holds(store))
}

/// The settings of one of kubeadm's static pods in a ClusterConfiguration.
pub fn settings_of(cluster: &Value, component: Component) -> &Value {
    let field = COMPONENTS.iter().find(|(it, _)| *it == component);
    field.map_or(&cluster["etcd"]["local"], |(_, field)| &cluster[field])
}

/// The networks that a ClusterConfiguration results in. A component's own flag wins.
pub struct Networks<'a> {
    pub pods: Option<&'a str>,
    pub services: &'a str,
    pub dns_domain: &'a str,
}

impl<'a> Networks<'a> {
    pub fn of(cluster: &'a Value) -> Self {
        let setting = |field: &str| text(&cluster["networking"][field]);
        let services =
            extra_arg(&cluster["apiServer"], "service-cluster-ip-range").or(setting("serviceSubnet"));
        Self {
            pods: extra_arg(&cluster["controllerManager"], "cluster-cidr").or(setting("podSubnet")),
            services: services.unwrap_or("10.96.0.0/12"),
            dns_domain: setting("dnsDomain").unwrap_or("cluster.local"),
        }
    }
}

/// Where on the node the file lies that the pod will see at `path`. `None` if no volume holds it.
pub fn host_path(cluster: &Value, component: Component, path: &str) -> Option<PathBuf> {
    let pki = text(&cluster["certificatesDir"]).unwrap_or(PKI);
    let etcd_pki = format!("{pki}/etcd");
    let own = match component {
        Component::KubeApiserver => [&[pki], &TRUST_STORES[..]].concat(),
        Component::KubeControllerManager => {
            [&[pki, "/etc/kubernetes/controller-manager.conf"], &TRUST_STORES[..]].concat()
        }
        Component::KubeScheduler => vec!["/etc/kubernetes/scheduler.conf"],
        _ => vec![&etcd_pki, text(&cluster["etcd"]["local"]["dataDir"]).unwrap_or(ETCD_DATA)],
    };
    let extra = extra_volumes(settings_of(cluster, component));
    let extra =
        extra.iter().filter(|it| !it.mount_path.is_empty()).map(|it| (&*it.mount_path, it.host_path.clone()));
    let mounts: Vec<_> = extra.chain(own.into_iter().map(|path| (path, path.into()))).collect();
    let is_mounted = mounts.iter().any(|(mount_point, _)| Path::new(path).starts_with(mount_point));
    is_mounted.then(|| through_mounts(path, mounts.into_iter()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_sees_only_what_is_mounted() {
        let volume = serde_json::json!({"hostPath": "/srv/admission", "mountPath": "/etc/kubernetes"});
        let cluster = serde_json::json!({"apiServer": {"extraVolumes": [volume]}});
        let seen = |component, path| host_path(&cluster, component, path).map(|it| it.display().to_string());
        assert_eq!(
            seen(Component::KubeApiserver, "/etc/kubernetes/a.yaml").unwrap(),
            "/srv/admission/a.yaml"
        );
        assert_eq!(seen(Component::KubeApiserver, "/etc/kubernetes/pki/a").unwrap(), "/etc/kubernetes/pki/a");
        assert_eq!(seen(Component::KubeScheduler, "/etc/kubernetes/pki/a"), None);
    }

    #[test]
    fn a_file_is_not_kubeadms_for_its_name_alone() {
        let names = [
            "pki/etcd/server.crt",
            "pki/sa.pub",
            "admin.conf",
            "pki/server.crt",
            "ca.crt",
            "pki/kubelet.key",
        ];
        let made =
            names.map(|name| is_made_by_kubeadm(&Path::new("/etc/kubernetes").join(name), PKI.as_ref()));
        assert_eq!(made, [true, true, true, false, false, false]);
    }

    #[test]
    fn a_trust_store_is_known_with_its_parents() {
        let paths = ["/etc/pki/tls", "/etc/ssl", "/etc/ssl/certs/a.pem", "/etc", "/etc/ssl/etcd/ssl"];
        assert_eq!(paths.map(|path| is_trust_store(path.as_ref())), [true, true, true, false, false]);
    }
}
